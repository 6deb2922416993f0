"""Transformations of the gradient, to chain before an optimizer."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from estimators.errors import ConfigError
from estimators.optimizers import trees
from estimators.optimizers.checks import check_arguments, check_range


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
