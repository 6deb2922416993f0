"""A `TrainState` as the named arrays of a checkpoint, and back."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from estimators.checkpoint import LazyArray, slot_key, split_key
from estimators.errors import CheckpointError
from estimators.training.placement import Split
from estimators.training.splits import for_inference
from estimators.training.steps import Steps, TrainState

STEP, KEY, RATE_SCALE = "global_step", slot_key(None, "rng"), slot_key(None, "rate_scale")


@dataclasses.dataclass(frozen=True)
class RestoreReport:
    """The names that a restore `matched`, found `missing` in the checkpoint, or left `unused`."""

    matched: tuple[str, ...]
    missing: tuple[str, ...]
    unused: tuple[str, ...]

    def assert_existing_objects_matched(self) -> None:
        """Raises a `CheckpointError` unless the checkpoint had all that the state has."""
        if self.missing:
            raise CheckpointError(f"The checkpoint lacks {describe(self.missing)}.")

    def assert_consumed(self) -> None:
        """Raises a `CheckpointError` unless the checkpoint and the state matched in full."""
        self.assert_existing_objects_matched()
        if self.unused:
            raise CheckpointError(f"Nothing took the checkpoint's {describe(self.unused)}.")


def describe(keys: tuple[str, ...] | list[str]) -> str:
    """Lists array names for a message, with the variables of one slot together."""
    by_slot: dict[str | None, list[str]] = {}
    for variable, slot in map(split_key, keys):
        by_slot.setdefault(slot, []).extend([] if variable is None else [repr(variable)])
    return "; ".join(
        " of ".join(filter(None, [slot and f"slot {slot!r}", ", ".join(variables)]))
        for slot, variables in by_slot.items()
    )


def is_slot(key: str) -> bool:
    return split_key(key)[1] is not None


def to_arrays(steps: Steps, state: TrainState) -> dict[str, LazyArray]:
    """Returns views that copy rows off the devices on demand, until the state is donated."""
    shapes = _shapes(steps, state.slots is not None)
    arrays = {
        key: steps.placement.reader(_as_data(value), shapes[key])
        for key, value in _flatten(steps, state).items()
    }
    arrays[STEP] = np.asarray(int(state.step), np.int64)
    if state.slots is not None:
        arrays[KEY] = np.array(jax.random.key_data(state.key))
    if state.rate_scale is not None:
        arrays[RATE_SCALE] = np.array(state.rate_scale)
    return arrays


def overwrite(
    steps: Steps, state: TrainState, arrays: Mapping[str, LazyArray]
) -> tuple[TrainState, RestoreReport]:
    """Returns `state` with the values that `arrays` has for it."""
    return assemble(steps, _flatten(steps, state), state._replace(variables={}), arrays)


def assemble(
    steps: Steps, fresh: dict[str, Any], state: TrainState, arrays: Mapping[str, LazyArray]
) -> tuple[TrainState, RestoreReport]:
    """Builds a state from `arrays`, and for what they lack, from the flat `fresh`.

    Each array of `fresh` is let go before it is replaced, so a caller that holds no other
    reference to it needs no room for a second copy. Of `state` this takes the step and key,
    and whether it has slots.
    """
    training = state.slots is not None
    shapes = _shapes(steps, training)
    check_shapes(shapes, arrays)
    matched = [key for key in shapes if key in arrays and arrays[key].shape == shapes[key].shape]
    missing = [key for key in shapes if key not in matched]
    splits = splits_by_key(steps, training)
    for key in matched:
        if not _is_setting(key):
            if not _is_key(fresh.get(key)):
                fresh.pop(key, None)
            loaded = steps.placement.load(arrays[key], shapes[key], splits[key])
            fresh[key] = _like(fresh.get(key), loaded)
    own = [key for key in (STEP, *((KEY, RATE_SCALE) if training else ())) if key in arrays]
    if STEP in own:
        state = state._replace(step=steps.placement.put(np.int32(arrays[STEP][...])))
    if KEY in own:
        state = state._replace(key=_like(state.key, steps.placement.put(arrays[KEY][...])))
    if RATE_SCALE in own:
        state = state._replace(rate_scale=steps.placement.put(arrays[RATE_SCALE][...]))
    slots = None
    if training:
        leaves = [fresh[slot_key(*slot)] for slot in steps.updates.slots]
        slots = jax.tree.unflatten(jax.tree.structure(steps.updates.abstract), leaves)
    variables = {name: fresh[name] for name in steps.structure.shapes}
    used = {*matched, *own}
    report = RestoreReport(
        (*matched, *own), tuple(missing), tuple(k for k in arrays if k not in used)
    )
    return state._replace(variables=variables, slots=slots), report


def has_every_slot(steps: Steps, arrays: Mapping[str, LazyArray]) -> bool:
    """Whether `assemble` needs no fresh slot, which spares making them all."""
    return all(
        key in arrays
        and arrays[key].shape == like.shape
        and not _is_setting(key)
        and not _is_key(like)
        for key, like in flat_slots(steps, steps.updates.abstract).items()
    )


def _is_setting(key: str) -> bool:
    """A rate that `inject_hyperparams` holds is a setting, and the new setting wins."""
    return "/hyperparams/" in (split_key(key)[1] or "")


def check_shapes(shapes: Mapping[str, Any], arrays: Mapping[str, LazyArray]) -> None:
    for name, like in shapes.items():
        if not is_slot(name) and name in arrays and arrays[name].shape != like.shape:
            raise CheckpointError(
                f"{name!r} has shape {like.shape} in the model, but {arrays[name].shape} in the "
                "checkpoint. Use a new `model_dir`, and `warm_start_from` for what still fits."
            )


def flat_slots(steps: Steps, slots: Any) -> dict[str, Any]:
    keys = [slot_key(*slot) for slot in steps.updates.slots]
    return dict(zip(keys, jax.tree.leaves(slots), strict=True))


def _flatten(steps: Steps, state: TrainState) -> dict[str, jax.Array]:
    return state.variables | ({} if state.slots is None else flat_slots(steps, state.slots))


def _shapes(steps: Steps, training: bool) -> dict[str, jax.ShapeDtypeStruct]:
    slots = flat_slots(steps, steps.updates.abstract) if training else {}
    stored: dict[str, Any] = {
        k: jax.eval_shape(_as_data, v) if _is_key(v) else v for k, v in slots.items()
    }
    return steps.structure.shapes | stored


def splits_by_key(steps: Steps, training: bool) -> dict[str, Split]:
    if not training:
        return for_inference(steps.placement, steps.structure)
    return steps.splits.variables | flat_slots(steps, steps.splits.slots)


def _is_key(value: Any) -> bool:
    return value is not None and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def _as_data(value: jax.Array) -> jax.Array:
    return jax.random.key_data(value) if _is_key(value) else value


def _like(old: Any, data: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(old)) if _is_key(old) else data
