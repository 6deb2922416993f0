"""What watches the data for each kind of column that learns from it."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from estimators.data import Field, Records
from estimators.encoding import values
from estimators.encoding.ids import kind_of
from estimators.encoding.numbers import normalize, number_field, read_with_gaps
from estimators.encoding.statistics import Moments, Sample, WordCounts, quantile_boundaries
from estimators.errors import DataError
from estimators.feature_column import _kinds as kinds


class Learner(Protocol):
    """Learns one topic from the blocks that it is shown."""

    fields: Sequence[Field]

    def add(self, records: Records) -> None: ...

    def result(self) -> Any: ...


def scaled(column: kinds.NumericColumn, moments: Any) -> kinds.NumericColumn:
    moments = moments or {name: [0.0] for name in ("mean", "deviation", "low", "high")}
    if column.normalizer_fn == "standard":
        shift, spread = moments["mean"], np.array(moments["deviation"])
    else:
        shift, spread = moments["low"], np.subtract(moments["high"], moments["low"])
    # A field that was constant in training taught the model nothing, so it always gives 0.
    scale = np.divide(1.0, spread, out=np.zeros_like(spread), where=spread > 0)
    return dataclasses.replace(
        column, mean=tuple(moments["mean"]), shift=tuple(shift), scale=tuple(scale.tolist())
    )


def _rounded(numbers: np.ndarray) -> list[float]:
    return numbers.astype(np.float32).tolist()


class _Moments:
    def __init__(self, column: kinds.NumericColumn) -> None:
        self._column, self._moments = column, Moments(column.width)
        self.fields: Sequence[Field] = [number_field(column)]

    def read(self, records: Records) -> np.ndarray:
        numbers, missing = read_with_gaps(self._column, records)
        return numbers if missing is None else np.where(missing, np.nan, numbers)

    def add(self, records: Records) -> None:
        self._moments.add(self.read(records))

    def result(self) -> dict[str, list[float]]:
        if not self._moments.count.all():
            raise DataError(
                f"The number {self._column.key!r} is missing in every training row, so there is "
                "nothing to learn from it. Check its name, or drop the column."
            )
        names = ("mean", "deviation", "low", "high")
        return {name: _rounded(getattr(self._moments, name)) for name in names}


class _Quantiles:
    def __init__(self, column: kinds.BucketizedColumn) -> None:
        self._column, self._sample = column, Sample()
        self._moments = _Moments(column.source_column)
        self.fields = self._moments.fields

    def add(self, records: Records) -> None:
        self._moments.add(records)
        self._sample.add(self._moments.read(records))

    def result(self) -> dict[str, list[float]]:
        moments, source = self._moments.result(), self._column.source_column
        if source.normalizer_fn in kinds.LEARNED_NORMALIZERS:
            source = scaled(source, moments)
        numbers = normalize(source, self._sample.rows())
        edges = quantile_boundaries(numbers[np.isfinite(numbers)], self._column.num_quantiles or 2)
        return {"boundaries": _rounded(edges), "mean": moments["mean"]}


class _Vocabulary:
    def __init__(self, column: kinds.LearnedVocabularyColumn) -> None:
        self._column, self._counts = column, WordCounts()
        self.fields: Sequence[Field] = [
            Field(key, kind_of(column.dtype)) for key in column.counted_keys
        ]

    def add(self, records: Records) -> None:
        for field in self.fields:
            words, _ = values.flatten(records.columns[field])
            self._counts.add(words.filter(~values.codes(words)[1]))

    def result(self) -> list[Any]:
        column = self._column
        words = self._counts.most_frequent(column.max_size, column.min_count)
        if not words and not column.num_oov_buckets:
            raise DataError(
                f"No value of {column.key!r} occurs {column.min_count} times in the training "
                "data, so its vocabulary is empty. Lower `min_count`, or drop the column."
            )
        return [w.decode("utf-8", "surrogateescape") if isinstance(w, bytes) else w for w in words]


BY_KIND = {"numeric": _Moments, "bucketized": _Quantiles, "vocabulary": _Vocabulary}
