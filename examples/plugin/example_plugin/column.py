"""A column of text as TF-IDF weights, whose words are learned from the training data."""

import collections
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from estimators import ConfigError
from estimators.plugins import ColumnInputs, DenseColumn, Field, Records, register


@register("column", "tfidf")
class TfidfColumn(DenseColumn):
    """Counts the `max_words` commonest words of a text, and weighs the rarer ones more.

    The weights are those of scikit-learn's `TfidfVectorizer`.
    """

    key: str
    max_words: int = 1000
    words_: tuple[str, ...] = ()
    idf_: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        if self.max_words < 1:
            message = f"Column {self.key!r}: `max_words` must be at least 1, not {self.max_words}."
            raise ConfigError(message, argument="max_words")

    @property
    def name(self) -> str:
        return f"{self.key}_tfidf"

    @property
    def width(self) -> int:
        return len(self.words_)

    @property
    def fields(self) -> list[Field]:
        return [Field(self.key, "string")]

    @property
    def learned_key(self) -> str:
        return f"inverse document frequencies of {self.key} (max_words {self.max_words})"

    def learner(self) -> "DocumentCounts":
        return DocumentCounts(self)

    def with_learned(self, learned: Mapping[str, Any]) -> "TfidfColumn":
        idf = learned.get(self.learned_key) or {"": 0.0}
        return replace(self, words_=tuple(idf), idf_=tuple(idf.values()))

    def encode(self, records: Records) -> np.ndarray:
        ids = {word: i for i, word in enumerate(self.words_)}
        counts = np.zeros((records.size, self.width), np.float32)
        for row, words in enumerate(documents(records, self.fields[0])):
            np.add.at(counts[row], [ids[word] for word in words if word in ids], 1)
        return counts

    def apply(self, inputs: ColumnInputs) -> jax.Array:
        weighted = inputs.numbers(self) * jnp.array([self.idf_])
        return weighted / jnp.maximum(jnp.linalg.norm(weighted, axis=1, keepdims=True), 1e-12)


class DocumentCounts:
    """Learns in how many examples each word occurs."""

    def __init__(self, column: TfidfColumn) -> None:
        self.fields = column.fields
        self._max_words = column.max_words
        self._counts: collections.Counter[str] = collections.Counter()
        self._examples = 0

    def add(self, records: Records) -> None:
        self._examples += records.size
        for words in documents(records, self.fields[0]):
            self._counts.update(set(words))

    def result(self) -> dict[str, float]:
        # Ties go by the word, so that the order of the rows does not matter.
        ranked = sorted(self._counts.items(), key=lambda item: (-item[1], item[0]))
        return {
            word: 1 + math.log((1 + self._examples) / (1 + count))
            for word, count in ranked[: self._max_words]
        }


def documents(records: Records, field: Field) -> Iterator[list[str]]:
    """Yields each example's words. Its value is bytes, a list of those, or missing."""
    for value in records.columns[field].to_pylist():
        parts = value if isinstance(value, list) else [value]
        yield b" ".join(filter(None, parts)).decode(errors="replace").lower().split()
