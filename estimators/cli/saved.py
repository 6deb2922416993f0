"""A saved model, with what it remembers of how its data was read."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from estimators.checkpoint import open_checkpoint
from estimators.cli.rereading import fit_options
from estimators.config.columns import fields_of
from estimators.config.experiment import DATA_OPTIONS
from estimators.config.loading import load
from estimators.config.nodes import Node, override
from estimators.config.shapes import Scope
from estimators.data import Dataset, paths
from estimators.errors import ConfigError, DataError
from estimators.estimator import Estimator
from estimators.feeding.training_data import TrainingData
from estimators.persistence.notes import Notes
from estimators.tables.cpu import heap


class SavedModel:
    def __init__(self, path: Path, *, all_devices: bool = False) -> None:
        heap.reuse()  # The process is our own, and this speeds up parsing and the steps.
        self.model = load(path)
        if all_devices:
            self.model = load(path, config=self.model.config.replace(devices="all"))
        if isinstance(self.model, Estimator):
            self._notes = Notes.from_metadata(open_checkpoint(path).metadata)
        else:
            self._notes = Notes(TrainingData(self.model.dataset_options))

    def eval_dataset(self, settings: Sequence[str]) -> Dataset:
        """Returns the rows that the model's config evaluates on."""
        noted = self._notes.eval_data
        if not noted:
            raise ConfigError("This model was trained with no `data.eval`. Name the DATA to use.")
        try:
            _files(noted["source"])
        except DataError as error:
            raise DataError(f"{error} The config evaluated on it. Name the DATA to use.") from None
        return Dataset.from_options(noted["source"], noted["options"] | _parsed(settings))

    def dataset(self, data: Sequence[str], settings: Sequence[str], **changes: Any) -> Dataset:
        """Returns all the rows of `data`, read as the model's own were wherever that fits."""
        files, given, noted = paths.find(data), _parsed(settings), self._notes.eval_data
        stored = self._notes.data.options
        if noted and _are_among(files, noted["source"]):
            stored = noted["options"]
        stored = {name: value for name, value in stored.items() if name != "split"} | changes
        fields = {field for column in self.model.feature_columns for field in fields_of(column)}
        return Dataset(list(data), **fit_options(files, stored, given, fields))


def _files(source: str | list[str]) -> list[Path]:
    return paths.find([source] if isinstance(source, str) else source)


def _are_among(files: list[Path], source: str | list[str]) -> bool:
    try:
        return {file.resolve() for file in files} <= {file.resolve() for file in _files(source)}
    except DataError:
        return False


def _parsed(settings: Sequence[str]) -> dict[str, Any]:
    node = Node({}, "--set")
    for setting in settings:
        node = override(node, setting.removeprefix("data."))
    return DATA_OPTIONS.arguments(node, Scope())
