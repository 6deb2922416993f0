"""Converts a `TrainState` to the named arrays of a checkpoint, and back."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from estimators.checkpoint import Checkpoint, LazyArray, slot_key, split_key
from estimators.errors import CheckpointError
from estimators.step.steps import Steps, TrainState
from estimators.tables.stack import Stacked

STEP, KEY, RATE_SCALE = "global_step", slot_key(None, "rng"), slot_key(None, "rate_scale")
_logger = logging.getLogger(__name__)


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


def variables_among(arrays: Mapping[str, LazyArray]) -> dict[str, LazyArray]:
    """Returns the arrays that are not slots, in order of name."""
    return {name: arrays[name] for name in sorted(arrays) if not is_slot(name)}


def stored_of(steps: Steps, state: TrainState) -> Stacked:
    """Returns the variables, and any slots, by key. Changing the result leaves `state` as it is."""
    if state.slots is None:
        return Stacked.of(state.variables)
    return steps.storage.by_key(steps.storage.flatten(state.variables, state.slots))


def with_stored(steps: Steps, state: TrainState, stored: Stacked) -> TrainState:
    """Undoes `stored_of`."""
    if state.slots is None:
        return state._replace(variables=stored.simplest())
    variables, slots = steps.storage.unflatten(stored.arrays)
    return state._replace(variables=variables, slots=slots)


def to_arrays(
    steps: Steps, state: TrainState, stored: Stacked | None = None
) -> dict[str, LazyArray]:
    """Returns views that copy rows off the devices on demand, until the state is donated.

    If `stored` is given, the views read what it holds at that time, in place of `state`.
    """
    stored = stored_of(steps, state) if stored is None else stored
    arrays = {
        key: np.array(jax.random.key_data(stored[key]))
        if _is_key(like)
        else steps.tables.reader(stored, key, like)
        for key, like in _shapes(steps, state).items()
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
    """Returns a state with the values that `arrays` has for it. `state` stays as it is."""
    stored = stored_of(steps, state)
    for key in {stored.stored_name(key) for key in arrays if key in stored}:
        stored.arrays[key] = stored.arrays[key].copy()
    return load(steps, state, stored, arrays)


def load(
    steps: Steps, state: TrainState, stored: Stacked, arrays: Mapping[str, LazyArray]
) -> tuple[TrainState, RestoreReport]:
    """Writes `arrays` over `stored` in place, and returns the state that this makes.

    `stored` must have whatever `arrays` lacks. Of `state` this takes the step and key, and whether
    it has slots.
    """
    shapes, put = _shapes(steps, state), steps.tables.put
    check_shapes(shapes, arrays)
    matched = [key for key, like in shapes.items() if _fits(arrays.get(key), like)]
    for key in matched:
        if _is_key(shapes[key]):
            stored[key] = _as_key(stored[key], put(arrays[key][...]))
        elif not _is_setting(key):
            steps.tables.load(stored, key, shapes[key], arrays[key])
    training = state.slots is not None
    own = [key for key in (STEP, *((KEY, RATE_SCALE) if training else ())) if key in arrays]
    if STEP in own:
        state = state._replace(step=put(np.int32(arrays[STEP][...])))
    if KEY in own:
        state = state._replace(key=_as_key(state.key, put(arrays[KEY][...])))
    if RATE_SCALE in own:
        state = state._replace(rate_scale=put(arrays[RATE_SCALE][...]))
    used = {*matched, *own}
    missing, unused = (tuple(key for key in keys if key not in used) for keys in (shapes, arrays))
    return with_stored(steps, state, stored), RestoreReport((*matched, *own), missing, unused)


def has_every_slot(steps: Steps, arrays: Mapping[str, LazyArray]) -> bool:
    """Whether `load` needs no fresh slot, which spares making them all."""
    return all(
        _fits(arrays.get(key), like) and not _is_setting(key) and not _is_key(like)
        for key, like in steps.storage.shapes.items()
        if is_slot(key)
    )


def _fits(array: LazyArray | None, like: Any) -> bool:
    like = jax.eval_shape(jax.random.key_data, like) if _is_key(like) else like
    return array is not None and array.shape == like.shape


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


def _shapes(steps: Steps, state: TrainState) -> dict[str, jax.ShapeDtypeStruct]:
    return steps.structure.shapes if state.slots is None else steps.storage.shapes


def _is_key(value: Any) -> bool:
    return jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def _as_key(like: jax.Array, data: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(like))


def restore(steps: Steps, checkpoint: Checkpoint, key: jax.Array, *, training: bool) -> TrainState:
    """Returns the checkpoint's variables, and if `training`, the slots that still apply."""
    shapes, arrays = steps.structure.shapes, checkpoint.arrays
    _check_variables(shapes, checkpoint, training=training)
    state = steps.start(key, {}, () if training else None)
    tables = steps.structure.tables
    stored = steps.storage.by_key({}) if training else Stacked({}, steps.tables.arrange(tables))
    for name, like in shapes.items():
        steps.tables.load(stored, name, like, arrays[name])
    if training and not has_every_slot(steps, arrays):
        stored.arrays |= steps.storage.create_slots(stored.arrays)
    rest = {name: array for name, array in arrays.items() if name not in shapes}
    state, report = load(steps, state, stored, rest)
    if training:
        _log_unmatched_slots(report)
    return state


def _check_variables(shapes: Mapping[str, Any], checkpoint: Checkpoint, *, training: bool) -> None:
    """Predicting may leave some stored variables unused; training may not."""
    check_shapes(shapes, checkpoint.arrays)
    stored = {key for key in checkpoint.arrays if not is_slot(key)}
    lacking = shapes.keys() - stored
    spare = stored - shapes.keys() - {STEP} if training else set()
    if lacking or spare:
        raise CheckpointError(
            f"The model does not fit the checkpoint {checkpoint.path}: only the model has "
            f"{sorted(lacking)}, and only the checkpoint has {sorted(spare)}. Use a new "
            "`model_dir`, and `warm_start_from` this one."
        )


def _log_unmatched_slots(report: RestoreReport) -> None:
    for keys, message in (
        (report.missing, "Starting afresh, as the checkpoint lacks them: %s."),
        (report.unused, "The optimizer has no use for the saved %s."),
    ):
        if slots := [key for key in keys if is_slot(key)]:
            _logger.warning(message, describe(slots))
