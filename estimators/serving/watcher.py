"""Keeps the newest sound version of a model ready."""

import logging
import tempfile
from typing import Any

import estimators
from estimators.checkpoint import Store
from estimators.errors import CheckpointError
from estimators.export.loading import Export, open_export
from estimators.export.versions import MANIFEST, versions
from estimators.files import AnyPath
from estimators.serving.servable import Servable

_logger = logging.getLogger(__name__)


class Watcher:
    """Follows a folder of versions, one version, or a model folder, whose versions are its steps.

    Attributes:
        current: What to answer with. It is replaced whole, once its successor has compiled.
        problems: Why each version that is newer than that did not load.
    """

    def __init__(self, path: AnyPath, max_batch_size: int) -> None:
        self._path, self._max_batch_size = path, max_batch_size
        self._stamps: dict[int, Any] = {}
        self.problems: dict[int, str] = {}
        if (first := self._newest(None)) is None:
            reason = next(iter(self.problems.values()), "Write a version with `estimators export`.")
            raise CheckpointError(f"{path} holds no model that can be served. {reason}")
        self.current = first

    def refresh(self) -> None:
        """Moves on to a new or replaced version, or back if the current one has been removed."""
        try:
            self.current = self._newest(self.current) or self.current
        except (OSError, CheckpointError) as error:
            _logger.warning("Cannot look for new versions in %s: %s", self._path, error)

    def _newest(self, current: Servable | None) -> Servable | None:
        """Loads the highest sound version, unless that is `current` and its files are the same."""
        found, problems = None, {}
        for number, folder in reversed(self._versions().items()):
            stamp = _stamp(folder)
            unchanged = self._stamps.get(number) == stamp
            self._stamps[number] = stamp
            if unchanged and number in self.problems:
                problems[number] = self.problems[number]
                continue
            if unchanged and current and number == current.number:
                break
            try:
                found = Servable(number, _load(folder), self._max_batch_size)
            except Exception as error:  # Nothing in a new version may take down the old one.
                problems[number] = str(error) or repr(error)
                _logger.warning("Version %d cannot be served: %s", number, error)
            else:
                if current:
                    found.traffic.go_on_from(current.traffic)
                _logger.info("Version %d is ready.", number)
                break
        self.problems = problems
        return found

    def _versions(self) -> dict[int, AnyPath]:
        path = self._path
        if (path / MANIFEST).is_file():
            return {int(path.name) if path.name.isdecimal() else 1: path}
        return versions(path) or {step: path / f"step-{step}" for step in Store(path).steps()}


def _load(folder: AnyPath) -> Export:
    if (folder / "saved_model.pb").exists():
        raise CheckpointError(f"{folder} is a SavedModel. Export it in the default format.")
    if (folder / MANIFEST).is_file() or not folder.name.startswith("step-"):
        return open_export(folder)
    with tempfile.TemporaryDirectory() as scratch:
        return open_export(estimators.load(folder).export(scratch))


def _stamp(folder: AnyPath) -> set[Any]:
    """Returns a value that changes when a file in the folder is added, replaced or written."""
    files = [(file, file.stat()) for file in folder.rglob("*")]
    return {(file, stat.st_ino, stat.st_size, stat.st_ctime_ns) for file, stat in files}
