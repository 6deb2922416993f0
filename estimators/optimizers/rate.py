"""The learning rate of an optimizer, for logs.

An optax transformation is two closures, and records its rate nowhere else. Trial steps would
confuse the rate with clipping and preconditioning, so this reads the closures that it knows.
"""

import enum
import inspect
import math
from collections.abc import Callable
from typing import Any

import optax

from estimators.optimizers.partition import DEFAULT


class _Part(enum.Enum):
    """A part of a chain that is no factor."""

    DECAY = enum.auto()
    OPAQUE = enum.auto()  # It may hold a rate of its own.


# Their transformations only give a direction, but for the few that set their own step size.
_KNOWN_MODULES = ("optax._src.transform", "optax._src.base", "optax.transforms.", "estimators.")
_SELF_SCALING = ("scale_by_polyak", "scale_by_rprop", "scale_by_distance_over_gradients")
_WRAPPERS = {
    "apply_if_finite": "inner",
    "as_transformation": "tx",
    "dynamic_loss_scale": "inner",
    "masked": "inner",
    "with_extra_args_support": "tx",
    "with_lr_multipliers": "inner",
}


def learning_rate(optimizer: optax.GradientTransformation, step: int) -> float | None:
    """Returns the rate of the update that follows `step` others, or None if it cannot be told.

    Multipliers are left out. For `per_variable`, it is the default optimizer's rate.

    >>> learning_rate(optax.adam(optax.linear_schedule(1.0, 0.0, 4)), 3)
    0.25
    """
    try:
        parts = _factors(optimizer.update)
    except LookupError:
        return None
    factors = [part for part in parts if not isinstance(part, _Part)]
    only_signs = all(not callable(factor) and abs(factor) == 1 for factor in factors)
    if not factors or (only_signs and any(part is _Part.OPAQUE for part in parts)):
        return None  # The rate is somewhere else.
    if [part for part in parts if part is not _Part.OPAQUE][-1] is _Part.DECAY:
        return None  # `fromage`, which has folded its decay into the rate.
    rate = -math.prod(_at(factor, step) for factor in factors)
    return abs(rate) if rate >= 0 else None


def _factors(update: Callable[..., Any]) -> list[optax.ScalarOrSchedule | _Part]:
    """Returns what `update` multiplies its direction by, or raises `LookupError`."""
    if not inspect.isfunction(update):
        raise LookupError  # `MultiSteps`, whose schedules run on another clock.
    maker = update.__qualname__.partition(".")[0]
    held = inspect.getclosurevars(update).nonlocals
    match maker:
        case "scale":
            return [held["step_size"]]
        case "scale_by_schedule":
            return [held["step_size_fn"]]
        case "_proximal":
            return [-1, held["learning_rate"]]
        case "inject_hyperparams":
            return [-1, _injected(held)]
        case "chain":
            return [factor for part in held["update_fns"] for factor in _factors(part)]
        case "named_chain":
            return [factor for _, part in held["transforms"] for factor in _factors(part.update)]
        case "partition":
            return _factors(held["transforms"][DEFAULT].update)
        case "add_decayed_weights":
            return [_Part.DECAY]
        case "reduce_on_plateau":
            raise LookupError
    if maker in _WRAPPERS:
        return _factors(held[_WRAPPERS[maker]].update)
    known = update.__module__.startswith(_KNOWN_MODULES) and maker not in _SELF_SCALING
    return [] if known else [_Part.OPAQUE]


def _injected(held: Any) -> optax.ScalarOrSchedule:
    schedule = getattr(held["sched_hps"].get("learning_rate"), "schedule_fn", None)
    if schedule is None:
        raise LookupError  # A constant lives in the state, where anyone may change it.
    return schedule


def _at(factor: optax.ScalarOrSchedule, step: int) -> float:
    return float(factor(step) if callable(factor) else factor)
