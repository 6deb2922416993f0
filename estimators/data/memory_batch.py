"""Reads one batch that is in memory: arrays, lists, sparse tensors and frames."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from estimators.data.arrays import as_columns, is_frame, is_plain, is_sparse, to_arrow
from estimators.data.convert import Style, convert, describe, missing
from estimators.data.records import SOLE_LABEL, Field, Records
from estimators.errors import DataError, suggest

_PLAIN = Style(plain=True)
_FRAME = Style()
_SMALL_BATCH = 32
_POOL_TYPES = (pa.binary(), pa.int64(), pa.float64())
# For each kind of field, the index in `_POOL_TYPES` of each Python type that needs no checks.
_POOL_OF: dict[str, dict[type, int]] = {
    "string": {str: 0, bytes: 0},
    "any": {str: 0, bytes: 0, int: 1},
    "integer": {int: 1},
    "number": {int: 1, float: 2},
    "float": {int: 2, float: 2},
}


LabelShapes = dict[str, tuple[int, ...] | None]
"""Each label's shape for one example as the user feeds it, if it has one, by its key."""


def label_shapes(labels: Any) -> LabelShapes:
    if labels is None:
        return {}
    is_named = isinstance(labels, Mapping) or is_frame(labels)
    named = as_columns(labels) if is_named else {SOLE_LABEL: labels}
    return {key: _row_shape(value) for key, value in named.items()}


def _row_shape(value: Any) -> tuple[int, ...] | None:
    try:
        return tuple(np.shape(value))[1:]
    except (ValueError, TypeError):  # Its rows differ in length.
        return None


def from_arrays(
    features: Any,
    labels: Any,
    fields: Sequence[Field],
    *,
    where: Callable[[int], str] = "row {}".format,
    separators: Mapping[str, str] | None = None,
    na_values: Sequence[str] | None = None,
) -> Records:
    """Reads `fields` from one batch.

    Args:
        features: A mapping or a frame. A value is an array, a list, a list of lists, a series or
            anything with `indices`, `values` and `dense_shape`.
        labels: `None`, one such value, or a mapping of them.
        fields: What to read.
        where: Names a row in errors.
        separators: As in `Dataset.options()`, like `na_values`.

    Example:
        >>> wire = Field("wire", "string")
        >>> from_arrays({"wire": [["omar", "marlo"], []]}, None, [wire]).columns[wire].to_pylist()
        [[b'omar', b'marlo'], []]
    """
    features = as_columns(features)
    has_options = bool(separators) or na_values is not None
    columns, size, rest = ({}, 0, fields) if has_options else _read_small_lists(features, fields)
    first = next(iter(columns), None)
    sparse = set()
    absent = []
    for field in rest:
        value = _label(labels, field) if field.label else _feature(features, field)
        if value is None:
            absent.append(field)
            continue
        if is_sparse(value):
            sparse.add(field.key)
        array = to_arrow(value, describe(field))
        if first is None:
            first = field
            size = len(array)
        if len(array) != size:
            raise DataError(
                f"Every part of a batch needs the same number of rows, but {describe(first)} "
                f"has {size} and {describe(field)} has {len(array)}."
            )
        style = _PLAIN if is_plain(value) else _FRAME
        if has_options and not field.label:
            words = None if na_values is None else frozenset(na_values)
            style = Style(style.plain, na_values=words, separator=(separators or {}).get(field.key))
        columns[field] = convert(array, field, style, where)
    if first is None:
        sizes = (len(to_arrow(own, f"the feature {key!r}")) for key, own in features.items())
        size = next(sizes, 0)
    for field in absent:
        columns[field] = missing(field, size)
    return Records(columns, size, where, frozenset(sparse))


def _read_small_lists(
    features: Mapping[str, Any], fields: Sequence[Field]
) -> tuple[dict[Field, pa.Array], int, Sequence[Field]]:
    """Converts short, flat features in one call per type, since a call costs more than a value.

    Returns:
        Their arrays, their common size, and the fields that are left.
    """
    pools: tuple[list, ...] = ([], [], [])
    owners: tuple[list[Field], ...] = ([], [], [])
    rest = []
    size = 0
    for field in fields:
        value: Any = None if field.label else features.get(field.key)
        if type(value) is np.ndarray and value.size <= _SMALL_BATCH and value.dtype.kind in "OUSif":
            value = value.tolist()
        pool = None
        length = len(value) if type(value) is list else -1
        fits = 0 < length <= _SMALL_BATCH and (length == size or not size)
        if fits and (length == 1 or len(set(map(type, value))) == 1):
            pool = _POOL_OF[field.kind].get(type(value[0]))
        if pool is None:
            rest.append(field)
            continue
        size = length
        owners[pool].append(field)
        pools[pool].extend(value)
    columns: dict[Field, pa.Array] = {}
    for values, owned, target in zip(pools, owners, _POOL_TYPES, strict=True):
        try:
            cut = pa.array(values, target).slice if values else None
        except (pa.ArrowException, OverflowError, UnicodeError):
            return {}, 0, fields
        if cut:
            slices = map(cut, range(0, len(values), size), itertools.repeat(size))
            columns.update(zip(owned, slices, strict=True))
    return columns, size, rest


def _feature(features: Mapping[str, Any], field: Field) -> Any:
    value = features.get(field.key)
    if value is None and not field.optional:
        advice = "It is None." if field.key in features else suggest(field.key, features)
        raise DataError(f"The input has no feature {field.key!r}. {advice}")
    return value


def _label(labels: Any, field: Field) -> Any:
    if labels is None:
        if field.optional:
            return None
        raise DataError("The input has no labels. Pass a pair, (features, labels).")
    if field.key == SOLE_LABEL:
        if not isinstance(labels, Mapping):
            return labels
        if len(labels) == 1:
            return next(iter(labels.values()))
        raise DataError(f"The model takes one label, but a mapping with {list(labels)} came.")
    if not isinstance(labels, Mapping) and not is_frame(labels):
        raise DataError(
            f"The labels should be a mapping with the key {field.key!r}, "
            f"but a {type(labels).__name__} came."
        )
    labels = as_columns(labels)
    if labels.get(field.key) is None and not field.optional:
        raise DataError(f"The input has no label {field.key!r}. {suggest(field.key, labels)}")
    return labels.get(field.key)
