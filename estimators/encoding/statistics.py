"""Summaries of a stream of blocks, none of which depends on where the blocks were cut."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from estimators.data import Rows, rows

_SAMPLE_SIZE = 500_000


class Moments:
    """The mean, deviation and range of each element of `[rows, width]` blocks, NaN aside."""

    def __init__(self, width: int) -> None:
        self.count, self.mean, self._squares = np.zeros((3, width))
        self.low, self.high = np.full(width, np.inf), np.full(width, -np.inf)

    def add(self, block: np.ndarray) -> None:
        block = block.astype(np.float64)
        present = np.isfinite(block)
        count = present.sum(axis=0)
        mean = block.sum(axis=0, where=present) / np.maximum(count, 1)
        share = count / np.maximum(self.count + count, 1)
        gap = mean - self.mean
        self._squares += np.square(block - mean).sum(axis=0, where=present)
        self._squares += gap**2 * self.count * share
        self.mean += gap * share
        self.count += count
        self.low = np.minimum(self.low, block.min(axis=0, where=present, initial=np.inf))
        self.high = np.maximum(self.high, block.max(axis=0, where=present, initial=-np.inf))

    @property
    def deviation(self) -> np.ndarray:
        deviation = np.sqrt(self._squares / np.maximum(self.count, 1))
        return np.where(self.high > self.low, deviation, 0.0)


class Sample:
    """A uniform sample: each row gets a random `priority`, and the lowest `size` are kept."""

    def __init__(self, size: int = _SAMPLE_SIZE) -> None:
        self._size = size
        self._random = np.random.default_rng(0)
        self._blocks: list[Rows] = []
        self._held = 0

    def add(self, block: Rows) -> None:
        self._blocks.append({**block, "priority": self._random.random(rows.count(block))})
        self._held += rows.count(block)
        if self._held > 2 * self._size:
            self._blocks = [self.rows()]
            self._held = self._size

    def rows(self) -> Rows:
        held = rows.concatenate(self._blocks)
        if self._held <= self._size:
            return held
        return rows.take(held, np.argpartition(held["priority"], self._size)[: self._size])


def quantile_boundaries(values: np.ndarray, count: int) -> np.ndarray:
    """Returns up to `count - 1` boundaries, each just above a quantile.

    A value that fills several quantiles thus keeps a bucket apart from the larger ones.

    >>> quantile_boundaries(np.array([0, 0, 0, 0, 0, 0, 5, 9.0]), 4)
    array([5.])
    """
    distinct = np.unique(values)
    quantiles = np.quantile(values, np.arange(1, count) / count, method="inverted_cdf")
    above = np.searchsorted(distinct, quantiles, side="right")
    return distinct[np.unique(np.minimum(above, len(distinct) - 1))]


class WordCounts:
    """Exact counts of words or integers. Memory follows the number of distinct ones."""

    def __init__(self) -> None:
        self._tables: list[pa.Table] = []
        self._merged = self._pending = 0
        self._total = 0

    def add(self, words: pa.Array) -> None:
        counted = pc.value_counts(words)
        distinct = counted.field("values")
        if pa.types.is_binary(distinct.type):
            distinct = distinct.cast(pa.large_binary())
        self._tables.append(pa.table({"word": distinct, "count": counted.field("counts")}))
        self._pending += len(counted)
        self._total += len(words)
        if self._pending > max(self._merged, 1_000_000):
            self._merge()

    def _merge(self) -> pa.Table:
        table = pa.concat_tables(self._tables).group_by("word").aggregate([("count", "sum")])
        table = pa.table({"word": table["word"], "count": table["count_sum"]})
        self._tables, self._merged, self._pending = [table], len(table), 0
        return table

    def most_frequent(self, limit: int | None, min_count: int) -> tuple[pa.ChunkedArray, float]:
        """Returns words by falling count, and the share of all occurrences that is left out."""
        table = self._merge().filter(pc.field("count") >= min_count)
        table = table.sort_by([("count", "descending"), ("word", "ascending")])[:limit]
        left_out = self._total - (pc.sum(table["count"]).as_py() or 0)
        return table["word"], left_out / max(self._total, 1)


class SumsByKey:
    """Adds up rows of numbers by an integer key. Memory follows the number of distinct keys."""

    def __init__(self) -> None:
        self._parts: list[tuple[np.ndarray, np.ndarray]] = []
        self._merged = self._pending = 0

    def add(self, keys: np.ndarray, numbers: np.ndarray) -> None:
        self._parts.append(sum_by_key(keys, numbers))
        self._pending += len(self._parts[-1][0])
        if self._pending > max(self._merged, 100_000):
            self._parts = [self.result()]
            self._merged = len(self._parts[0][0])
            self._pending = 0

    def result(self) -> tuple[np.ndarray, np.ndarray]:
        return sum_by_key(*map(np.concatenate, zip(*self._parts, strict=True)))


def sum_by_key(keys: np.ndarray, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the distinct keys in rising order, and the sum of the `[n, width]` rows of each."""
    distinct, places = np.unique(keys, return_inverse=True)
    sums = [np.bincount(places, column, len(distinct)) for column in numbers.T]
    return distinct, np.stack(sums, axis=1, dtype=float)
