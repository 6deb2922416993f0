"""What the columns of numbers learn from the training data."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from estimators.data import Field, Records
from estimators.encoding.statistics import Moments, Sample
from estimators.errors import DataError

MOMENTS = ("mean", "deviation", "low", "high")
_ROWS_FOR_QUARTILES = 50_000


class Source(Protocol):
    """The side of a numeric column that its learners use."""

    @property
    def key(self) -> str: ...

    @property
    def width(self) -> int: ...

    @property
    def fields(self) -> Sequence[Field]: ...

    @property
    def learned_key(self) -> str | None: ...

    def learner(self) -> "MomentsLearner": ...

    def with_learned(self, learned: Any) -> Any: ...

    def read_with_gaps(self, records: Records) -> tuple[np.ndarray, np.ndarray | None]: ...


class MomentsLearner:
    def __init__(self, column: Source) -> None:
        self._source = column
        self._moments = Moments(column.width)
        self.fields = column.fields

    def add(self, records: Records) -> None:
        numbers, missing = self._source.read_with_gaps(records)
        self.add_numbers(numbers if missing is None else np.where(missing, np.nan, numbers))

    def add_numbers(self, numbers: np.ndarray) -> None:
        self._moments.add(numbers)

    def result(self) -> dict[str, list[float]]:
        if not self._moments.count.all():
            raise DataError(
                f"The number {self._source.key!r} is missing in every training row, so there is "
                "nothing to learn from it. Check its name, or drop the column."
            )
        return {name: getattr(self._moments, name).astype("f").tolist() for name in MOMENTS}


class QuartilesLearner(MomentsLearner):
    """Learns the median, and a spread that a few wild values do not change."""

    def __init__(self, column: Source) -> None:
        super().__init__(column)
        self._sample = Sample(_ROWS_FOR_QUARTILES)

    def add_numbers(self, numbers: np.ndarray) -> None:
        super().add_numbers(numbers)
        if (present := np.isfinite(numbers).any(axis=1)).any():
            self._sample.add({"numbers": numbers[present]})

    def result(self) -> dict[str, list[float]]:
        moments = super().result()
        by_element = zip(
            self._sample.rows()["numbers"].T, moments["low"], moments["high"], strict=True
        )
        medians, spreads = np.array([_median_and_spread(*each) for each in by_element], "f").T
        return {"median": medians.tolist(), "spread": spreads.tolist()}


def _median_and_spread(sample: np.ndarray, low: float, high: float) -> tuple[float, float]:
    """The spread is the interquartile range, or else the usual distance of other values."""
    sample = sample[np.isfinite(sample)].astype(float)
    first, median, third = np.quantile(sample if len(sample) else low, [0.25, 0.5, 0.75])
    others = np.abs(sample[sample != median] - median)
    return median, (third - first) or (np.median(others) if len(others) else high - low)


class QuantilesLearner(MomentsLearner):
    """Learns the boundaries that `choose` finds in a sample of the normalized numbers."""

    def __init__(self, column: Source, choose: Callable[[np.ndarray], np.ndarray]) -> None:
        super().__init__(column)
        self._choose = choose
        self._normalizer = column.learner()
        self._sample = Sample()

    def add_numbers(self, numbers: np.ndarray) -> None:
        super().add_numbers(numbers)
        self._normalizer.add_numbers(numbers)
        self._sample.add({"numbers": numbers.copy()})

    def result(self) -> dict[str, list[float]]:
        mean = super().result()["mean"]
        source = self._source.with_learned({self._source.learned_key: self._normalizer.result()})
        numbers = source.normalize(self._sample.rows()["numbers"])
        numbers = numbers[np.isfinite(numbers)]
        edges = self._choose(numbers if len(numbers) else np.zeros(1))
        return {"boundaries": edges.astype(np.float32).tolist(), "mean": mean}
