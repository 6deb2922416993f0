"""The conditions of `Dataset(where=...)`, which rows and the folders of files meet or do not."""

import dataclasses
import datetime
import functools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from estimators.data import buffers, comparing, partitions
from estimators.data.arguments import require
from estimators.data.convert import convert
from estimators.data.fragments import Fragment, matching_names
from estimators.data.records import Field, Records
from estimators.data.text import BadValue, show
from estimators.errors import DataError
from estimators.files import AnyPath

Value = str | int | float | None

_NUMBER = re.compile(r"-?\d+(\.\d+)?")
_HAS_ZONE = re.compile(r":\d\d.*[Z+-]")
_FORMS = "a value, a list of values, or a range such as {'from': 1, 'before': 10}"


@dataclasses.dataclass(frozen=True)
class Among:
    """Holds for rows that have one of `values`, where `None` is a missing value."""

    key: str
    values: tuple[Value, ...]

    @functools.cached_property
    def field(self) -> Field:
        # As numbers, 1 is also `01`. But a float cannot tell large ids apart.
        given = [value for value in self.values if value is not None]
        if given and all(not isinstance(value, str) and abs(value) < 2**53 for value in given):
            return Field(self.key, "float")
        return Field(self.key, "string", words=frozenset(map(str, given)))

    def holds(self, column: pa.Array) -> np.ndarray:
        if self.field.kind == "float":
            wanted = pa.array(self.values, pa.float64()).cast(column.type)
            return buffers.flags(pc.is_in(column, wanted))
        words = pa.array([None if own is None else str(own) for own in self.values], pa.binary())
        return buffers.flags(pc.is_in(comparing.canonical(column), comparing.canonical(words)))

    def to_json(self) -> list[Value]:
        return list(self.values)


@dataclasses.dataclass(frozen=True)
class Within:
    """Holds for numbers or times from `start` on, and before `end`. Either may be `None`."""

    key: str
    start: Value
    end: Value

    @functools.cached_property
    def field(self) -> Field:
        are_times = isinstance(self.start, str) or isinstance(self.end, str)
        return Field(self.key, "string" if are_times else "float")

    def holds(self, column: pa.Array) -> np.ndarray:
        found = np.ones(len(column), bool)
        for bound, compare in ((self.start, np.greater_equal), (self.end, np.less)):
            if isinstance(bound, str):
                in_utc = bool(_HAS_ZONE.search(bound))
                found &= compare(comparing.times(column, in_utc=in_utc), _time(bound))
            elif bound is not None:
                found &= compare(buffers.numbers(column), bound)
        return found

    def to_json(self) -> dict[str, Value]:
        bounds = {"from": self.start, "before": self.end}
        return {name: bound for name, bound in bounds.items() if bound is not None}


Condition = Among | Within


def parse(where: Any) -> tuple[Condition, ...]:
    """Returns the conditions of an argument, or raises `ConfigError`."""
    if where is None:
        return ()
    holds = isinstance(where, Mapping) and all(isinstance(key, str) for key in where)
    require(holds, "where", "a mapping such as {'country': ['NO', 'SE']}", where)
    return tuple(_condition(key, given) for key, given in sorted(where.items()))


def _condition(key: str, given: Any) -> Condition:
    if not isinstance(given, Mapping):
        is_list = isinstance(given, Iterable) and not isinstance(given, str | bytes)
        values = {_value(key, own) for own in (given if is_list else [given])}
        require(values, "where", f"a list with some values for {key!r}", given)
        return Among(key, tuple(sorted(values, key=repr)))
    require(given.keys() <= {"from", "before"}, "where", f"{_FORMS} for {key!r}", given)
    bounds = [_bound(key, given.get(name)) for name in ("from", "before")]
    kinds = {isinstance(bound, str) for bound in bounds if bound is not None}
    require(len(kinds) == 1, "where", f"a range of numbers, or of times, for {key!r}", given)
    return Within(key, *bounds)


def _value(key: str, given: Any) -> Value:
    if isinstance(given, datetime.date | np.datetime64):
        return str(given)
    given = given.item() if isinstance(given, np.generic) else given
    is_number = isinstance(given, int | float) and not math.isnan(given)
    require(is_number or isinstance(given, str | None), "where", f"{_FORMS} for {key!r}", given)
    return int(given) if isinstance(given, bool) else given


def _bound(key: str, given: Any) -> Value:
    bound = _value(key, given)
    if not isinstance(bound, str):
        return bound
    if _NUMBER.fullmatch(bound):
        return float(bound)
    try:
        _time(bound)
    except BadValue:
        require(False, "where", f"a number or a time such as 2026-01-31 for {key!r}", given)
    return bound


@functools.lru_cache(64)
def _time(bound: str) -> np.datetime64:
    return comparing.times(pa.array([bound], pa.binary()), in_utc=True)[0]


def flags(condition: Condition, records: Records) -> np.ndarray:
    """Flags the rows that meet a condition."""
    with comparing.values_of(records, condition.field) as column:
        return condition.holds(column)


def choose_files(conditions: Sequence[Condition], files: list[AnyPath]) -> list[AnyPath]:
    """Leaves out the files that the names of their folders show to be outside a condition."""
    for condition in conditions:
        values = {file: _in_folders(file, condition.key) for file in files}
        if named := {file: value for file, value in values.items() if value is not None}:
            outside = _outside(condition, named)
            files = [file for file in files if file not in outside]
        if not files:
            raise DataError(
                f"No file is left by `where`: {condition.key!r} should be {condition.to_json()}, "
                f"but the folders go from {show(min(named.values()))} "
                f"to {show(max(named.values()))}."
            )
    return files


def left_for_rows(
    conditions: Sequence[Condition], fragments: Sequence[Fragment]
) -> tuple[Condition, ...]:
    """Returns the conditions that choosing the files has not settled."""
    return tuple(
        condition
        for condition in conditions
        if not all(matching_names(condition.key, list(own.partition)) for own in fragments)
    )


def _in_folders(file: AnyPath, key: str) -> bytes | None:
    partition = partitions.of_file(file)
    return next((partition[name] for name in matching_names(key, list(partition))), None)


def _outside(condition: Condition, values: Mapping[AnyPath, bytes]) -> set[AnyPath]:
    files = list(values)

    def where(row: int) -> str:
        return str(files[row].parent)

    field = condition.field
    column = convert(partitions.column(list(values.values())), field, partitions.STYLE, where)
    inside = flags(condition, Records({field: column}, len(files), where))
    return {files[row] for row in np.flatnonzero(~inside)}
