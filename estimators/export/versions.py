"""The numbered folders under an export's path, as TensorFlow Serving lays them out."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from estimators.errors import CheckpointError
from estimators.local_files import draft_in, local_path

FORMAT_VERSION = 1
MANIFEST, WEIGHTS, GRAPHS = "export.json", "weights", "graphs"


def is_export(path: str | os.PathLike[str]) -> bool:
    """Tells whether `path` is one version of an export, or a folder of versions."""
    return newest(path) is not None


def newest(path: str | os.PathLike[str]) -> Path | None:
    """Returns `path` if it is one version of an export, or else the newest under it."""
    folders = (Path(path), *reversed(versions(path).values()))
    return next((folder for folder in folders if (folder / MANIFEST).is_file()), None)


def versions(path: str | os.PathLike[str]) -> dict[int, Path]:
    """Returns the numbered folders under `path`, oldest first."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        named = [f for f in local_path(path).iterdir() if f.name.isascii() and f.name.isdigit()]
        return dict(sorted((int(folder.name), folder) for folder in named if folder.is_dir()))
    return {}


def add_version(path: str | os.PathLike[str], write: Callable[[Path], None]) -> Path:
    """Lets `write` fill a hidden folder, then gives that the next number in one rename."""
    try:
        local_path(path).mkdir(parents=True, exist_ok=True)
        with draft_in(Path(path)) as draft:
            draft.mkdir()
            write(draft)
            return _rename_to_next_number(draft)
    except OSError as error:
        raise CheckpointError(f"Cannot export to {path}: {error}.") from error


def _rename_to_next_number(draft: Path) -> Path:
    while True:
        final = draft.with_name(str(max(versions(draft.parent), default=0) + 1))
        try:
            return draft.rename(final)
        except OSError:
            if not final.is_dir():  # Otherwise another process has just taken the number.
                raise
