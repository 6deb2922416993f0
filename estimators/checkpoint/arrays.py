"""Arrays that are read a block of rows at a time, so that none need fit in memory whole."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np

from estimators.errors import CheckpointError

BLOCK_BYTES = 16 * 2**20
# Reading scattered rows costs a pass over the source, so one pass serves several blocks.
_BLOCKS_PER_PASS = 4


class LazyArray(Protocol):
    """What a checkpoint is written from and read as. A NumPy array is one.

    `array[start:stop]` gives those rows, and `array[...]` all of it, scalars too.
    """

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def __getitem__(self, rows: Any, /) -> np.ndarray: ...


@dataclasses.dataclass(frozen=True, eq=False)
class RowReader:
    """A `LazyArray` over a function that returns rows `start` to `stop` as a new array.

    The function is never asked for an empty range, and a scalar counts as one row. In a cluster,
    a read `on_device` is a collective operation: all processes must read at once, either the
    same rows or up to one block each. `take`, if there is one, returns the rows at some indices
    without reading the others.

    >>> squares = RowReader((9,), np.dtype(int), lambda start, stop: np.arange(start, stop) ** 2)
    >>> squares[-2:]
    array([49, 64])
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[int, int], np.ndarray] = dataclasses.field(repr=False)
    on_device: bool = dataclasses.field(default=False, kw_only=True)
    take: Callable[[np.ndarray], np.ndarray] | None = dataclasses.field(default=None, kw_only=True)

    def __getitem__(self, rows: Any, /) -> np.ndarray:
        if rows is Ellipsis:
            start, stop, shape = 0, (self.shape or (1,))[0], self.shape
        elif isinstance(rows, slice) and rows.step in (None, 1) and self.shape:
            start, stop, _ = rows.indices(self.shape[0])
            shape = (max(stop - start, 0), *self.shape[1:])
        else:
            raise IndexError(f"Expected `...` or, unless it is a scalar, `start:stop`: {rows!r}.")
        if 0 in shape:
            return np.empty(shape, self.dtype)
        return self.read(start, stop).reshape(shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[...], dtype)


def is_on_device(*arrays: LazyArray) -> bool:
    """Whether reading any of them reads from the devices."""
    return any(isinstance(array, RowReader) and array.on_device for array in arrays)


def row_bytes(array: LazyArray) -> int:
    """Returns the size of one row."""
    return math.prod(array.shape[1:]) * np.dtype(array.dtype).itemsize


def block_rows(array: LazyArray) -> int:
    """Returns how many rows make a block: as many as fit in 16 MiB, and at least one."""
    return max(BLOCK_BYTES // max(row_bytes(array), 1), 1)


def row_blocks(array: LazyArray) -> Iterator[Any]:
    """Yields the index of each block: slices of rows, `...` for a scalar, none if it is empty.

    >>> list(row_blocks(np.empty((5, 2**21), np.float32)))
    [slice(0, 2, None), slice(2, 4, None), slice(4, 5, None)]
    """
    if not array.shape:
        yield ...
    elif 0 not in array.shape:
        rows, size = array.shape[0], block_rows(array)
        yield from (slice(start, min(start + size, rows)) for start in range(0, rows, size))


def read_rows(array: LazyArray, start: int, stop: int) -> np.ndarray:
    """Returns `array[start:stop]`, or the value of a scalar."""
    return np.asarray(array[start:stop] if array.shape else array[...])


def as_bytes(array: np.ndarray) -> np.ndarray:
    """Returns the bytes of an array as flat `uint8`: a view, if the array is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def dtype_named(name: str) -> np.dtype:
    """Returns the NumPy dtype of that name, `bfloat16` and its kin included."""
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, name, name))


def failing_array(shape: tuple[int, ...], dtype: np.dtype, problem: str) -> LazyArray:
    """Returns an array that can be listed, and raises `CheckpointError` when it is read."""

    def read(start: int, stop: int) -> np.ndarray:
        raise CheckpointError(problem)

    return RowReader(shape, dtype, read)


def cast(array: LazyArray, dtype: np.dtype) -> LazyArray:
    """Returns `array` as `dtype`."""

    def read(start: int, stop: int) -> np.ndarray:
        return read_rows(array, start, stop).astype(dtype)

    if array.dtype == dtype:
        return array
    return RowReader(array.shape, np.dtype(dtype), read, on_device=is_on_device(array))


def take(array: LazyArray, indices: np.ndarray, fill: LazyArray, axis: int = 0) -> LazyArray:
    """Returns `array` at `indices` along axis 0 or 1, and `fill` where an index is -1.

    >>> take(np.array([10, 11, 12]), np.array([2, -1, 0]), fill=np.array([7, 8, 9]))[...]
    array([12,  8, 10])
    """
    found = indices >= 0
    ahead: dict[int, np.ndarray] = {}  # Rows for a caller that walks in order, by the first.

    def read_axis_0(start: int, stop: int) -> np.ndarray:
        if len(ahead.get(start, ())) < stop - start:
            ahead.clear()  # Frees them before more are read.
            end = max(stop, start + _BLOCKS_PER_PASS * block_rows(array))
            ahead[start] = _gather_blocks(array, indices[start:end])
        rows, rest = np.split(ahead.pop(start), [stop - start])
        if len(rest):
            ahead[stop] = rest
        rows = rows.astype(fill.dtype)
        missing = ~found[start:stop]
        if missing.any():
            rows[missing] = fill[start:stop][missing]
        return rows

    def read_axis_1(start: int, stop: int) -> np.ndarray:
        rows = np.array(fill[start:stop])
        rows[:, found] = array[start:stop][:, indices[found]]
        return rows

    read = read_axis_1 if axis else read_axis_0
    return RowReader(fill.shape, fill.dtype, read, on_device=is_on_device(array, fill))


def gather(array: LazyArray, indices: np.ndarray) -> np.ndarray:
    """Returns `array[indices]`, in the quickest way that the array allows."""
    if isinstance(array, RowReader) and array.take:
        return array.take(indices)
    return _gather_blocks(array, indices)


def _gather_blocks(array: LazyArray, indices: np.ndarray) -> np.ndarray:
    """Returns `array[indices]`, with zeros for -1. It reads each block at most once."""
    rows = np.zeros((len(indices), *array.shape[1:]), array.dtype)
    size = block_rows(array)
    blocks = indices // size
    for block in np.unique(blocks[indices >= 0]).tolist():
        here = blocks == block
        rows[here] = array[block * size : (block + 1) * size][indices[here] % size]
    return rows
