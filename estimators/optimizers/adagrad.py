"""The relatives of Adagrad that optax lacks: row-wise, proximal and FTRL.

The last two solve for the next weight, so that L1 gives exact zeros. Their update is the new weight
less the old. Scaling it would lose the zeros, so they take multipliers into their step size,
through the extra argument `take_multiplier`. Nor does the update show their rate, so they give it
to the extra argument `report_rate`.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from estimators.errors import ConfigError
from estimators.optimizers import trees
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


class FtrlState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    accumulator: Any
    linear: Any


class ProximalAdagradState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    sum_of_squares: Any


def ftrl(
    learning_rate: optax.ScalarOrSchedule = 0.001,
    learning_rate_power: float = -0.5,
    initial_accumulator_value: float = 0.1,
    l1_regularization_strength: float = 0.0,
    l2_regularization_strength: float = 0.0,
    l2_shrinkage_regularization_strength: float = 0.0,
    beta: float = 0.0,
) -> optax.GradientTransformationExtraArgs:
    """FTRL-Proximal (McMahan et al., 2013), with Keras's arguments and arithmetic.

    A weight is computed from its slots, `accumulator` and `linear`, and the present rate. So a
    dense step zeroes a weight that has had no gradient, and a falling rate shrinks the weights.
    A step at rate 0 changes nothing.

    Example:
        >>> tx = ftrl(0.5, l1_regularization_strength=1.0)
        >>> weights = jnp.array([0.1, 0.1])
        >>> updates, _ = tx.update(jnp.array([0.5, -9.0]), tx.init(weights), weights)
        >>> [round(w, 2) for w in optax.apply_updates(weights, updates).tolist()]
        [0.0, 0.54]
    """
    l1, l2 = l1_regularization_strength, l2_regularization_strength
    shrinkage = l2_shrinkage_regularization_strength
    _check("ftrl", learning_rate, initial_accumulator_value, l1, l2)
    check_arguments("ftrl", -math.inf, 0, learning_rate_power=learning_rate_power)
    check_arguments("ftrl", l2_shrinkage_regularization_strength=shrinkage, beta=beta)

    def root(total: jax.Array) -> jax.Array:
        if isinstance(learning_rate_power, float) and learning_rate_power == -0.5:
            return jnp.sqrt(total)  # Several times as fast as a power.
        return total**-learning_rate_power

    def solve(rate: Any, gradient: Any, weights: Any, before: Any, linear: Any) -> tuple[Any, ...]:
        total = before + jnp.square(gradient)
        pull = (root(total) - root(before)) / rate
        linear = linear + (gradient + 2 * shrinkage * weights - pull * weights)
        curvature = (root(total) + beta) / rate + 2 * l2
        solved = (jnp.clip(linear, -l1, l1) - linear) / jnp.where(curvature > 0, curvature, jnp.inf)
        return solved, total, linear

    def init(params: Any) -> FtrlState:
        totals = optax.tree.full_like(params, initial_accumulator_value)
        return FtrlState(jnp.zeros([], jnp.int32), totals, optax.tree.zeros_like(params))

    return _proximal(init, solve, learning_rate)


def proximal_adagrad(
    learning_rate: optax.ScalarOrSchedule,
    initial_accumulator_value: float = 0.1,
    l1_regularization_strength: float = 0.0,
    l2_regularization_strength: float = 0.0,
) -> optax.GradientTransformationExtraArgs:
    """An Adagrad step, then the L1 and L2 proximal step (Duchi and Singer, 2009).

    It is TensorFlow's `ProximalAdagradOptimizer`. Its slot is `sum_of_squares`, and a step at
    rate 0 changes nothing.

    Example:
        >>> tx = proximal_adagrad(0.5, l1_regularization_strength=1.0)
        >>> weights = jnp.array([0.1])
        >>> updates, _ = tx.update(jnp.array([0.5]), tx.init(weights), weights)
        >>> optax.apply_updates(weights, updates).tolist()
        [0.0]
    """
    l1, l2 = l1_regularization_strength, l2_regularization_strength
    _check("proximal_adagrad", learning_rate, initial_accumulator_value, l1, l2)

    def solve(rate: Any, gradient: Any, weights: Any, before: Any) -> tuple[Any, ...]:
        total = before + jnp.square(gradient)
        step = jnp.where(total > 0, rate * jax.lax.rsqrt(total), 0)
        moved = weights - step * gradient
        return jnp.sign(moved) * jnp.maximum(abs(moved) - step * l1, 0) / (1 + step * l2), total

    def init(params: Any) -> ProximalAdagradState:
        totals = optax.tree.full_like(params, initial_accumulator_value)
        return ProximalAdagradState(jnp.zeros([], jnp.int32), totals)

    return _proximal(init, solve, learning_rate)


def _proximal(
    init: optax.TransformInitFn,
    solve: Callable[..., tuple[Any, ...]],
    learning_rate: optax.ScalarOrSchedule,
) -> optax.GradientTransformationExtraArgs:
    """Builds an optimizer from `solve(rate, gradient, weights, *slots) -> (weights, *slots)`."""

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        if params is None:
            raise ConfigError(
                "ftrl and proximal_adagrad need the variables: call `update(grads, state, params)`."
            )
        count, *slots = state
        base = learning_rate(count) if callable(learning_rate) else learning_rate
        multiplier = extra.get("take_multiplier", lambda name: 1.0)

        def step(name: str, gradient: Any, weights: Any, *old: Any) -> tuple[Any, ...]:
            extra.get("report_rate", lambda rate: None)(base)
            rate = jnp.asarray(base * multiplier(name), jnp.result_type(weights))
            moves = rate != 0
            solved, *new = solve(jnp.where(moves, rate, 1), gradient, weights, *old)
            change = jnp.where(moves, solved - weights, -0.0)
            return change, *(jnp.where(moves, a, b) for a, b in zip(new, old, strict=True))

        results = trees.map_named(step, updates, params, *slots)
        # `jax.tree.transpose` would fail where a mask leaves this optimizer no variable.
        updates, *slots = (
            jax.tree.map(lambda _, result, i=i: result[i], updates, results)
            for i in range(len(state))
        )
        return updates, type(state)(optax.safe_increment(count), *slots)

    return optax.GradientTransformationExtraArgs(init, update)


def _check(name: str, rate: Any, initial: float, l1: float, l2: float) -> None:
    check_arguments(name, learning_rate=rate, initial_accumulator_value=initial)
    check_arguments(name, l1_regularization_strength=l1, l2_regularization_strength=l2)
