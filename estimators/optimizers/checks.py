"""Checks on the arguments of optimizers."""

import inspect
import math
import numbers
from typing import Any

import jax
import optax

from estimators.errors import ConfigError


def check_arguments(owner: str, low: float = 0.0, high: float = math.inf, **given: Any) -> None:
    """Raises unless each is a number in that range. A `learning_rate` may be a schedule too."""
    for name, value in given.items():
        if not (name == "learning_rate" and callable(value)):
            check_range(f"{owner}: `{name}`", name, value, low, high)


def check_range(
    subject: str, key: str, value: Any, low: float, high: float = math.inf, *, strict: bool = False
) -> None:
    """Raises unless `value` is a finite number from `low` (excluded if `strict`) to `high`.

    The message begins with `subject`, and a config's error points at `key`.
    """
    if isinstance(value, jax.Array):  # As `optax.inject_hyperparams` passes it, perhaps traced.
        return
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if is_number and math.isfinite(value):
        above_low = value > low if strict else value >= low
        if above_low and value <= high:
            return
    bounds = [f"above {low:g}" if strict else f"at least {low:g}"] if low > -math.inf else []
    bounds += [f"at most {high:g}"] if high < math.inf else []
    wanted = f"a finite number {' and '.join(bounds)}".strip()
    raise ConfigError(f"{subject} must be {wanted}, but got {value!r}.", argument=key)


def as_transformation(optimizer: Any) -> optax.GradientTransformationExtraArgs:
    """Returns `optimizer` as a transformation that tolerates extra arguments."""
    if isinstance(getattr(getattr(optimizer, "update", None), "__self__", None), optax.MultiSteps):
        # Its `update` hands extra arguments on, though its type does not say so.
        return optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
    if not all(callable(getattr(optimizer, method, None)) for method in ("init", "update")):
        hint = " Call it with a learning rate." if callable(optimizer) else ""
        raise ConfigError(
            "An optimizer must be an optax transformation, such as `optax.adam(0.01)`, "
            f"but got {optimizer!r}.{hint}"
        )
    tx = optax.with_extra_args_support(optimizer)
    parameters = inspect.signature(tx.update).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return tx

    # Some that claim to take extra arguments take only their own, as `optax.contrib.sam` does.
    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        return tx.update(updates, state, params, **{k: extra[k] for k in extra if k in parameters})

    return optax.GradientTransformationExtraArgs(tx.init, update)
