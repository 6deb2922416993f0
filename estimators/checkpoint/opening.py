"""Finds the checkpoint that a path means."""

import os
from pathlib import Path

from estimators.checkpoint import manifest
from estimators.checkpoint.reader import read_folder
from estimators.checkpoint.snapshot import Checkpoint
from estimators.checkpoint.store import Store
from estimators.errors import CheckpointError


def open_checkpoint(path: str | os.PathLike[str]) -> Checkpoint:
    """Opens a checkpoint, ours or TensorFlow's, and reads none of its tables yet.

    Args:
        path: A model folder, for its newest checkpoint, or the folder of one checkpoint.
    """
    path = Path(path).absolute()
    if os.path.isdir(path):
        if os.path.exists(path / manifest.FILE):
            return read_folder(path)
        if newest := Store(path).restore(lambda checkpoint: checkpoint):
            return newest
    raise CheckpointError(f"There is no checkpoint at {path}.")
