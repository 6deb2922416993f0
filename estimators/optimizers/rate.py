"""Finds the learning rate of an optimizer, for logs.

An optax transformation does not record its rate, and a trial step cannot tell the rate from a
preconditioner. So this traces the update of one variable, and collects the scalars that multiply
it after its last nonlinear operation.
"""

import contextlib
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from estimators.optimizers import jaxprs, trees
from estimators.optimizers.checks import as_transformation
from estimators.optimizers.trees import DEFAULT

_HAVE_SCHEDULES = {"Ftrl", "ProximalAdagrad", "ScaleBySchedule", "WrappedSchedule"}
_KEEP_FACTOR = {"clamp", "convert_element_type", "copy", "max", "min", "select_n"}
# An optimizer that sets its own step size ends by multiplying by -1, as these do at the rate 1.
_HAVE_NO_STEP_SIZE = _HAVE_SCHEDULES | {
    *("ApplyIfFinite", "LossScale", "LrMultipliers", "RowwiseAdagrad", "Trace", "ZeroNans"),
    *("InjectStatefulHyperparams", "ScaleByAdaDelta", "ScaleByAdam", "ScaleByRms", "ScaleByRss"),
}


class _Value(NamedTuple):
    """An array in the update. Without `sources`, `factor` is the array itself."""

    sources: frozenset[str]  # Which of "gradient", "weights", "momentum" and "state" it depends on.
    factor: Any = 1.0


def learning_rate(
    optimizer: optax.GradientTransformation, step: int, variables: Iterable[str]
) -> float | None:
    """Returns the rate of the update that follows `step` others, or None if it cannot be told.

    Multipliers are left out. For `per_variable`, it is the default optimizer's rate.

    >>> learning_rate(optax.adam(optax.linear_schedule(1.0, 0.0, 4)), 3, ["kernel"])
    0.25
    """
    rate = np.asarray(_rate(optimizer.init, optimizer.update, tuple(variables), step), np.float32)
    # Going through text keeps 0.05 from becoming 0.05000000074.
    return abs(float(str(rate.flat[0]))) if rate.size == 1 and rate >= 0 else None


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _rate(init: Any, update: Any, names: tuple[str, ...], step: jax.Array) -> Any:
    # No pattern or multiplier claims a variable with no name, but a mask that is a dict refuses it.
    for name in ("", *names[:1]):
        variables = dict.fromkeys(names, optax.MaskedNode()) | {name: jnp.ones((2, 2))}
        with contextlib.suppress(Exception):  # A log can do without the rate.
            optimizer = optax.GradientTransformationExtraArgs(init, update)
            return _trace_rate(as_transformation(optimizer), variables, name, step)
    return jnp.nan


def _trace_rate(optimizer: Any, variables: dict[str, Any], name: str, step: jax.Array) -> Any:
    state = jax.eval_shape(optimizer.init, variables)
    if any(DEFAULT not in s.inner_states for s in trees.find_states(state, optax.PartitionState)):
        return jnp.nan

    def update(gradients: Any, variables: Any, loss: Any, state: Any) -> list[Any]:
        reported: list[Any] = []
        extra = {"value": loss, "report_rate": reported.append}
        return [optimizer.update(gradients, state, variables, **extra)[0][name], *reported[:1]]

    leaves = trees.locate_leaves(state, variables)
    inputs = [_Value(frozenset([source])) for source in ("gradient", "weights", "state")]
    for leaf in leaves:
        if leaf.owner in _HAVE_SCHEDULES and leaf.field == ("count",):
            inputs.append(_Value(frozenset(), step.astype(jnp.int32)))
        else:
            inputs.append(_Value(frozenset(["momentum" if leaf.owner == "Trace" else "state"])))
    change, *reported = _run(jax.make_jaxpr(update)(variables, variables, 0.0, state), inputs)
    if reported:
        return jnp.nan if reported[0].sources else reported[0].factor
    if "gradient" not in change.sources:
        return jnp.nan
    if all(leaf.owner in _HAVE_NO_STEP_SIZE for leaf in leaves):
        return -change.factor
    return jnp.where(change.factor == -1, jnp.nan, -change.factor)


def _run(program: Any, inputs: list[_Value]) -> list[_Value]:
    return jaxprs.interpret(program, inputs, functools.partial(_Value, frozenset()), _apply)


def _apply(eqn: Any, inputs: list[_Value]) -> list[_Value]:
    name = eqn.primitive.name
    sources = frozenset().union(*(value.sources for value in inputs))
    if not sources:
        return [_Value(sources, x) for x in jaxprs.evaluate(eqn, [v.factor for v in inputs])]
    if name == "cond" and "gradient" in sources:  # The last branch is that of an ordinary step.
        return _run(jaxprs.bodies(eqn)[-1], inputs[1:])
    scaled = [value for value in inputs if "gradient" in value.sources]
    others = [value for value in inputs if "gradient" not in value.sources]
    factor = 1.0
    if scaled and name in _KEEP_FACTOR:
        factor = scaled[-1].factor
    elif scaled and name == "neg":
        factor = -scaled[0].factor
    elif scaled and name == "add" and "momentum" in inputs[1].sources:
        factor = scaled[0].factor
    elif scaled and others and name == "mul" and others[0].sources <= {"weights"}:
        factor = scaled[0].factor * others[0].factor
    return [_Value(sources, factor)] * len(eqn.outvars)
