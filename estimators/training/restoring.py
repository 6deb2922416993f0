"""Makes a model's state from a checkpoint of that same model."""

import logging
from collections.abc import Mapping
from typing import Any

import jax

from estimators.checkpoint import Checkpoint
from estimators.errors import CheckpointError
from estimators.training import state_arrays
from estimators.training.state_arrays import RestoreReport
from estimators.training.steps import Steps, TrainState

_logger = logging.getLogger(__name__)


def restore(steps: Steps, checkpoint: Checkpoint, key: jax.Array, *, training: bool) -> TrainState:
    """Returns the checkpoint's variables, and if `training`, the slots that still apply."""
    shapes, arrays = steps.structure.shapes, checkpoint.arrays
    _check_variables(shapes, checkpoint, training=training)
    splits = state_arrays.splits_by_key(steps, training)
    fresh = {n: steps.placement.load(arrays[n], like, splits[n]) for n, like in shapes.items()}
    state = steps.start(key, {}, () if training else None)
    if training and not state_arrays.has_every_slot(steps, arrays):
        fresh |= state_arrays.flat_slots(steps, steps.create_slots(fresh))
    rest = {name: array for name, array in arrays.items() if name not in shapes}
    state, report = state_arrays.assemble(steps, fresh, state, rest)
    if training:
        _log_unmatched_slots(report)
    return state


def _check_variables(shapes: Mapping[str, Any], checkpoint: Checkpoint, *, training: bool) -> None:
    """Predicting may leave some stored variables unused; training may not."""
    state_arrays.check_shapes(shapes, checkpoint.arrays)
    stored = {key for key in checkpoint.arrays if not state_arrays.is_slot(key)}
    lacking = shapes.keys() - stored
    spare = stored - shapes.keys() - {state_arrays.STEP} if training else set()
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
        if slots := [key for key in keys if state_arrays.is_slot(key)]:
            _logger.warning(message, state_arrays.describe(slots))
