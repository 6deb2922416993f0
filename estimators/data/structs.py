"""Names the fields within structs: `user.age` is the field `age` of the struct `user`.

A field of a list of structs is a list. A name that a column has itself wins over a path.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from estimators.data import buffers
from estimators.data.convert import LIST_TYPES, simplify, unnest

Path = tuple[str, ...]
"""The name of a column, and then that of a field in each struct on the way down."""

_SAMPLE_ROWS = 100


def paths(fields: Iterable[pa.Field]) -> dict[str, Path]:
    """Returns the path to each field that holds no structs, by its key.

    >>> paths(pa.schema({"id": pa.int64(), "user": pa.struct({"age": pa.int64()})}))
    {'id': ('id',), 'user.age': ('user', 'age')}
    """
    found: dict[str, Path] = {}
    for path in _leaves(fields):
        key = ".".join(path)
        found[key] = min(found.get(key, path), path, key=len)
    return found


def keys(fields: Iterable[pa.Field]) -> list[str]:
    """Returns the keys of `paths`, with a repeated name repeated, so that it can be refused."""
    leaves = list(_leaves(fields))
    chosen = paths(fields)
    return [key for path in leaves if chosen[key := ".".join(path)] == path]


def _leaves(fields: Iterable[pa.Field]) -> Iterator[Path]:
    for field in fields:
        kind = field.type
        while type(kind) in LIST_TYPES:
            kind = kind.value_type
        if pa.types.is_struct(kind) and kind.num_fields:
            yield from ((field.name, *path) for path in _leaves(kind))
        else:
            yield (field.name,)


def flatten(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Returns a batch with the fields of its structs in their place."""
    found = paths(batch.schema)
    return select(batch, found) if any(path[1:] for path in found.values()) else batch


def select(batch: pa.RecordBatch, wanted: Mapping[str, Path]) -> pa.RecordBatch:
    """Returns a batch with a column for each key."""
    if list(wanted.values()) == [(name,) for name in batch.schema.names]:
        return batch
    if not wanted:
        return batch.select([])
    return pa.record_batch({key: descend(batch[path[0]], path[1:]) for key, path in wanted.items()})


def descend(array: pa.Array, path: Path) -> pa.Array:
    """Returns a field of an array of structs. It is missing where a struct on the way is."""
    if not path:
        return array
    array = simplify(array)
    if pa.types.is_struct(array.type):
        return descend(pc.struct_field(array, [path[0]]), path[1:])
    offsets, values = unnest(array)
    return buffers.lists(offsets, descend(values, path), buffers.flags(array.is_valid()))


def may_hold_structs(column: Any) -> bool:
    """Tells from its type or its first values, so that other columns need not be converted."""
    kind = str(getattr(column, "dtype", getattr(column, "type", "object")))
    if kind != "object":
        return "struct" in kind.lower()
    items = itertools.islice(column, _SAMPLE_ROWS) if isinstance(column, Iterable) else ()
    return any(map(_holds_a_dict, items))


def _holds_a_dict(item: Any) -> bool:
    is_list = isinstance(item, list | tuple) or (isinstance(item, np.ndarray) and item.ndim)
    return any(map(_holds_a_dict, item[:1])) if is_list else isinstance(item, dict)
