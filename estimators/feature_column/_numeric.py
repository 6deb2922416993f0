"""Columns of numbers."""

import contextlib
import dataclasses
import datetime
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

from estimators.errors import ConfigError
from estimators.feature_column import _checks as check
from estimators.feature_column._base import CategoricalColumn, Column, column

Normalizer = str | Callable[[Any], Any]
LEARNED_NORMALIZERS = ("standard", "min_max")
DATE_PARTS = ("days", "year", "month", "day", "weekday", "hour")


@column
class NumericColumn(Column):
    """Once a normalizer is learned, it is `(x - shift) * scale`.

    A part of a date is read from `date_field`, and its `key`, such as `month(sold)`, is no field.
    """

    kind = "numeric"
    key: str
    shape: tuple[int, ...] = (1,)
    default_value: tuple[float, ...] | None = None
    dtype: str = "float32"
    normalizer_fn: Normalizer | None = None
    is_sequence: bool = False
    mean: tuple[float, ...] | None = None
    shift: tuple[float, ...] | None = None
    scale: tuple[float, ...] | None = None
    date_field: str | None = None
    date_part: str | None = None
    date_format: str | None = None

    @property
    def width(self) -> int:
        return math.prod(self.shape)


@column
class BucketizedColumn(CategoricalColumn):
    kind = "bucketized"
    source_column: NumericColumn
    boundaries: tuple[float, ...] | None
    num_quantiles: int | None = None

    @property
    def name(self) -> str:
        return f"{self.source_column.name}_bucketized"

    @property
    def num_buckets(self) -> int | None:
        if self.boundaries is None:
            return None
        return (len(self.boundaries) + 1) * self.source_column.width


def numeric_column(
    key: str,
    shape: int | Sequence[int] = (1,),
    default_value: float | Sequence[Any] | None = None,
    dtype: Any = "float32",
    normalizer_fn: Normalizer | None = None,
    *,
    date_part: str | None = None,
    date_format: str | None = None,
) -> NumericColumn:
    """Declares a number, or a fixed-size array of numbers, for each example.

    Args:
        key: The field to read.
        shape: The shape of one example's value.
        default_value: What a blank or null becomes: one number, or one for each element.
        dtype: The field's type. The model always sees `float32`.
        normalizer_fn: A JAX function, `"log1p"` (which keeps the sign), or `"standard"` or
            `"min_max"`, which are learned from the training data.
        date_part: Reads the field as a date or time, and gives its `"year"`, `"month"`, `"day"`,
            `"weekday"` (0 is Monday), `"hour"`, or `"days"` since 1970.
        date_format: How dates are written, as `strptime` takes it. ISO 8601 is always read.

    >>> numeric_column("price", normalizer_fn="log1p").name
    'price'
    >>> numeric_column("sold", date_part="month").name
    'month(sold)'
    """
    numeric = _numeric(key, shape, default_value, dtype, normalizer_fn, is_sequence=False)
    if date_part is None and date_format is None:
        return numeric
    part = check.choice(key, "date_part", date_part, DATE_PARTS)
    check_date_format(f"Column {key!r}: `date_format`", date_format)
    return dataclasses.replace(
        numeric, key=f"{part}({key})", date_field=key, date_part=part, date_format=date_format
    )


def check_date_format(subject: str, format: Any) -> None:
    """Refuses a format in which a time cannot be written and read back."""
    if format is None:
        return
    with contextlib.suppress(TypeError, ValueError, re.error):
        written = datetime.datetime(2001, 2, 3, tzinfo=datetime.UTC).strftime(format)
        if written != format and datetime.datetime.strptime(written, format):
            return
    raise ConfigError(
        f"{subject} must be a format for `strptime`, such as '%d/%m/%Y', not {format!r:.200}."
    )


def sequence_numeric_column(
    key: str,
    shape: int | Sequence[int] = (1,),
    default_value: float = 0.0,
    dtype: Any = "float32",
    normalizer_fn: Normalizer | None = None,
) -> NumericColumn:
    """Declares numbers of the given `shape` at each step. `default_value` pads short sequences."""
    padding = 0.0 if default_value is None else default_value
    return _numeric(key, shape, padding, dtype, normalizer_fn, is_sequence=True)


def _numeric(
    key: str, shape: Any, default: Any, dtype: Any, normalizer_fn: Any, *, is_sequence: bool
) -> NumericColumn:
    key = check.key(key)
    shape = check.shape(key, shape)
    if default is not None:
        given, default = default, check.floats(key, "default_value", default)
        if len(default) not in (1, math.prod(shape)):
            raise check.refuse(key, "default_value", f"one number, or of shape {shape}", given)
    if normalizer_fn is not None and not callable(normalizer_fn):
        check.choice(key, "normalizer_fn", normalizer_fn, (*LEARNED_NORMALIZERS, "log1p"))
    dtype = check.dtype(key, dtype, ("float32", "int64"))
    return NumericColumn(key, shape, default, dtype, normalizer_fn, is_sequence)


def bucketized_column(
    source_column: NumericColumn,
    boundaries: Sequence[float] | None = None,
    num_quantiles: int | None = None,
) -> BucketizedColumn:
    """Turns a number into the id of its interval. An interval includes its lower end.

    Args:
        source_column: A numeric column of rank 1. Its normalizer applies first.
        boundaries: The points between the intervals, in rising order.
        num_quantiles: In place of `boundaries`, learns at most this many equally full intervals.

    >>> bucketized_column(numeric_column("age"), [18, 65]).num_buckets
    3
    """
    if not isinstance(source_column, NumericColumn) or source_column.is_sequence:
        raise ConfigError(
            f"`source_column` must be a `numeric_column`, not {source_column!r:.200}."
        )
    name = f"{source_column.name}_bucketized"
    if len(source_column.shape) > 1:
        raise check.refuse(name, "source_column", "of rank 1", source_column.shape)
    if (boundaries is None) == (num_quantiles is None):
        raise ConfigError(f"Column {name!r}: give either `boundaries` or `num_quantiles`.")
    if boundaries is None:
        quantiles = check.integer(name, "num_quantiles", num_quantiles, 2)
        return BucketizedColumn(source_column, None, quantiles)
    return BucketizedColumn(source_column, check.boundaries(name, boundaries))
