"""Reads the fields of numeric columns."""

from typing import Any

import numpy as np
import pyarrow as pa

from estimators.data import buffers
from estimators.data.records import Field, Records
from estimators.data.rows import Ragged
from estimators.data.text import BadValue
from estimators.encoding import dates
from estimators.encoding.values import flatten, one_each
from estimators.errors import DataError
from estimators.feature_column._kinds import NumericColumn


def number_field(column: NumericColumn) -> Field:
    optional = column.default_value is not None and not column.is_sequence
    if column.date_field:
        return Field(column.date_field, "string", optional=optional)
    return Field(column.key, "float", optional=optional)


def normalize(column: NumericColumn, x: Any) -> Any:
    """Applies the column's normalizer to `[..., width]` numbers, in NumPy or in JAX."""
    if column.normalizer_fn is None:
        return x
    xp = x.__array_namespace__()
    if callable(column.normalizer_fn):
        shaped = x.reshape(*x.shape[:-1], *column.shape)
        return xp.asarray(column.normalizer_fn(shaped), dtype=x.dtype).reshape(x.shape)
    if column.normalizer_fn == "log1p":
        return xp.sign(x) * xp.log1p(xp.abs(x))
    shift, scale = (
        np.array(values, np.float32, ndmin=x.ndim) for values in (column.shift, column.scale)
    )
    return (x - shift) * scale


def read_with_gaps(column: NumericColumn, records: Records) -> tuple[np.ndarray, np.ndarray | None]:
    """Returns `float32[rows or steps, width]`, and where it is missing, if anywhere."""
    values, offsets = _flat_numbers(column, records)
    with np.errstate(over="ignore"):
        numbers = buffers.numbers(values).astype(np.float32, copy=False)
    missing = buffers.flags(values.is_null()) if values.null_count else None
    width = column.width
    if width > 1 or offsets is not one_each(records.size):
        lengths = np.diff(offsets)
        if missing is not None and offsets is one_each(records.size):
            lengths, numbers, missing = lengths - missing, numbers[~missing], None
        _check_lengths(column, lengths, records)
        if not column.is_sequence and not lengths.all():
            present = np.repeat(lengths > 0, width)
            given, numbers = numbers, np.zeros(len(present), np.float32)
            numbers[present] = given
            holes, missing = missing, ~present
            missing[present] = False if holes is None else holes
    return numbers.reshape(-1, width), None if missing is None else missing.reshape(-1, width)


def _flat_numbers(column: NumericColumn, records: Records) -> tuple[pa.Array, np.ndarray]:
    values, offsets = flatten(records.columns[number_field(column)])
    if column.date_part is None:
        return values, offsets
    try:
        return dates.read_part(values, column.date_part, column.date_format), offsets
    except BadValue as bad:
        where = records.where(int(np.searchsorted(offsets, bad.index, side="right")) - 1)
        raise DataError(f"{where}: the feature {column.date_field!r} {bad.problem}") from None


def _check_lengths(column: NumericColumn, lengths: np.ndarray, records: Records) -> None:
    width = column.width
    wrong = lengths % width != 0 if column.is_sequence else (lengths != width) & (lengths != 0)
    if wrong.any():
        row = int(wrong.argmax())
        raise DataError(
            f"{records.where(row)}: {column.key!r} has {lengths[row]} numbers, but its column has "
            f"shape {column.shape}. Mend the row, or set the column's `shape`."
        )


def read_numbers(column: NumericColumn, records: Records) -> np.ndarray:
    """Returns `float32[rows or steps, width]`, with missing values filled in."""
    numbers, missing = read_with_gaps(column, records)
    if missing is None or not missing.any():
        return numbers
    fill = column.default_value or column.mean
    if fill is None:
        raise DataError(
            f"{records.where(int(missing.any(axis=1).argmax()))}: the number {column.key!r} is "
            "missing. Give its column a `default_value`, or `normalizer_fn: standard`, which fills "
            "in the mean."
        )
    return np.where(missing, np.array(fill, np.float32), numbers)


def read_sequence(column: NumericColumn, records: Records) -> Ragged:
    """Returns each example's steps, end to end."""
    array = records.columns[number_field(column)]
    values, offsets = flatten(array)
    if values is array and column.width > 1:  # Only a field with no value at all reads so.
        offsets = np.zeros_like(offsets)
    return Ragged(read_numbers(column, records).ravel(), offsets)
