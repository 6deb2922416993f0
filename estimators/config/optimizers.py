"""The optimizers, schedules and initializers that a config can name."""

import collections.abc
import functools
import inspect
import math
import typing
from typing import Any

import jax
import optax

from estimators import optimizers
from estimators.config import shapes
from estimators.config.calls import Call, Choice, parameters_of
from estimators.config.nodes import Node, located
from estimators.config.shapes import Leaf, ListOf, Scope, Shape, Then, is_text
from estimators.optimizers.tensorflow import KERAS_OPTIMIZERS
from estimators.step.definition import Declared

_OPTAX = """
    adabelief adadelta adafactor adagrad adam adamax adamaxw adamw adan amsgrad fromage lamb lars
    lion nadam nadamw novograd radam rmsprop rprop sgd sign_sgd sm3 yogi
    MultiSteps adaptive_grad_clip add_decayed_weights apply_every apply_if_finite clip
    clip_by_block_rms clip_by_global_norm ema scale scale_by_adam scale_by_learning_rate
    scale_by_rms scale_by_rss scale_by_schedule set_to_zero trace zero_nans
"""
_SCHEDULES = """
    constant_schedule cosine_decay_schedule cosine_onecycle_schedule exponential_decay
    join_schedules linear_onecycle_schedule linear_schedule piecewise_constant_schedule
    piecewise_interpolate_schedule polynomial_schedule warmup_constant_schedule
    warmup_cosine_decay_schedule warmup_exponential_decay_schedule
"""
_INITIALIZERS = """
    constant glorot_normal glorot_uniform he_normal he_uniform kaiming_normal kaiming_uniform
    lecun_normal lecun_uniform normal orthogonal truncated_normal uniform variance_scaling
    xavier_normal xavier_uniform
"""


def _rule(name: str, annotation: Any) -> Shape | None:
    if name.endswith("mask") or name == "should_skip_update_fn":
        return shapes.NULL
    if "dtype" in name:
        return shapes.Words(["bfloat16", "float16", "float32"])
    if annotation is optax.GradientTransformation:
        return _TRANSFORMATION
    return SCHEDULE if typing.get_origin(annotation) is collections.abc.Callable else None


def _optimizer_calls() -> dict[str, Call]:
    calls = {name: Call(getattr(optimizers, name), _rule) for name in optimizers.__all__}
    common = parameters_of(optimizers.tensorflow_optimizer)
    for name, function in KERAS_OPTIMIZERS.items():
        calls[name] = Call(
            functools.partial(optimizers.tensorflow_optimizer, name),
            _rule,
            title=f"`{name}`",
            parameters=parameters_of(function) | {k: common[k] for k in ("learning_rate", "v1")},
        )
    return calls | _optax_calls(_OPTAX)


def _optax_calls(names: str) -> dict[str, Call]:
    return {
        f"optax.{name}": Call(getattr(optax, name), _rule, title=f"`{name}`")
        for name in names.split()
    }


def _spellings(name: str) -> set[str]:
    bare = name.removeprefix("optax.")
    return {bare} if bare.startswith("scale_by") else {bare, bare.removesuffix("_schedule")}


def _initializer_calls() -> dict[str, Call]:
    def rule(name: str, annotation: Any) -> Shape:
        return shapes.TEXT if name in ("mode", "distribution") else shapes.NUMBER

    hidden = ("dtype", "in_axis", "out_axis", "batch_axis", "column_axis")
    calls = {}
    for name in _INITIALIZERS.split():
        function = getattr(jax.nn.initializers, name)
        parameters = inspect.signature(function).parameters
        calls[name] = Call(function, rule, title=f"`{name}`", parameters=parameters, hidden=hidden)
    return calls


def _tried(initializer: Any, node: Node, scope: Scope) -> Any:
    """JAX looks at an initializer's arguments only when it runs."""
    with located(node, Exception):
        jax.eval_shape(lambda: initializer(jax.random.key(0), (2, 2), "float32"))
    return initializer


def _transformation(value: Any, node: Node, scope: Scope) -> Any:
    """optax takes any rate, and would climb the loss at a negative one."""
    rate = node.get("learning_rate")
    if rate and rate.number is not None and not 0 <= rate.number < math.inf:
        raise rate.mismatch("a number of 0 or more")
    return value.gradient_transformation() if isinstance(value, optax.MultiSteps) else value


def _chain(links: list[Any], node: Node, scope: Scope) -> Any:
    if not links:
        raise node.error(f"`{node.name}` is an empty chain. Give it at least one optimizer.")
    return optax.chain(*links)


def _declared(value: Any, node: Node, scope: Scope) -> Declared:
    return Declared(value, node.plain())


# Such a name stays a string, since its learning rate depends on the estimator that gets it.
_TENSORFLOW_NAME = Leaf(
    "one of TensorFlow's optimizer names",
    lambda node: is_text(node) and node.value.lower() in map(str.lower, KERAS_OPTIMIZERS),
    lambda node, _: node.value,
    {"enum": list(KERAS_OPTIMIZERS)},
)
SCHEDULE = Choice("schedule", lambda: _optax_calls(_SCHEDULES), _spellings)
_LINK = Then(Choice("optimizer", _optimizer_calls, _spellings, short=True), _transformation)
_TRANSFORMATION = _LINK | Then(ListOf(_LINK), _chain)

OPTIMIZER = _TENSORFLOW_NAME | Then(_TRANSFORMATION, _declared)
MULTIPLIER = shapes.NUMBER | Then(SCHEDULE, _declared)
INITIALIZER = shapes.NUMBER | Then(Choice("initializer", _initializer_calls, short=True), _tried)


def build_optimizer(config: Any) -> Any:
    """Makes an optimizer again from the config that was stored with a model."""
    return _TRANSFORMATION.read(Node.of(config, "The stored optimizer"), Scope())


def build_schedule(config: Any) -> Any:
    return SCHEDULE.read(Node.of(config, "The stored schedule"), Scope())
