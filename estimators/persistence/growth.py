"""Counts the data of a call to `train` for the model's growing vocabularies, before any step."""

from collections.abc import Iterable, Mapping
from typing import Any

from estimators.data import Dataset, Input
from estimators.encoding import learning, spelling
from estimators.encoding.column import Column, Learned
from estimators.errors import ConfigError
from estimators.feature_column.composite import CrossedColumn, Decorated
from estimators.feature_column.dense import EmbeddingColumn, IndicatorColumn
from estimators.feature_column.growing import GrowingLearner, History
from estimators.feature_column.target_statistics import TargetStatisticsColumn
from estimators.feature_column.vocabulary import LearnedVocabularyColumn
from estimators.feeding.encoded_input import whole_input
from estimators.step.model import Model


def growing_columns(columns: Iterable[Column]) -> dict[str, LearnedVocabularyColumn]:
    """Returns each growing vocabulary among these columns and their parts, by `learned_key`."""
    parts = (part for column in columns for part in column.walk())
    return {p.learned_key: p for p in parts if isinstance(p, LearnedVocabularyColumn) and p.grow}


def seen_by_steps(model: Model) -> Learned:
    """Returns what a model learned, less the words and statistics that only the host looks up."""
    columns = model.definition.columns
    growing = growing_columns(columns)
    capacities = {key: own.with_learned(model.learned).capacity for key, own in growing.items()}
    widths = {
        key: own.with_learned(model.learned).width
        for key, own in learning.learning_columns(columns).items()
        if isinstance(own, TargetStatisticsColumn)
    }
    return {**model.learned, **capacities, **widths}


def as_counted(histories: Mapping[str, Any], dataset: Dataset) -> dict[str, Any]:
    """Returns `Notes.vocabularies` as if this dataset had been the last to be counted."""
    return {key: own | {"dataset": dataset.fingerprint()} for key, own in histories.items()}


class Growth:
    """The counting of one input. A `Dataset` that was the last to be counted is not counted again.

    Args:
        columns: The declared columns.
        learned: What they have learned so far.
        histories: `Notes.vocabularies`, as the last counting left them.
        source: The training data.

    Attributes:
        learners: One for each vocabulary that has to count, by its `learned_key`.
    """

    def __init__(
        self,
        columns: Iterable[Column],
        learned: Learned,
        histories: Mapping[str, Any],
        source: Input,
    ) -> None:
        growing = growing_columns(columns)
        _check_weights_can_follow(columns, growing)
        self._histories = {key: own for key, own in histories.items() if key in learned}
        self._dataset = source.dataset.fingerprint() if growing and source.dataset else None
        self.learners: dict[str, GrowingLearner] = {}
        for key, column in growing.items():
            stored = self._histories.get(key)
            if key not in learned:
                self.learners[key] = GrowingLearner(column)
            elif not (stored and self._dataset and stored["dataset"] == self._dataset):
                before = column.with_learned(learned)
                history = History.from_json(stored) if stored else None
                words = before.vocabulary_list
                self.learners[key] = GrowingLearner(column, words, before.capacity, history)

    def count(self, learned: Learned, source: Input, batches: int | None) -> Learned:
        """Returns `learned` with the vocabularies after this input, and all else as it was."""
        spellings = learned.get(spelling.KEY, {})
        grown = learning.run_learners(self.learners, whole_input(source), batches, spellings)
        return {**learned, **grown}

    def histories(self) -> dict[str, Any]:
        """Returns `Notes.vocabularies`, once the learners have run."""
        return self._histories | {
            key: learner.history.to_json() | {"dataset": self._dataset}
            for key, learner in self.learners.items()
        }


def _check_weights_can_follow(columns: Iterable[Column], growing: Mapping[str, Any]) -> None:
    """Refuses a column whose weights would pass from an evicted word to the one that has its id."""
    for column in (part for own in columns for part in own.walk()) if growing else ():
        *parts, _ = column.walk()
        keys = [part.name for part in parts if part.learned_key in growing]
        if not keys or isinstance(column, EmbeddingColumn | IndicatorColumn | Decorated):
            continue
        remedy = "Give it a vocabulary that does not grow."
        if isinstance(column, CrossedColumn):
            remedy = (
                f"Cross the field by its name, {keys[0]!r}, which hashes the words themselves. "
                f"In a config that is `{{raw: {keys[0]}}}`."
            )
        raise ConfigError(
            f"The {column.kind} column {column.name!r} is made from the ids of {keys[0]!r}, whose "
            f"meaning changes as that vocabulary grows. {remedy}"
        )
