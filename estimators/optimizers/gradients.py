"""Transformations of the gradient, before an optimizer gets it."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from estimators.errors import ConfigError
from estimators.optimizers import trees
from estimators.optimizers.checks import as_transformation, check_arguments, check_range


def scale_gradients(multipliers: Mapping[str, float]) -> optax.GradientTransformation:
    """Multiplies the gradients of the named variables.

    Adam and Adagrad divide by the gradient's size, which all but cancels a factor applied before
    them. To change a variable's learning rate, use `with_lr_multipliers`.

    Example:
        >>> tx = optax.chain(scale_gradients({"table": 4.0}), optax.sgd(0.5))
        >>> ones = {"kernel": 1.0, "table": 1.0}
        >>> updates, _ = tx.update(ones, tx.init(ones))
        >>> float(updates["kernel"]), float(updates["table"])
        (-0.5, -2.0)
    """
    factors = dict(multipliers)
    for name, factor in factors.items():
        check_range(f"The gradient multiplier of {name!r}", name, factor, -math.inf)

    def init(params: Any) -> optax.EmptyState:
        trees.check_names("Gradient multipliers", factors, params)
        return optax.EmptyState()

    def scale(name: str, gradient: jax.Array) -> jax.Array:
        return gradient * factors[name] if name in factors else gradient

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        return trees.map_named(scale, updates), state

    return optax.GradientTransformation(init, update)


def clip_gradients(max_norm: float) -> optax.GradientTransformation:
    """Shrinks all gradients by one factor, so that their joint norm is at most `max_norm`.

    Example:
        >>> tx = clip_gradients(2.5)
        >>> tx.update(jnp.array([6.0, 8.0]), tx.init(None))[0].tolist()
        [1.5, 2.0]
    """
    check_range("The norm that gradients are clipped to", "max_norm", max_norm, 0, strict=True)
    return optax.clip_by_global_norm(max_norm)


def add_l2(l2: float, pattern: str = "embeddings/*") -> optax.GradientTransformation:
    """Adds the gradient of `l2 * sum(row ** 2)` for each row in use.

    A row is in use when its gradient is not all zeros. So a rare id does not fade between its
    appearances, and sparse and dense updates agree.

    Args:
        l2: The penalty's weight, as in Keras's `L2` regularizer.
        pattern: The variables to penalize: a name, or a prefix followed by `*`.

    Example:
        >>> table = {"embeddings/city": jnp.array([[3.0], [3.0]])}
        >>> gradient = {"embeddings/city": jnp.array([[1.0], [0.0]])}
        >>> tx = add_l2(0.5)
        >>> tx.update(gradient, tx.init(table), table)[0]["embeddings/city"].tolist()
        [[4.0], [0.0]]
    """
    check_arguments("add_l2", l2=l2)

    def init(params: Any) -> optax.EmptyState:
        trees.check_names("add_l2", [pattern], params, patterns=True)
        return optax.EmptyState()

    def penalize(name: str, gradient: jax.Array, weights: jax.Array) -> jax.Array:
        if not trees.matches(pattern, name):
            return gradient
        in_use = jnp.any(gradient != 0, axis=range(1, jnp.ndim(gradient)), keepdims=True)
        return gradient + jnp.where(in_use, 2 * l2 * weights, 0)

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        if params is None:
            raise ConfigError("add_l2 needs the variables: call `update(grads, state, params)`.")
        return trees.map_named(penalize, updates, params), state

    return optax.GradientTransformation(init, update)


class LossScaleState(NamedTuple):
    scale: jax.Array
    finite_steps: jax.Array
    last_finite: jax.Array
    inner_state: optax.OptState


class LossScaled(optax.GradientTransformationExtraArgs):
    """A loss-scaled optimizer that shows its parts, so that clipping can be put inside it."""

    inner: optax.GradientTransformation
    wrap: Callable[[optax.GradientTransformation], optax.GradientTransformationExtraArgs]


def dynamic_loss_scale(
    optimizer: optax.GradientTransformation,
    initial_scale: float = 32768.0,
    growth_steps: int = 2000,
) -> optax.GradientTransformationExtraArgs:
    """Takes the gradients of `loss * state.scale`, and hands `optimizer` the true ones.

    A step with a non-finite gradient changes no variable, slot or count, and halves the scale,
    down to 1. After `growth_steps` finite steps in a row the scale doubles. Keep this outermost:
    clipping and `optax.MultiSteps` go inside it.

    Example:
        >>> tx = dynamic_loss_scale(optax.sgd(0.5), initial_scale=8)
        >>> updates, state = tx.update(jnp.array(8.0), tx.init(jnp.array(0.0)))
        >>> float(updates)
        -0.5
        >>> updates, state = tx.update(jnp.array(jnp.inf), state)
        >>> bool(updates == 0), float(state.scale)
        (True, 4.0)
    """
    check_arguments("dynamic_loss_scale", 1, initial_scale=initial_scale, growth_steps=growth_steps)
    inner = as_transformation(optimizer)

    def init(params: Any) -> LossScaleState:
        scale = jnp.asarray(initial_scale, jnp.float32)
        return LossScaleState(scale, jnp.zeros([], jnp.int32), jnp.array(True), inner.init(params))

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        gradients = jax.tree.map(lambda gradient: gradient / state.scale, updates)
        finite = jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients)]).all()
        updates, stepped = inner.update(gradients, state.inner_state, params, **extra)
        updates = optax.tree.where(finite, updates, jax.tree.map(trees.no_update, updates))
        inner_state = optax.tree.where(finite, stepped, state.inner_state)
        return updates, LossScaleState(*_adjust(state, finite, growth_steps), finite, inner_state)

    scaled = LossScaled(init, update)
    scaled.inner = inner
    scaled.wrap = functools.partial(
        dynamic_loss_scale, initial_scale=initial_scale, growth_steps=growth_steps
    )
    return scaled


def current_scale(opt_state: optax.OptState) -> jax.Array | None:
    """Returns what to multiply the next loss by, or None without loss scaling."""
    return next((state.scale for state in trees.find_states(opt_state, LossScaleState)), None)


def last_step_finite(opt_state: optax.OptState) -> jax.Array | None:
    """Returns whether the last step was applied, or None without loss scaling."""
    return next((state.last_finite for state in trees.find_states(opt_state, LossScaleState)), None)


def _adjust(state: LossScaleState, finite: jax.Array, growth_steps: int) -> tuple[Any, Any]:
    """Returns the next scale, and the number of finite steps that it has lasted."""
    steps = state.finite_steps + 1
    due = steps >= growth_steps
    grown = jnp.where(due & jnp.isfinite(state.scale * 2), state.scale * 2, state.scale)
    scale = jnp.where(finite, grown, jnp.maximum(state.scale / 2, 1))
    return scale, jnp.where(finite & ~due, steps, 0)
