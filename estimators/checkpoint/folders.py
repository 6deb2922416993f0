"""Writes, commits and deletes checkpoint folders, so that a crash never leaves half of one."""

import contextlib
import dataclasses
import errno
import json
import os
import secrets
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from estimators.checkpoint import manifest
from estimators.errors import CheckpointError

PARTIAL = ".partial-"
"""Begins the name of a folder that is being written or deleted."""

STAGED_DATA = "data"


def unique_name() -> str:
    """Returns a name that nothing else has."""
    return secrets.token_hex(8)


@contextlib.contextmanager
def explaining_errors(path: Path) -> Iterator[None]:
    """Turns the system's refusal to write `path` into a `CheckpointError`."""
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        problem = "the disk is full" if full else error.strerror or error
        remedy = "Free some space or choose another folder" if full else "Check the folder"
        raise CheckpointError(
            f"Cannot write {path}: {problem}. {remedy}; earlier checkpoints are unharmed."
        ) from error


def sync(path: Path) -> None:
    """Waits until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_folder(folder: Path) -> None:
    """Creates a folder and its parents, durably. Every writer of checkpoints begins here."""
    if sys.platform == "win32":
        raise CheckpointError(
            f"Cannot write to {folder}: saving a model needs POSIX file locks and folders that "
            "can be synced, which Windows lacks. Run under WSL 2, or train with no `model_dir`."
        )
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync(folder.parent)


def write_chunk(data: Path, chunk: int, blocks: Sequence[np.ndarray]) -> None:
    """Writes flat `uint8` blocks end to end, as a Zarr array of one chunk, and syncs it."""
    file = manifest.chunk_file(data, chunk)
    shape = [sum(block.size for block in blocks)]
    header = {"zarr_format": 2, "dtype": "|u1", "order": "C", "shape": shape, "chunks": shape}
    header |= {"compressor": None, "fill_value": None, "filters": None, "dimension_separator": "."}
    file.parent.mkdir(parents=True, exist_ok=True)
    file.with_name(".zarray").write_text(json.dumps(header, sort_keys=True, separators=(",", ":")))
    with file.open("wb") as stream:
        stream.writelines(block.data for block in blocks)
    for path in (file, file.with_name(".zarray"), file.parent):
        sync(path)


def check_replaceable(target: Path) -> None:
    """Refuses a target that holds something other than a checkpoint."""
    if not target.exists() or (target / manifest.FILE).exists():
        return
    if not target.is_dir() or any(not _is_data(path) for path in target.iterdir()):
        raise CheckpointError(
            f"{target} exists and is not a checkpoint. Choose a new or an empty folder."
        )


def commit(staging: Path, contents: manifest.Manifest, target: Path) -> None:
    """Makes `target` the checkpoint whose chunks are in `staging`, in one rename.

    A folder cannot be renamed over another. So an existing target takes in the new chunks
    beside its own, and changes over when its manifest is replaced.
    """
    contents = dataclasses.replace(contents, data=f"data-{unique_name()}")
    data = (staging / STAGED_DATA).rename(staging / contents.data)
    (staging / manifest.FILE).write_bytes(contents.encode())
    for path in (staging / manifest.FILE, data, staging):
        sync(path)
    if not target.exists():
        staging.rename(target)
        sync(target.parent)
        return
    try:
        data.rename(target / contents.data)
        sync(target)
        (staging / manifest.FILE).replace(target / manifest.FILE)
        sync(target)
    finally:
        clear_unused_data(target)


def clear_unused_data(folder: Path) -> None:
    """Deletes the data folders that the manifest does not name, unless it is damaged."""
    with contextlib.suppress(CheckpointError):
        found = [path for path in folder.iterdir() if _is_data(path)]
        if len(found) > 1:
            used = manifest.read(folder).data
            for path in found:
                if path.name != used:
                    discard(path)


def link_chunks(source: Path, target: Path) -> None:
    """Copies a folder of chunks, by hard links where the file system has them."""
    target.mkdir(parents=True)
    for path in source.iterdir():
        copy = target / path.name
        if path.is_dir():
            link_chunks(path, copy)
            continue
        try:
            os.link(path, copy)
        except OSError:
            shutil.copyfile(path, copy)
            sync(copy)
    sync(target)


def remove(folder: Path) -> None:
    """Deletes a checkpoint. It is renamed first, so that no reader sees it half deleted."""
    discard(folder.rename(folder.with_name(PARTIAL + unique_name())))


def discard(folder: Path) -> None:
    """Deletes what can be deleted of a folder that nothing refers to."""
    shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Holds the folder's lock, which the system frees if the process dies."""
    with contextlib.ExitStack() as stack:
        with explaining_errors(folder):
            make_folder(folder)
            import fcntl  # Windows, which lacks it, has been refused by now.

            lock = stack.enter_context((folder / ".lock").open("ab"))
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise CheckpointError(
                    f"Another run is writing to {folder}. Wait for it to end, stop it, or "
                    "choose another `model_dir`."
                ) from None
        # Closing would not be enough if a forked child still had the file open.
        stack.callback(fcntl.flock, lock, fcntl.LOCK_UN)
        yield


def _is_data(path: Path) -> bool:
    return bool(manifest.DATA_FOLDER.fullmatch(path.name))
