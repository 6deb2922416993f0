"""Writes named arrays to disk and reads them back, a block of rows at a time.

`Store` manages the checkpoints in a model folder. `open_checkpoint` opens one of ours or of
TensorFlow's, and `plan_warm_start` matches its arrays to the variables of a new model.
"""
# ruff: noqa: F401

from estimators.checkpoint.arrays import LazyArray, RowReader, block_rows, is_on_device, row_blocks
from estimators.checkpoint.base import Checkpoint, DamagedCheckpointError, slot_key, split_key
from estimators.checkpoint.moves import Move, moved
from estimators.checkpoint.store import Store, open_checkpoint, read_checkpoint
from estimators.checkpoint.tensorflow.translation import InputColumn, translate
from estimators.checkpoint.vocabulary import VocabInfo
from estimators.checkpoint.warm_start import (
    WarmStartSettings,
    WarmStartSource,
    plan_warm_start,
    selects,
    source_metadata,
)
from estimators.checkpoint.writer import ProcessGroup, write_checkpoint
