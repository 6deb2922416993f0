"""Adagrad with one accumulator a row."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from estimators.optimizers.checks import check_arguments


class RowwiseAdagradState(NamedTuple):
    row_sum_of_squares: Any


def rowwise_adagrad(
    learning_rate: optax.ScalarOrSchedule,
    initial_accumulator_value: float = 0.1,
    eps: float = 1e-7,
) -> optax.GradientTransformationExtraArgs:
    """Adagrad that keeps one accumulator a row: the sum, over steps, of the row's mean square.

    A `[rows, width]` table gets a `[rows]` slot, `row_sum_of_squares`. For vectors, and for
    tables of width 1, this is `optax.adagrad`.

    Example:
        >>> tx = rowwise_adagrad(1.0, initial_accumulator_value=0.0, eps=0.0)
        >>> gradient = jnp.array([[4.0, 0.0, 0.0, 0.0]])
        >>> updates, _ = tx.update(gradient, tx.init(gradient))
        >>> round(float(updates[0, 0]), 4)
        -2.0
    """
    check_arguments("rowwise_adagrad", learning_rate=learning_rate, eps=eps)
    check_arguments("rowwise_adagrad", initial_accumulator_value=initial_accumulator_value)

    def start(weights: jax.Array) -> jax.Array:
        return jnp.full_like(weights, initial_accumulator_value, shape=jnp.shape(weights)[:1])

    def accumulate(gradient: jax.Array, total: jax.Array) -> jax.Array:
        return total + jnp.mean(jnp.square(gradient), axis=range(1, jnp.ndim(gradient)))

    def scale(gradient: jax.Array, total: jax.Array) -> jax.Array:
        total = jnp.expand_dims(total, range(1, jnp.ndim(gradient)))
        return gradient * jnp.where(total > 0, jax.lax.rsqrt(total + eps), 0)

    def init(params: Any) -> RowwiseAdagradState:
        return RowwiseAdagradState(jax.tree.map(start, params))

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        totals = jax.tree.map(accumulate, updates, state.row_sum_of_squares)
        return jax.tree.map(scale, updates, totals), RowwiseAdagradState(totals)

    return optax.chain(
        optax.GradientTransformation(init, update), optax.scale_by_learning_rate(learning_rate)
    )
