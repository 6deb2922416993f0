"""Samples and mixes rows that have been read, but not yet encoded."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pyarrow as pa

from estimators.data import Records, buffers, groups
from estimators.encoding.values import flatten


def take(records: Records, indices: np.ndarray) -> Records:
    """Returns the rows at some indices."""
    wrapped = buffers.wrap(indices)
    columns = {field: array.take(wrapped) for field, array in records.columns.items()}
    return Records(columns, len(indices), lambda i: records.where(int(indices[i])), records.sparse)


def mix(records: Records, sources: Mapping[str, np.ndarray]) -> Records:
    """Returns rows in which each of some features comes from rows of its own, given by its key."""
    indices = {key: buffers.wrap(own) for key, own in sources.items()}
    columns = {
        field: array.take(indices[field.key]) if field.key in indices and not field.label else array
        for field, array in records.columns.items()
    }
    size = next(map(len, sources.values()), records.size)
    return dataclasses.replace(records, columns=columns, size=size)


def concatenate(first: Records, second: Records) -> Records:
    """Returns the rows of two blocks, with the fields of the second."""

    def where(row: int) -> str:
        return first.where(row) if row < first.size else second.where(row - first.size)

    columns = {field: _join([first.columns[field], own]) for field, own in second.columns.items()}
    return Records(columns, first.size + second.size, where, first.sparse | second.sparse)


def _join(arrays: Sequence[pa.Array]) -> pa.Array:
    """Two blocks may hold a field differently: as lists or not, and as integers or not."""
    flattened = [flatten(array) for array in arrays]
    types = {values.type for values, _ in flattened}
    parts = [values for values, _ in flattened]
    if len(types) > 1 and pa.binary() in types:
        parts = [_as_words(values) for values in parts]
    elif len(types) > 1:
        parts = [values.cast(pa.float64()) for values in parts]
    values = pa.concat_arrays(parts)
    if not any(isinstance(array, pa.ListArray) for array in arrays):
        return values
    lengths = np.concatenate([[0], *(np.diff(offsets) for _, offsets in flattened)])
    present = np.concatenate([buffers.flags(array.is_valid()) for array in arrays])
    return buffers.lists(np.cumsum(lengths), values, present | (lengths[1:] > 0))


def _as_words(values: pa.Array) -> pa.Array:
    return values if values.type == pa.binary() else values.cast(pa.string()).cast(pa.binary())


class Lowest:
    """Keeps the `size` rows of lowest priority among those that it is shown, lowest first."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._held: Records | None = None
        self._places = np.empty(0, [("priority", float), ("where", object), ("row", int)])

    def add(self, records: Records, priorities: np.ndarray) -> None:
        places = np.empty(records.size, self._places.dtype)
        places["priority"] = priorities
        places["where"] = records.where
        places["row"] = np.arange(records.size)
        places = np.concatenate([self._places, places])
        order = np.argsort(places["priority"], kind="stable")[: self._size]
        self._places = places[order]
        # Left to `take`, each block's `where` would keep all earlier blocks in memory.
        together = concatenate(self._held, records) if self._held else records
        self._held = dataclasses.replace(take(together, order), where=self._where)

    def _where(self, index: int) -> str:
        _, where, row = self._places[index]
        return where(int(row))

    @property
    def priorities(self) -> np.ndarray:
        return self._places["priority"]

    def records(self) -> Records:
        assert self._held, "An input has at least one row."
        return self._held


def sample(blocks: Iterable[Records], size: int, group_by: str | None = None) -> Records:
    """Returns at most `size` rows, drawn evenly and in random order.

    With `group_by` it draws whole groups, of which only the last may be cut.
    """
    random = np.random.default_rng(0)
    lowest = Lowest(size)
    for records in blocks:
        if group_by:
            lowest.add(records, groups.fingerprints(records, group_by))
        else:
            lowest.add(records, random.random(records.size))
    drawn = lowest.records()
    return take(drawn, random.permutation(drawn.size)) if group_by else drawn
