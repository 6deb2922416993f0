"""Encodes blocks of records for a list of columns, each row on its own."""

import collections
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from estimators.data import buffers
from estimators.data.compiled import array_kernel
from estimators.data.records import Field, Records
from estimators.data.rows import Ragged, Rows
from estimators.encoding import values
from estimators.encoding.ids import MISSING, IdReader, hash_buckets
from estimators.encoding.numbers import number_field, read_numbers, read_sequence
from estimators.errors import ConfigError, DataError
from estimators.feature_column import _kinds as kinds

MAX_BUCKETS = 2**31 - 2**16
_FEW_ROWS = 256


class Lookup(NamedTuple):
    """One categorical column's ids (a stream), as rows of the tables of one id space.

    Tables that the same ids address form a space, and are de-duplicated together.
    """

    stream: int
    space: int


class Encoder:
    """Encodes columns that have nothing left to learn. It holds no state, so threads share it.

    Attributes:
        fields: What to ask of the input.
        numbers: Where each numeric column lies in the matrix of numbers.
        number_sequences: The numeric sequence columns.
        streams: The distinct categorical columns.
        lookups: The distinct pairs of a stream and an id space.
        lookup_of: The place in `lookups` of each column that has ids.
        space_sizes: The number of rows of each id space.
    """

    def __init__(self, columns: Iterable[kinds.Column]) -> None:
        self.numbers: dict[kinds.NumericColumn, slice] = {}
        self.number_sequences: list[kinds.NumericColumn] = []
        self.lookup_of: dict[kinds.Column, int] = {}
        self.space_sizes: list[int] = []
        self._width = 0
        streams: dict[kinds.CategoricalColumn, int] = {}
        spaces: dict[object, int] = {}
        lookups: dict[Lookup, int] = {}
        for column in sorted(dict.fromkeys(columns), key=lambda c: (c.name, c.kind)):
            if (ids := kinds.ids_of(column)) is None:
                assert isinstance(column, kinds.NumericColumn)
                self._add_numeric(column)
                continue
            space = spaces.setdefault(getattr(column, "shared_name", None) or ids, len(spaces))
            self._size_space(space, column, ids.num_buckets or 0)
            lookup = Lookup(streams.setdefault(ids, len(streams)), space)
            self.lookup_of[column] = lookups.setdefault(lookup, len(lookups))
        self.streams, self.lookups = list(streams), list(lookups)
        self.readers = [IdReader(stream) for stream in self.streams]
        self._weighted = {
            i: Field(stream.weight_feature_key, "float")
            for i, stream in enumerate(self.streams)
            if isinstance(stream, kinds.WeightedColumn)
        }
        self._hashed = {
            i: reader.fields[0]
            for i, reader in enumerate(self.readers)
            if isinstance(reader.column, kinds.HashedColumn) and reader.column.dtype == "string"
        }
        self._hashed_sizes = np.array(
            [self.streams[i].num_buckets for i in self._hashed], np.uint64
        )
        self._number_fields = [number_field(column) for column in self.numbers]
        fields = self._number_fields + [number_field(column) for column in self.number_sequences]
        fields += [field for reader in self.readers for field in reader.fields]
        self.fields = tuple(dict.fromkeys([*fields, *self._weighted.values()]))

    def _add_numeric(self, column: kinds.NumericColumn) -> None:
        if column.is_sequence:
            self.number_sequences.append(column)
        else:
            self.numbers[column] = slice(self._width, self._width + column.width)
            self._width += column.width

    def _size_space(self, space: int, column: kinds.Column, size: int) -> None:
        if space == len(self.space_sizes):
            self.space_sizes.append(size)
        if self.space_sizes[space] != size:
            raise ConfigError(
                f"Column {column.name!r} has {size} ids, but shares a table of "
                f"{self.space_sizes[space]} rows. Give the columns one vocabulary."
            )

    def encode(self, records: Records) -> Rows:
        """Returns the rows that `Packer` takes.

        They are `numbers`; `ids`, which holds a row's ids stream after stream; `counts`, how many
        of them each stream has; and `weights/<stream>` and `steps/<number sequence>`.
        """
        if max(self.space_sizes, default=0) > MAX_BUCKETS:
            largest = max(self.streams, key=lambda stream: stream.num_buckets or 0)
            raise ConfigError(
                f"Column {largest.name!r} has {largest.num_buckets:,} ids, and a table holds at "
                f"most {MAX_BUCKETS:,}. Give it fewer buckets."
            )
        streams = self._read_streams(records)
        rows = {"numbers": self._read_numbers(records), **_interleave(streams, records.size)}
        for i, field in self._weighted.items():
            rows[f"weights/{i}"] = _read_weights(self.streams[i], streams[i], field, records)
        for i, column in enumerate(self.number_sequences):
            rows[f"steps/{i}"] = read_sequence(column, records)
        return rows

    def refuse_infinity(self, rows: Rows, records: Records) -> None:
        """Names the first infinite number, which would otherwise show only as a NaN loss."""
        infinite = np.isinf(rows["numbers"])
        if infinite.any():
            row, place = np.argwhere(infinite)[0]
            key = next(column.key for column, own in self.numbers.items() if place < own.stop)
            raise DataError(
                f"{records.where(int(row))}: the number {key!r} is not finite in float32. Mend "
                "it, or leave it blank."
            )

    @np.errstate(over="ignore")
    def _read_numbers(self, records: Records) -> np.ndarray:
        together = _together(records, self._number_fields, pa.DoubleArray)
        if together is not None and not together.null_count and self._width == len(self.numbers):
            return buffers.numbers(together).reshape(-1, records.size).T.astype(np.float32, "C")
        numbers = np.empty((records.size, self._width), np.float32)
        for column, place in self.numbers.items():
            numbers[:, place] = read_numbers(column, records)
        return numbers

    def _read_streams(self, records: Records) -> list[Ragged]:
        read = {}
        if (words := _together(records, list(self._hashed.values()), pa.BinaryArray)) is not None:
            ids = hash_buckets(words, self._hashed_sizes.repeat(records.size))
            offsets = values.one_each(records.size)
            read = {
                i: Ragged(own, offsets)
                for i, own in zip(self._hashed, ids.reshape(-1, records.size), strict=True)
            }
        return [
            read[i] if i in read else reader.read(records) for i, reader in enumerate(self.readers)
        ]

    def blank(self) -> Rows:
        """Returns two rows with no ids, and zeros for numbers. They serve to trace a model."""
        ids, numbers = (Ragged(np.zeros(0, kind), np.zeros(3, np.int64)) for kind in "if")
        return {
            "numbers": np.zeros((2, self._width), np.float32),
            "ids": ids,
            "counts": np.zeros((2, len(self.streams)), np.uint8),
            **{f"weights/{i}": numbers for i in self._weighted},
            **{f"steps/{i}": numbers for i in range(len(self.number_sequences))},
        }

    def ids(self, records: Records) -> dict[str, list[list[int]]]:
        """Returns the ids of each example, by the name of their categorical column."""
        named = {}
        for stream, reader in zip(self.streams, self.readers, strict=True):
            ids = reader.read(records)
            ids = values.keep(ids, ids.values != MISSING)
            named[stream.name] = [row.tolist() for row in np.split(ids.values, ids.offsets[1:-1])]
        return named


