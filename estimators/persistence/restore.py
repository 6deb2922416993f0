"""Makes a model's state from a checkpoint of that same model."""

import logging
from collections.abc import Mapping
from typing import Any

import jax

from estimators.checkpoint import Checkpoint
from estimators.errors import CheckpointError
from estimators.persistence import state_arrays
from estimators.persistence.state_arrays import RestoreReport
from estimators.step.state import TrainState
from estimators.step.steps import Steps
from estimators.tables.stack import Stacked

_logger = logging.getLogger(__name__)


def restore(steps: Steps, checkpoint: Checkpoint, key: jax.Array, *, training: bool) -> TrainState:
    """Returns the checkpoint's variables, and if `training`, the slots that still apply."""
    shapes, arrays = steps.structure.shapes, checkpoint.arrays
    _check_variables(shapes, checkpoint, training=training)
    state = steps.start(key, {}, () if training else None)
    tables = steps.structure.tables
    stored = steps.storage.by_key({}) if training else Stacked({}, steps.tables.arrange(tables))
    for name, like in shapes.items():
        steps.tables.load(stored, name, like, arrays[name])
    if training and not state_arrays.has_every_slot(steps, arrays):
        stored.arrays |= steps.storage.create_slots(stored.arrays)
    rest = {name: array for name, array in arrays.items() if name not in shapes}
    state, report = state_arrays.load(steps, state, stored, rest)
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
