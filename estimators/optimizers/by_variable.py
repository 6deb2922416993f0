"""Gives variables, by name, an optimizer or a learning rate of their own."""

import numbers
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from estimators.errors import ConfigError
from estimators.optimizers import trees
from estimators.optimizers.adagrad import FtrlState, ProximalAdagradState
from estimators.optimizers.checks import as_transformation, check_range


def per_variable(
    default: optax.GradientTransformation, optimizers: Mapping[str, optax.GradientTransformation]
) -> optax.GradientTransformationExtraArgs:
    """Gives some variables an optimizer of their own, and the rest `default`.

    Args:
        default: The optimizer of every variable that no key matches.
        optimizers: By a variable's name, or by a prefix followed by `*`. A name wins over a
            prefix, and a longer prefix over a shorter one. A key that matches nothing is an error.

    Example:
        >>> tx = per_variable(optax.sgd(0.5), {"linear/*": optax.sgd(2.0)})
        >>> ones = {"dnn/kernel": 1.0, "linear/city": 1.0}
        >>> updates, _ = tx.update(ones, tx.init(ones))
        >>> float(updates["dnn/kernel"]), float(updates["linear/city"])
        (-0.5, -2.0)
    """
    chosen = {trees.DEFAULT: default, **optimizers}

    def label(name: str, _: Any) -> str | None:
        return trees.best_match(chosen, name)

    parts: dict[Hashable, Any] = {key: as_transformation(tx) for key, tx in chosen.items()}
    partition = optax.partition(parts, lambda params: trees.map_named(label, params))

    def init(params: Any) -> optax.OptState:
        trees.check_names("Optimizers by variable", chosen, params, patterns=True)
        return partition.init(params)

    return optax.GradientTransformationExtraArgs(init, partition.update)


class LrMultipliersState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    inner_state: optax.OptState


def with_lr_multipliers(
    optimizer: optax.GradientTransformation, multipliers: Mapping[str, optax.ScalarOrSchedule]
) -> optax.GradientTransformationExtraArgs:
    """Trains the named variables as if the learning rate were so many times as large.

    The factor scales what `optimizer` returns; `ftrl` and `proximal_adagrad` take it into their
    step size instead. The constant 0 hides a variable from `optimizer`: it keeps its bits, gets no
    slots and does not count in clipping. A schedule-free optimizer allows only 0 and 1.

    `update` takes an extra argument, `rate_scale`: a further factor on every variable's rate,
    except under a schedule-free optimizer.

    Args:
        optimizer: Any optax transformation.
        multipliers: A number or a schedule, by variable name. In a nested tree, a name is the
            keys joined by `/`.

    Example:
        >>> tx = with_lr_multipliers(optax.adam(0.5), {"table": 4.0})
        >>> ones = {"kernel": 1.0, "table": 1.0}
        >>> updates, _ = tx.update(ones, tx.init(ones))
        >>> round(float(updates["kernel"]), 3), round(float(updates["table"]), 3)
        (-0.5, -2.0)
    """
    for name, multiplier in multipliers.items():
        if not callable(multiplier):
            check_range(f"The learning rate multiplier of {name!r}", name, multiplier, 0)
    frozen = frozen_variables(multipliers)
    scaled = {name: m for name, m in multipliers.items() if not _is_constant(m, 0, 1)}
    inner = as_transformation(optimizer)
    if frozen:
        inner = optax.masked(
            inner, lambda tree: trees.map_named(lambda n, _: n not in frozen, tree)
        )

    def init(params: Any) -> LrMultipliersState:
        trees.check_names("Learning rate multipliers", multipliers, params)
        inner_state = inner.init(params)
        if refused := sorted(schedule_free_variables(inner_state) & scaled.keys()):
            raise ConfigError(
                f"A schedule-free optimizer allows only the multipliers 0 and 1, but "
                f"{refused[0]!r} has {scaled[refused[0]]!r}. Give it an optimizer of its own."
            )
        return LrMultipliersState(jnp.zeros([], jnp.int32), inner_state)

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        factors = {name: m(state.count) if callable(m) else m for name, m in scaled.items()}
        if (rate_scale := extra.pop("rate_scale", None)) is not None:
            for name in sorted(set(trees.names(updates)) - schedule_free_variables(state)):
                factors[name] = factors[name] * rate_scale if name in factors else rate_scale
        outer = extra.pop("take_multiplier", lambda name: 1.0)
        taken = set()

        def take(name: str) -> Any:
            taken.add(name)
            return factors.get(name, 1.0) * outer(name)

        def finish(name: str, change: jax.Array) -> jax.Array:
            if name in frozen:
                return trees.no_update(change)
            if name in taken or name not in factors:
                return change
            return change * jnp.asarray(factors[name], jnp.result_type(change))

        updates, inner_state = inner.update(
            updates, state.inner_state, params, take_multiplier=take, **extra
        )
        _check_delivered(scaled.keys() - taken, inner_state)
        state = LrMultipliersState(optax.safe_increment(state.count), inner_state)
        return trees.map_named(finish, updates), state

    return optax.GradientTransformationExtraArgs(init, update)


def frozen_variables(multipliers: Mapping[str, optax.ScalarOrSchedule]) -> set[str]:
    """Returns the names whose multiplier is the constant 0."""
    return {name for name, multiplier in multipliers.items() if _is_constant(multiplier, 0)}


def schedule_free_variables(opt_state: optax.OptState) -> set[str]:
    """Returns the variables under a schedule-free optimizer, whose rate cannot be scaled."""
    states = trees.find_states(opt_state, optax.contrib.ScheduleFreeState)
    return {name for state in states for name in trees.names(state.z)}


def _is_constant(multiplier: Any, *values: float) -> bool:
    return isinstance(multiplier, numbers.Real) and multiplier in values


def _check_delivered(untaken: set[str], state: optax.OptState) -> None:
    """Raises if a proximal optimizer did not get a multiplier to put into its step size."""
    slots = [found.accumulator for found in trees.find_states(state, FtrlState)]
    slots += [found.sum_of_squares for found in trees.find_states(state, ProximalAdagradState)]
    if lost := sorted(untaken.intersection(name for slot in slots for name in trees.names(slot))):
        raise ConfigError(
            f"The multiplier of {lost[0]!r} cannot reach ftrl or proximal_adagrad: a wrapper "
            "drops extra arguments. Make it an `optax.GradientTransformationExtraArgs` that hands "
            "them on, or give the variable an optimizer of its own."
        )
