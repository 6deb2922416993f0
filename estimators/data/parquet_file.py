"""Reads Parquet files, a row group at a time."""

import collections
import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from estimators.data.convert import simplify
from estimators.data.parts import Keys, Load, Part, Settings, Span, Spill, even_counts, loaded
from estimators.errors import DataError

# Arrow needs some three times a read's size while it decodes. Smaller reads are slower, which
# matters little when unpacking, since that is done once for all epochs.
_READ_BYTES, _UNPACK_BYTES = 8 << 20, 4 << 20
_BYTES_BY_DICTIONARY, _MANY_ROWS = 8, 20_000


def open_parquet(path: Path, settings: Settings, spill: Spill) -> list["RowGroup"]:
    with _reporting_damage(path), pq.ParquetFile(path) as file:
        groups, first, schema = [], 0, file.schema_arrow
        for number in range(file.num_row_groups):
            if rows := file.metadata.row_group(number).num_rows:
                groups.append(RowGroup(path, file.metadata, schema, number, first, settings, spill))
                first += rows
        return groups


@contextlib.contextmanager
def _reporting_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise DataError(f"{path}: the Parquet file is cut off or damaged ({error}).") from None


class RowGroup(Part):
    """A row group can only be read from its start, so shuffling unpacks the fields in use."""

    def __init__(
        self,
        path: Path,
        metadata: pq.FileMetaData,
        schema: pa.Schema,
        number: int,
        first: int,
        settings: Settings,
        spill: Spill,
    ) -> None:
        super().__init__(settings)
        self.name, self.layout = str(path), schema
        self._path, self._metadata, self._number, self._first = path, metadata, number, first
        self._names, self._spill, self._lock = schema.names, spill, threading.Lock()
        self._places: dict[Keys, np.ndarray] = {}
        group = metadata.row_group(number)
        self._rows = group.num_rows
        columns = [group.column(i) for i in range(group.num_columns)]
        values = sum(column.num_values for column in columns)
        self.row_bytes = max(8 * values, group.total_byte_size) / self._rows
        # A writer goes on without its dictionary once that is large, which shows in the size.
        self._coded = frozenset(
            column.path_in_schema
            for column in columns
            if column.physical_type == "BYTE_ARRAY"
            and column.has_dictionary_page
            and column.total_uncompressed_size < _BYTES_BY_DICTIONARY * column.num_values
        )

    def keys(self) -> list[str]:
        return self._names

    def estimated_rows(self) -> int:
        return self._rows

    def counts(self, *, shuffling: bool = False) -> np.ndarray:
        return even_counts(self._rows, self.piece_rows)

    def where(self, row: int) -> str:
        return f"{self.name}, row {self._first + row}"

    def walk(self, keys: Keys, together: int) -> Iterator[tuple[int, Callable[[], Load]]]:
        at_once = self._rows_in(_READ_BYTES, together * self.piece_rows)
        # Each task hashes a whole dictionary, which pays only if it has many rows.
        coded = self._coded.intersection(keys) if together * self.piece_rows >= _MANY_ROWS else ()
        reads = _Reads(self._batches(keys, at_once, sorted(coded)))
        for first in range(0, self._rows, at_once):
            read, rows = reads.add(), min(at_once, self._rows - first)
            for start in range(0, rows, self.piece_rows):
                span = Span(read, start, min(self.piece_rows, rows - start))
                yield span.size, loaded(span)

    def locate(self, number: int, keys: Keys) -> Load:
        if self._rows <= self.piece_rows:
            return lambda: next(self._batches(keys, self._rows))
        return functools.partial(self._unpack, number, keys)

    def decode(
        self, pieces: Sequence[pa.RecordBatch], rows: int, keys: Keys
    ) -> Mapping[str, pa.Array]:
        if len(pieces) > 1 and keys:
            pieces = [pa.concat_batches([_plain(piece) for piece in pieces])]
        return dict(zip(pieces[0].schema.names, pieces[0].columns, strict=True))

    def _rows_in(self, size: int, multiple: int) -> int:
        """Returns how many rows to read at once, for about `size` bytes."""
        return multiple * max(int(size / (multiple * max(self.row_bytes, 8))), 1)

    def _batches(
        self, keys: Keys, at_once: int, dictionaries: Sequence[str] = ()
    ) -> Iterator[pa.RecordBatch]:
        with (
            _reporting_damage(self._path),
            pq.ParquetFile(
                self._path,
                metadata=self._metadata,
                read_dictionary=dictionaries,
                buffer_size=1 << 16,
                pre_buffer=False,
                page_checksum_verification=True,
            ) as file,
        ):
            left, threads = self._rows, at_once < self._rows and pa.cpu_count() > 2
            for batch in file.iter_batches(at_once, [self._number], list(keys), threads):
                if len(batch) != min(left, at_once):
                    break
                left -= len(batch)
                yield batch
            if left:
                raise OSError(f"row group {self._number} does not have the rows that it declares")

    def _unpack(self, number: int, keys: Keys) -> pa.RecordBatch:
        with self._lock:
            if keys not in self._places:
                size = self.piece_rows
                batches = map(_plain, self._batches(keys, self._rows_in(_UNPACK_BYTES, size)))
                pieces = (own.slice(at, size) for own in batches for at in range(0, len(own), size))
                self._places[keys] = np.array([self._spill.put(_pack(piece)) for piece in pieces])
        packed = self._spill.get(*self._places[keys][number].tolist())
        return pa.ipc.open_stream(packed).read_next_batch()


class _Reads:
    """The successive reads of one row group. Each is made by the first thread that needs it."""

    def __init__(self, batches: Iterator[pa.RecordBatch]) -> None:
        self._batches, self._lock = batches, threading.Lock()
        self._waiting: collections.deque[Future] = collections.deque()

    def add(self) -> Callable[[int, int], pa.RecordBatch]:
        """Returns a function that gives slices of the next read, which lives as long as it does."""
        self._waiting.append(future := Future[pa.RecordBatch]())
        return functools.partial(self._slice, future)

    def _slice(self, future: Future, start: int, size: int) -> pa.RecordBatch:
        with self._lock:
            while not future.done():
                first = self._waiting.popleft()
                try:
                    first.set_result(next(self._batches))
                except Exception as error:
                    first.set_exception(error)
                    self._batches = map(Future.result, itertools.repeat(first))
        return future.result().slice(start, size)


def _plain(batch: pa.RecordBatch) -> pa.RecordBatch:
    columns = [simplify(column) for column in batch.columns]
    return pa.record_batch(columns, batch.schema.names) if columns else batch


def _pack(piece: pa.RecordBatch) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, piece.schema) as writer:
        writer.write_batch(piece)
    return sink.getvalue()
