"""Named arrays to and from disk, in our format and from TensorFlow's."""

from estimators.checkpoint.arrays import LazyArray, RowReader, block_rows, is_on_device, row_blocks
from estimators.checkpoint.keys import slot_key, split_key
from estimators.checkpoint.opening import open_checkpoint
from estimators.checkpoint.settings import WarmStartSettings
from estimators.checkpoint.snapshot import Checkpoint, DamagedCheckpointError
from estimators.checkpoint.sources import WarmStartSource
from estimators.checkpoint.store import Store
from estimators.checkpoint.tensorflow.contrib import InputColumn
from estimators.checkpoint.tensorflow.translation import translate
from estimators.checkpoint.vocabulary import VocabInfo
from estimators.checkpoint.warm_start import WarmStart, plan_warm_start, selects, source_metadata
from estimators.checkpoint.writer import Team, write_checkpoint

__all__ = [
    "Checkpoint",
    "DamagedCheckpointError",
    "InputColumn",
    "LazyArray",
    "RowReader",
    "Store",
    "Team",
    "VocabInfo",
    "WarmStart",
    "WarmStartSettings",
    "WarmStartSource",
    "block_rows",
    "is_on_device",
    "open_checkpoint",
    "plan_warm_start",
    "row_blocks",
    "selects",
    "slot_key",
    "source_metadata",
    "split_key",
    "translate",
    "write_checkpoint",
]
