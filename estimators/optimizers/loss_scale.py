"""Dynamic loss scaling, which keeps float16 gradients in range."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from estimators.optimizers import trees
from estimators.optimizers.checks import as_transformation, check_arguments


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
