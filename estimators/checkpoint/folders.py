"""Puts checkpoint folders in place, and takes them away, so that a crash leaves none by half."""

import contextlib
import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from estimators.checkpoint import manifest
from estimators.errors import CheckpointError

PARTIAL = ".partial-"
"""Begins the name of a folder that is being written or deleted."""

STAGED_DATA = "data"


def token() -> str:
    """Returns a name that nothing else has."""
    return secrets.token_hex(8)


@contextlib.contextmanager
def reporting(path: Path) -> Iterator[None]:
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
    """Creates a folder and its parents, durably."""
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync(folder.parent)


def check_replaceable(target: Path) -> None:
    """Refuses a target that holds something other than a checkpoint."""
    if not target.exists() or (target / manifest.FILE).exists():
        return
    if not target.is_dir() or any(not _is_data(path) for path in target.iterdir()):
        raise CheckpointError(
            f"{target} exists and is not a checkpoint. Choose a new or an empty folder."
        )


def commit(staging: Path, contents: manifest.Manifest, target: Path) -> None:
    """Makes `target` the checkpoint whose parts are in `staging`, in one rename.

    A folder cannot be renamed over another. So an existing target takes in the new parts
    beside its own, and changes over when its manifest is replaced.
    """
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
    """Deletes the parts that a sound manifest does not name."""
    with contextlib.suppress(CheckpointError):
        found = [path for path in folder.iterdir() if _is_data(path)]
        if len(found) > 1:
            used = manifest.decode(manifest.read_bytes(folder) or b"", folder).data
            for path in found:
                if path.name != used:
                    discard(path)


def link_parts(source: Path, target: Path) -> None:
    """Copies a folder of parts, by hard links where the file system has them."""
    target.mkdir(parents=True)
    for path in source.iterdir():
        copy = target / path.name
        if path.is_dir():
            link_parts(path, copy)
            continue
        try:
            os.link(path, copy)
        except OSError:
            shutil.copyfile(path, copy)
            sync(copy)
    sync(target)


def remove(folder: Path) -> None:
    """Deletes a checkpoint, which no reader sees half deleted."""
    discard(folder.rename(folder.with_name(PARTIAL + token())))


def discard(folder: Path) -> None:
    """Deletes what can be deleted of a folder that nothing refers to."""
    shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Holds the folder's lock, which the system frees if the process dies."""
    import fcntl

    with contextlib.ExitStack() as stack:
        with reporting(folder):
            make_folder(folder)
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
