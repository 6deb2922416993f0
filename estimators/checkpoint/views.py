"""Lazy arrays made from other lazy arrays."""

import numpy as np

from estimators.checkpoint.arrays import LazyArray, RowReader, block_rows, is_on_device, read_rows

# Scattered rows cost a pass over the source however few they are, so several blocks share one.
_BLOCKS_PER_PASS = 4


def cast(array: LazyArray, dtype: np.dtype) -> LazyArray:
    """Returns `array` as `dtype`."""

    def read(start: int, stop: int) -> np.ndarray:
        return read_rows(array, start, stop).astype(dtype)

    if array.dtype == dtype:
        return array
    return RowReader(array.shape, np.dtype(dtype), read, on_device=is_on_device(array))


def taken(array: LazyArray, indices: np.ndarray, fill: LazyArray, axis: int = 0) -> LazyArray:
    """Returns `array` at `indices` along axis 0 or 1, and `fill` where an index is -1.

    >>> taken(np.array([10, 11, 12]), np.array([2, -1, 0]), fill=np.array([7, 8, 9]))[...]
    array([12,  8, 10])
    """
    gather = _Gatherer(array, indices)
    found = indices >= 0

    def read_down(start: int, stop: int) -> np.ndarray:
        rows, missing = gather(start, stop).astype(fill.dtype), ~found[start:stop]
        if missing.any():
            rows[missing] = fill[start:stop][missing]
        return rows

    def read_across(start: int, stop: int) -> np.ndarray:
        rows = np.array(fill[start:stop])
        rows[:, found] = array[start:stop][:, indices[found]]
        return rows

    read = read_across if axis else read_down
    return RowReader(fill.shape, fill.dtype, read, on_device=is_on_device(array, fill))


class _Gatherer:
    """Gives `array[indices[start:stop]]`, reading ahead for a caller that walks in order."""

    def __init__(self, array: LazyArray, indices: np.ndarray) -> None:
        self._array, self._indices = array, indices
        self._ahead: tuple[int, np.ndarray] | None = None

    def __call__(self, start: int, stop: int) -> np.ndarray:
        ahead, self._ahead = self._ahead, None
        if ahead is None or ahead[0] != start or len(ahead[1]) < stop - start:
            del ahead
            end = max(stop, start + _BLOCKS_PER_PASS * block_rows(self._array))
            rows = self._gather(self._indices[start:end])
        else:
            rows = ahead[1]
        if len(rows) > stop - start:
            self._ahead = stop, rows[stop - start :]
        return rows[: stop - start]

    def _gather(self, indices: np.ndarray) -> np.ndarray:
        rows = np.zeros((len(indices), *self._array.shape[1:]), self._array.dtype)
        size = block_rows(self._array)
        blocks = indices // size
        for block in np.unique(blocks[indices >= 0]).tolist():
            here, first = blocks == block, block * size
            source = self._array[first : min(first + size, self._array.shape[0])]
            rows[here] = source[indices[here] - first]
        return rows
