"""Named arrays to and from disk, in our format and from TensorFlow's."""

from estimators.checkpoint.arrays import LazyArray, RowReader, block_rows, row_blocks
from estimators.checkpoint.keys import slot_key, split_key
from estimators.checkpoint.opening import open_checkpoint
from estimators.checkpoint.snapshot import Checkpoint, DamagedCheckpointError
from estimators.checkpoint.store import Store
from estimators.checkpoint.writer import Team, write_checkpoint

__all__ = [
    "Checkpoint",
    "DamagedCheckpointError",
    "LazyArray",
    "RowReader",
    "Store",
    "Team",
    "block_rows",
    "open_checkpoint",
    "row_blocks",
    "slot_key",
    "split_key",
    "write_checkpoint",
]
