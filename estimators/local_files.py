"""The paths that the library writes to: they are local, and what is written appears whole."""

import contextlib
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from estimators.errors import ConfigError

# `Path` turns the two slashes of a URL into one. A single letter is a Windows drive.
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/")
_DRAFT, _LOCK = ".draft-", ".lock"


def local_path(path: str | os.PathLike[str]) -> Path:
    """Returns a path, and refuses a URL, which the system would take for a folder's name."""
    if _URL.match(os.fspath(path)):
        raise ConfigError(
            f"{os.fspath(path)} is a URL, and only local paths work here. Copy or mount it.",
            value=os.fspath(path),
        )
    return Path(path)


@contextlib.contextmanager
def draft_in(folder: Path) -> Iterator[Path]:
    """Gives a hidden path to fill and then rename, and deletes it unless it was renamed.

    It first deletes the drafts of writers that were killed, which no longer hold their locks.
    """
    import filelock

    for other in folder.glob(f"{_DRAFT}*"):
        if re.fullmatch("[0-9a-f]{32}", other.name.removeprefix(_DRAFT)):
            with contextlib.suppress(OSError), filelock.FileLock(f"{other}{_LOCK}", timeout=0):
                _delete(other)
    draft = folder / f"{_DRAFT}{secrets.token_hex(16)}"
    with filelock.FileLock(f"{draft}{_LOCK}"):
        try:
            yield draft
        finally:
            _delete(draft)


def _delete(draft: Path) -> None:
    shutil.rmtree(draft, ignore_errors=True)
    for file in (draft, f"{draft}{_LOCK}"):
        with contextlib.suppress(OSError):
            os.unlink(file)
