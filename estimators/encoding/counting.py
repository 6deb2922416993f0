"""A hash table that counts words by their 64-bit codes, and notes when each was last seen."""

import numpy as np
import pyarrow as pa

from estimators.data import buffers
from estimators.data.compiled import array_kernel, helper, int64
from estimators.encoding import values

CODE, COUNT, LAST_SEEN = range(3)
"""The columns of the `int64` entries that a `CountTable` takes and gives."""

_LEAST_CAPACITY = 1024
# An emptier table takes fewer probes, but loses more than that to cache misses and page faults.
_MOST_LOAD = 0.75
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


class CountTable:
    """Holds an entry for each distinct code. Unlike Arrow's hash tables, it lasts between blocks.

    >>> table = CountTable(np.array([[7, 2, 0]]))
    >>> table.add(np.array([[7, 1, 5], [8, 1, 6]]))
    array([3, 1])
    >>> table.find(np.array([7]))
    array([[7, 3, 5]])
    """

    def __init__(self, entries: np.ndarray) -> None:
        self._cells = np.zeros((_LEAST_CAPACITY, 3), np.int64)
        self.size = 0
        self.add(entries)

    def add(self, entries: np.ndarray) -> np.ndarray:
        """Adds entries with positive counts, in order. Returns the code's count after each."""
        needed = int((self.size + len(entries)) / _MOST_LOAD)
        if needed > len(self._cells):
            held = self.entries()
            self._cells = np.zeros((1 << needed.bit_length(), 3), np.int64)
            _add(self._cells, held)
        totals = _add(self._cells, np.ascontiguousarray(entries, np.int64))
        self.size += int(np.count_nonzero(totals == entries[:, COUNT]))
        return totals

    def find(self, codes: np.ndarray) -> np.ndarray:
        """Returns the entries of codes that the table holds."""
        return self._cells.take(_places(self._cells, np.array(codes, np.int64)), axis=0)

    def entries(self) -> np.ndarray:
        return self._cells.compress(self._cells[:, COUNT] > 0, axis=0)


def occurrences(array: pa.Array) -> tuple[pa.Array, np.ndarray, np.ndarray]:
    """Returns a field's words, each with a count and the last row that it is counted in.

    A dictionary array gives each word once, which spares hashing it for every row.
    """
    if not isinstance(array, pa.DictionaryArray):
        words, offsets = values.flatten(array)
        return words, np.ones(len(words), np.int64), np.arange(len(array)).repeat(np.diff(offsets))
    indices = buffers.numbers(array.indices.cast(pa.int64()), -1)
    counts, last_rows = _by_index(np.array(indices), len(array.dictionary))
    used = np.flatnonzero(counts > 0)
    return array.dictionary.take(buffers.wrap(used)), counts[used], last_rows[used]


@array_kernel
def _by_index(indices: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    counts = np.zeros(size, np.int64)
    last_rows = np.empty(size, np.int64)
    for row, index in enumerate(indices):
        if index >= 0:
            counts[index] += 1
            last_rows[index] = row
    return counts, last_rows


@helper
def _place(cells: np.ndarray, code: int) -> int:
    """Returns the cell that holds a code, or else the empty one that it would take."""
    mask = len(cells) - 1
    place = int64(np.uint64(code) * _GOLDEN_RATIO >> np.uint64(32)) & mask
    while cells[place, COUNT] and cells[place, CODE] != code:
        place = (place + 1) & mask
    return place


@array_kernel
def _places(cells: np.ndarray, codes: np.ndarray) -> np.ndarray:
    places = np.empty(len(codes), np.int64)
    for i in range(len(codes)):
        places[i] = _place(cells, codes[i])
    return places


@array_kernel
def _add(cells: np.ndarray, entries: np.ndarray) -> np.ndarray:
    totals = np.empty(len(entries), np.int64)
    for i in range(len(entries)):
        place = _place(cells, entries[i, CODE])
        cells[place, CODE] = entries[i, CODE]
        cells[place, COUNT] += entries[i, COUNT]
        cells[place, LAST_SEEN] = max(cells[place, LAST_SEEN], entries[i, LAST_SEEN])
        totals[i] = cells[place, COUNT]
    return totals