def check_columns(columns: object, argument: str = "feature_columns") -> tuple[kinds.Column, ...]:
    """Returns a user's collection of columns as a tuple, each column once."""
    if isinstance(columns, str | dict) or not isinstance(columns, Iterable):
        raise ConfigError(f"`{argument}` must be a list of columns, not {columns!r:.200}.")
    listed = tuple(columns)
    for column in listed:
        if not isinstance(column, kinds.Column):
            hint = " Unpack it with `*`." if isinstance(column, list) else ""
            raise ConfigError(
                f"`{argument}` holds {column!r:.200}, which is not a column of "
                f"`estimators.feature_column`.{hint}"
            )
    return tuple(dict.fromkeys(listed))


def check_distinct_names(columns: Iterable[kinds.Column]) -> None:
    for name, times in collections.Counter(column.name for column in columns).items():
        if times > 1:
            raise ConfigError(
                f"{times} different columns are named {name!r}, and a name orders the inputs and "
                "names the variables. Keep one of them."
            )


def _together(records: Records, fields: list[Field], kind: type) -> pa.Array | None:
    """Joins fields of one type end to end, if the rows are so few that calls cost the most."""
    arrays = [records.columns[field] for field in fields] if 0 < records.size <= _FEW_ROWS else []
    return pa.concat_arrays(arrays) if set(map(type, arrays)) == {kind} else None


def _interleave(streams: list[Ragged], size: int) -> Rows:
    singles = values.one_each(size)
    if all(stream.offsets is singles for stream in streams):
        by_row = np.array([stream.values for stream in streams], np.int32).T.ravel()
        counts = np.ones((size, len(streams)), np.uint8)
        return {"ids": Ragged(by_row, singles * len(streams)), "counts": counts}
    lengths = np.stack([stream.lengths for stream in streams], axis=1)
    flat = np.concatenate([stream.values for stream in streams])
    totals = lengths.sum(axis=0)
    by_row = _by_row(flat, lengths, np.cumsum(totals) - totals)
    ids = Ragged.from_lengths(by_row, lengths.sum(axis=1))
    return {"ids": ids, "counts": lengths.astype(np.min_scalar_type(lengths.max(initial=0)))}


@array_kernel
def _by_row(by_stream: np.ndarray, lengths: np.ndarray, cursors: np.ndarray) -> np.ndarray:
    by_row = np.empty(len(by_stream), np.int32)
    filled = 0
    for row in range(lengths.shape[0]):
        for stream in range(lengths.shape[1]):
            for _ in range(lengths[row, stream]):
                by_row[filled] = by_stream[cursors[stream]]
                cursors[stream] += 1
                filled += 1
    return by_row


def _read_weights(column: kinds.Column, ids: Ragged, field: Field, records: Records) -> Ragged:
    """Returns a weight for each id that is not `MISSING`, matched by place in the row."""
    given, offsets = values.flatten(records.columns[field])
    weights = np.append(buffers.numbers(given), np.nan).astype(np.float32)
    rows = np.repeat(np.arange(len(ids)), ids.lengths)
    places = np.arange(len(rows)) - ids.offsets[rows] + offsets[rows]
    matched = weights[np.where(places < offsets[rows + 1], places, -1)]
    wrong = np.zeros(len(ids), bool)
    wrong[rows[(ids.values != MISSING) & ~np.isfinite(matched)]] = True
    weight_rows = np.repeat(np.arange(len(ids)), np.diff(offsets))
    spare = np.arange(len(weight_rows)) - offsets[weight_rows] >= ids.lengths[weight_rows]
    wrong[weight_rows[spare & (np.nan_to_num(weights[:-1]) != 0)]] = True
    if wrong.any():
        row = int(wrong.argmax())
        raise DataError(
            f"{records.where(row)}: column {column.name!r} has {ids.lengths[row]} values, but "
            f"{field.key!r} is {weights[offsets[row] : offsets[row + 1]].tolist()!r:.200}. "
            "Give each value one finite weight."
        )
    return Ragged(matched, ids.offsets)
