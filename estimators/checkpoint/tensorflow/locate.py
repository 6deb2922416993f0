"""Finds the prefix of the TensorFlow checkpoint that a path means."""

import os
import re
import warnings
from pathlib import Path

from estimators.checkpoint.base import unreadable
from estimators.errors import CheckpointError

_SUFFIX = re.compile(r"\.(index|meta|data-\d+-of-\d+)$")
_NEWEST = re.compile(rb'(?<!\w)model_checkpoint_path\s*:\s*"(.*)"')
_ESCAPE = re.compile(rb"\\([0-3][0-7]{2}|.)")


def find_prefix(path: Path) -> Path | None:
    """Returns the prefix for a folder, a SavedModel, a prefix, or any file of a checkpoint."""
    if os.path.isdir(path):
        return _in_folder(path) or _existing(path / "variables" / "variables", path)
    if path.name in ("checkpoint", "saved_model.pb") and os.path.isfile(path):
        return _existing(path) or find_prefix(path.parent)
    return _existing(path, Path(_SUFFIX.sub("", str(path))))


def _existing(*prefixes: Path) -> Path | None:
    return next((prefix for prefix in prefixes if os.path.isfile(f"{prefix}.index")), None)


def _in_folder(folder: Path) -> Path | None:
    named = _named_newest(folder / "checkpoint")
    if named is None:
        return _highest(folder)
    # The path may be that of the folder before it was copied, so its own files come first.
    if prefix := _existing(folder / re.split(r"[/\\]", named)[-1]):
        return prefix
    if not os.path.isabs(named) and (prefix := _existing(folder / named)):
        return prefix
    if prefix := _highest(folder):
        warnings.warn(
            f"{folder / 'checkpoint'} names {named!r}, which is not in that folder. "
            f"Reading {prefix.name!r}, the newest that is.",
            stacklevel=4,
        )
    return prefix or _existing(folder / named)


def _named_newest(file: Path) -> str | None:
    try:
        match = _NEWEST.search(file.read_bytes()) if os.path.isfile(file) else None
    except OSError as error:
        raise unreadable(file, error) from error
    if match is None:
        return None
    name = _ESCAPE.sub(lambda m: bytes([int(m[1], 8)]) if len(m[1]) == 3 else m[1], match[1])
    return os.fsdecode(name)


def _highest(folder: Path) -> Path | None:
    """Returns the prefix with the highest number, if all belong to one series."""
    names = [file.stem for file in folder.glob("?*.index") if file.is_file()]
    if len({name.rstrip("0123456789") for name in names}) > 1:
        raise CheckpointError(
            f"{folder} holds unrelated checkpoints: {sorted(names)}. Give the prefix of one."
        )
    return folder / max(names, key=lambda name: (len(name), name)) if names else None
