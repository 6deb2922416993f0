"""From a model's input to batches: what to read, what to learn from it, and how to encode it."""

import contextlib
import dataclasses
import itertools
from collections.abc import Generator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from estimators.data import Cache, Dataset, Field, Pairs, Position, Records, Rows
from estimators.encoding import learning
from estimators.encoding.audit import Audit
from estimators.encoding.batch import Batch
from estimators.encoding.packer import Packer
from estimators.encoding.values import flatten
from estimators.errors import DataError
from estimators.training import hosts, shares
from estimators.training.labels import LabelReader, shapes_in
from estimators.training.model import Model

Source = Dataset | Pairs
RAW = "raw/"
"""Rows whose names start so hold a field's text, for slices or to go out with predictions."""

_BURST_ROWS, _LONGEST_BURST = 16_384, 16


def learn(model: Model, source: Source, batches: int | None = None) -> dict[str, Any]:
    """Returns what the model has learned, with all else that it needs from the training data."""
    others = LabelReader(model.head, shapes_in(source)).learners()
    columns = model.recipe.columns
    if isinstance(source, Pairs) and hosts.count() > 1:
        source, batches = shares.PooledPairs(source, batches), None
    return learning.learn_all(columns, model.learned, source, others=others, batches=batches)


class Reading:
    """One input, as one model reads it.

    Args:
        model: Says which fields to read.
        source: The input.
        notes: Those of the model's training. The input's text is read as that data's was.
        labelled: Whether to read labels and weights.
        raw_keys: Further fields to carry along as text; as it is written, unless `labelled`.
    """

    def __init__(
        self,
        model: Model,
        source: Source,
        notes: Mapping[str, Any],
        *,
        labelled: bool,
        raw_keys: Sequence[str] = (),
    ) -> None:
        self.given, self.source = source, _as_trained(source, notes.get("dataset", {}))
        self._encoder, self._labels = model.encoder, None
        self.raw_keys = tuple(raw_keys)
        self._raw = [Field(key, "string", verbatim=not labelled) for key in raw_keys]
        self._audit = Audit(model.encoder) if labelled or isinstance(source, Dataset) else None
        self.fields = model.encoder.fields
        if labelled:
            if not (shapes := shapes_in(source)):
                raise DataError(
                    "Training and evaluation need labels. Name them in `Dataset(label=...)`, or "
                    "pass `(features, labels)` pairs."
                )
            self._labels = LabelReader(model.head, shapes)
            self.fields += self._labels.fields
        if isinstance(source, Dataset):
            # In a file, a field that is absent from every row is a slip, not a missing value.
            self.fields = tuple(dataclasses.replace(f, optional=False) for f in self.fields)
        if labelled or self._raw:
            self.fields = tuple(dict.fromkeys([*self.fields, *self._raw]))

    @property
    def burst(self) -> int:
        """How many batches to prepare in one go. What is taken from a user's stream is gone."""
        if not isinstance(self.source, Dataset):
            return 1
        return min(max(_BURST_ROWS // self.source.batch_size, 1), _LONGEST_BURST)

    def prepare(self, records: Records) -> Rows:
        if not records.size:
            raise DataError("A batch has no rows.")
        rows = dict(self._encoder.encode(records))
        if isinstance(self.source, Dataset):
            self._encoder.refuse_infinity(rows, records)
        if self._labels:
            rows |= self._labels.encode(records)
        if self._audit:
            self._audit.see(records)
        return rows | {RAW + field.key: _as_text(field, records) for field in self._raw}

    def sample(self) -> Batch:
        """Returns a batch from the start of the input, by which to trace the model."""
        if isinstance(self.source, Pairs):
            records = self.source.peek(self.fields)
        else:
            with contextlib.closing(self.source.blocks(self.fields)) as blocks:
                records = _head(next(blocks), self.source.batch_size)
        rows = {
            **self._encoder.encode(records),
            **(self._labels.encode(records) if self._labels else {}),
        }
        return Packer(self._encoder, deduplicate=False)(rows)

    def epochs(self, *, endless: bool) -> int | None:
        """Returns the number of passes. Input that does not say has one, or is `endless`."""
        given: Any = getattr(self.source, "epochs", "auto")
        return (None if endless else 1) if given == "auto" else given

    def rows(
        self,
        *,
        limit: int | None = None,
        repeat: bool = False,
        cache: Cache | None = None,
        **options: Any,
    ) -> Generator[tuple[Rows, Position | None], None, None]:
        """Yields the rows of each batch, with the position of the next one in a `Dataset`.

        Args:
            limit: The most batches to yield.
            repeat: Whether to repeat, up to `limit`, input that does not say how often it is read.
            cache: Keeps a `Dataset`'s encoded rows.
            **options: For `Dataset.batches`.
        """
        batches: Any
        if isinstance(self.source, Dataset):
            epochs = self.epochs(endless=repeat and limit is not None)
            options = {"epochs": epochs, "cache": cache} | options
            batches = self.source.batches(self.fields, self.prepare, **options)
        else:
            batches = ((self.prepare(block), None) for block in self.source.blocks(self.fields))
            if self.source.single and repeat and limit:
                batches = (batch for batch in itertools.repeat(next(batches)))
        with contextlib.closing(batches):
            yield from itertools.islice(batches, limit)

    def report(self, *, finished: bool = False) -> None:
        """Warns, on the calling thread, of features that have told the model nothing so far."""
        if self._audit:
            self._audit.report(finished=finished)


def _as_trained(source: Source, options: Mapping[str, Any]) -> Source:
    """Gives an input the `separators` and `na_values` of the training data, unless it has any."""
    spelling = {name: options[name] for name in ("separators", "na_values") if name in options}
    if isinstance(source, Pairs):
        source.spelling = spelling
        return source
    lacking = {name: value for name, value in spelling.items() if getattr(source, name) is None}
    return source.replace(**lacking) if lacking else source


def raw_text(rows: Rows) -> Mapping[str, np.ndarray]:
    return {name.removeprefix(RAW): text for name, text in rows.items() if name.startswith(RAW)}


def _head(records: Records, size: int) -> Records:
    columns = {field: array.slice(0, size) for field, array in records.columns.items()}
    return dataclasses.replace(records, columns=columns, size=min(size, records.size))


def _as_text(field: Field, records: Records) -> np.ndarray:
    """Returns a `str` for each example, or `None`."""
    given, offsets = flatten(records.columns[field])
    lengths = np.diff(offsets)
    if lengths.max() > 1:
        raise DataError(
            f"{records.where(int(lengths.argmax()))}: {field.key!r} has {lengths.max()} values. "
            "A field to slice by, group by or keep must have one."
        )
    coded = given.take(pa.array(offsets[:-1], mask=lengths == 0)).dictionary_encode()
    words = [
        word.decode("utf-8", "backslashreplace") or None for word in coded.dictionary.to_pylist()
    ]
    return np.array([*words, None], object)[coded.indices.fill_null(len(words)).to_numpy()]
