"""The differences that a delta holds: some rows of an array, and some parts of a JSON value."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from estimators.checkpoint import LazyArray, RowReader, row_blocks


class Patch(NamedTuple):
    """New `rows` for the rising `ids` of an array."""

    ids: LazyArray
    rows: LazyArray


@dataclasses.dataclass(frozen=True, eq=False)
class Patched:
    """An array as it was last stored whole, and the patches since. Rows that it gained start at 0.

    >>> patch = Patch(np.array([0, 3]), np.array([7, 8]))
    >>> Patched((5,), np.array([1, 2]), (patch,)).reader()[...]
    array([7, 2, 0, 8, 0])
    """

    shape: tuple[int, ...]
    base: LazyArray
    patches: tuple[Patch, ...] = ()

    def reader(self) -> LazyArray:
        """Returns the array. It holds the patches in memory from its first read on."""
        if not self.patches:
            return self.base
        merged = functools.cache(lambda: merge(self.patches))

        def read(start: int, stop: int) -> np.ndarray:
            block = np.zeros((stop - start, *self.shape[1:]), self.base.dtype)
            old = self.base[start:stop]
            block[: len(old)] = old
            ids, rows = merged()
            inside = slice(*np.searchsorted(ids, [start, stop]))
            block[ids[inside] - start] = rows[inside]
            return block

        return RowReader(self.shape, self.base.dtype, read)


def merge(patches: Sequence[Patch]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rising ids that any of the patches has, and the last row for each."""
    if len(patches) == 1:
        return patches[0].ids[...], patches[0].rows[...]
    each = [patch.ids[...] for patch in patches]
    ids = np.unique(np.concatenate(each))
    like = patches[0].rows
    rows = np.empty((len(ids), *like.shape[1:]), like.dtype)
    for own, patch in zip(each, patches, strict=True):
        rows[np.searchsorted(ids, own)] = patch.rows[...]
    return ids, rows


def differing_ids(old: LazyArray, new: LazyArray) -> np.ndarray:
    """Returns the rows of `new` that `old` lacks, or has with other bits.

    >>> differing_ids(np.array([1.0, np.nan, 0.0]), np.array([1.0, np.nan, -0.0, 4.0]))
    array([2, 3])
    """
    found = []
    for block in row_blocks(old):
        before, after = (_bytes_by_row(array[block]) for array in (old, new))
        found.append(block.start + np.flatnonzero((before != after).any(axis=1)))
    return np.concatenate([*found, np.arange(old.shape[0], new.shape[0])])


def _bytes_by_row(rows: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(rows).reshape(len(rows), -1).view(np.uint8)


def json_difference(old: Any, new: Any) -> dict[str, Any]:
    """Returns what turns one JSON value into another. Its size follows the parts that differ.

    >>> old, new = {"words": ["a", "b", "c"], "size": 3}, {"words": ["a", "x", "c", "y"], "size": 3}
    >>> difference = json_difference(old, new)
    >>> difference["values"], apply_json(old, difference) == new
    ({'words': {'length': 4, 'places': [1, 3], 'items': ['x', 'y']}}, True)
    """
    if isinstance(old, dict) and isinstance(new, dict):
        changed = [key for key in new if key not in old or old[key] != new[key]]
        values = {key: json_difference(old.get(key), new[key]) for key in changed}
        return {"keys": list(new), "values": values}
    if isinstance(old, list) and isinstance(new, list):
        places = [i for i, item in enumerate(new) if i >= len(old) or old[i] != item]
        if 2 * len(places) <= len(new):
            return {"length": len(new), "places": places, "items": [new[i] for i in places]}
    return {"value": new}


def apply_json(old: Any, difference: dict[str, Any]) -> Any:
    """Returns the new value, which shares with `old` the parts that did not change."""
    match difference:
        case {"keys": keys, "values": values}:
            changed = {key: apply_json(old.get(key), own) for key, own in values.items()}
            return {key: changed[key] if key in changed else old[key] for key in keys}
        case {"length": length, "places": places, "items": items}:
            new = old[:length] + [None] * (length - len(old))
            for place, item in zip(places, items, strict=True):
                new[place] = item
            return new
    return difference["value"]
