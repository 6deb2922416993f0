"""Finds the checkpoint that a path means."""

import os
from pathlib import Path

from estimators.checkpoint import manifest
from estimators.checkpoint.base import Checkpoint
from estimators.checkpoint.reader import read_folder
from estimators.checkpoint.store import Store
from estimators.checkpoint.tensorflow.bundle import read_bundle
from estimators.checkpoint.tensorflow.locate import find_prefix
from estimators.errors import CheckpointError


def open_checkpoint(path: str | os.PathLike[str]) -> Checkpoint:
    """Opens a checkpoint, ours or TensorFlow's, and reads none of its tables yet.

    Args:
        path: A model folder, for its newest checkpoint, or the folder of one checkpoint.
            Of TensorFlow's, also a prefix, an `.index` file or a SavedModel.
    """
    path = Path(path).absolute()
    if os.path.isdir(path):
        if os.path.exists(path / manifest.FILE):
            return read_folder(path)
        if newest := Store(path).restore(lambda checkpoint: checkpoint):
            return newest
    if prefix := find_prefix(path):
        return read_bundle(prefix)
    problem = "holds no checkpoint" if os.path.exists(path) else "does not exist"
    raise CheckpointError(
        f"{path} {problem}. Expected a model folder, one of its checkpoints, or the folder "
        "or prefix of a TensorFlow checkpoint."
    )
