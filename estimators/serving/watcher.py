"""Keeps the newest sound version of a model ready."""

import logging
import tempfile
from pathlib import Path
from typing import Any

import estimators
from estimators.checkpoint import Store
from estimators.errors import CheckpointError
from estimators.export.loading import Export, open_export
from estimators.export.versions import MANIFEST, versions
from estimators.serving.servable import Servable

_logger = logging.getLogger(__name__)


class Watcher:
    """Follows a folder of versions, one version, or a model folder, whose versions are its steps.

    Attributes:
        current: What to answer with. It is replaced whole, once its successor has compiled.
        problems: Why each version that is newer than that did not load.
    """

    def __init__(self, path: Path, max_batch_size: int) -> None:
        self._path, self._max_batch_size = path, max_batch_size
        self._tried: dict[int, Any] = {}
        self.problems: dict[int, str] = {}
        if (first := self._newest(None)) is None:
            reason = next(iter(self.problems.values()), "Write a version with `estimators export`.")
            raise CheckpointError(f"{path} holds no model that can be served. {reason}")
        self.current = first

    def refresh(self) -> None:
        """Moves on to a new version, or back if the current one has been removed."""
        try:
            self.current = self._newest(self.current) or self.current
        except (OSError, CheckpointError) as error:
            _logger.warning("Cannot look for new versions in %s: %s", self._path, error)

    def _newest(self, current: Servable | None) -> Servable | None:
        found, problems = None, {}
        for number, folder in reversed(self._versions().items()):
            if current and number == current.number:
                break
            # A version that is still being copied gets another try when its files have changed.
            state = _state(folder)
            if number in self.problems and self._tried[number] == state:
                problems[number] = self.problems[number]
                continue
            try:
                found = Servable(number, self._load(folder), self._max_batch_size)
            except Exception as error:  # Nothing in a new version may take down the old one.
                self._tried[number], problems[number] = state, str(error) or repr(error)
                _logger.warning("Version %d cannot be served: %s", number, error)
            else:
                _logger.info("Version %d is ready.", number)
                break
        self.problems = problems
        return found

    def _versions(self) -> dict[int, Path]:
        path = self._path
        if (path / MANIFEST).is_file():
            return {int(path.name) if path.name.isdecimal() else 1: path}
        return versions(path) or dict.fromkeys(Store(path).steps()[-1:], path)

    def _load(self, folder: Path) -> Export:
        if (folder / "saved_model.pb").exists():
            raise CheckpointError(f"{folder} is a SavedModel. Export it in the default format.")
        if folder != self._path or (folder / MANIFEST).is_file():
            return open_export(folder)
        with tempfile.TemporaryDirectory() as scratch:
            return open_export(estimators.load(folder).export(scratch))


def _state(folder: Path) -> set[Any]:
    files = [(file, file.stat()) for file in folder.rglob("*")]
    return {(file, stat.st_size, stat.st_ctime_ns) for file, stat in files}
