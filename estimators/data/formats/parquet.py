"""Reads Parquet files, a row group at a time."""

import collections
import contextlib
import dataclasses
import functools
import importlib.util
import itertools
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np
import pyarrow as pa

from estimators.data import structs
from estimators.data.arguments import FileOptions
from estimators.data.formats.base import IndexedFormat
from estimators.data.formats.streams import UNAVAILABLE, Stream
from estimators.data.formats.temp_store import TempStore, columns_of
from estimators.data.fragments import Fragment, Keys, Load, Span
from estimators.errors import DataError
from estimators.registry import register

# Arrow needs some three times a read's size while it decodes. Smaller reads are slower, which
# matters little when unpacking, since that is done once for all epochs.
_READ_BYTES = 8 << 20
_UNPACK_BYTES = 4 << 20
_DICTIONARY_BYTES_PER_VALUE = 8
_ROWS_WORTH_A_DICTIONARY = 20_000
_PANDAS_TYPES = "pandas.core.arrays.arrow.extension_types"


@register("format", "parquet")
class Parquet(IndexedFormat):
    """Apache Parquet."""

    def recognizes(self, name: str, head: bytes) -> bool:
        # Binary data follows the magic word, where text would if it began a CSV header.
        return head.startswith(b"PAR1") and any(byte < 9 or 13 < byte < 32 for byte in head[4:8])

    def fragments(self, stream: Stream, options: FileOptions, store: TempStore) -> list["RowGroup"]:
        if stream.compression:
            raise DataError(f"{stream.name} is Parquet inside {stream.compression}. Unpack it.")
        with _open(stream) as file:
            if registers_pandas_types(file.schema_arrow, stream.name):
                return self.fragments(stream, options, store)
            groups = []
            first_row = 0
            schema = file.schema_arrow
            keys = structs.keys(schema)
            paths = structs.paths(schema)
            shared = (stream, file.metadata, schema, keys, paths, options, store)
            for number in range(file.num_row_groups):
                if rows := file.metadata.row_group(number).num_rows:
                    groups.append(RowGroup(*shared, number, first_row))
                    first_row += rows
            return groups


@contextlib.contextmanager
def _open(stream: Stream, **options: Any) -> Iterator[Any]:
    from pyarrow import parquet  # It is slow to import, and other formats do not need it.

    path = stream.name
    try:
        source = stream.source(read_ahead=False)
        # Spark's timestamps reach the year 9999, which a count of nanoseconds cannot.
        with parquet.ParquetFile(source, coerce_int96_timestamp_unit="us", **options) as file:
            yield file
    except UNAVAILABLE as error:
        raise stream.unavailable(error) from None
    except (pa.ArrowException, OSError, UnicodeError) as error:
        stream.check_unchanged()
        raise DataError(f"{path}: the Parquet file is cut off or damaged ({error}).") from None


def registers_pandas_types(schema: pa.Schema, path: str) -> bool:
    """Has pandas declare its types, if the file has any. Until then a period is a bare number."""
    names = [(field.metadata or {}).get(b"ARROW:extension:name", b"") for field in schema]
    if not any(name in (b"pandas.period", b"pandas.interval") for name in names):
        return False
    if importlib.util.find_spec("pandas") is None:
        warnings.warn(f"{path} has periods or intervals, which need pandas.", stacklevel=2)
        return False
    was_imported = _PANDAS_TYPES in sys.modules
    importlib.import_module(_PANDAS_TYPES)
    return not was_imported


def _column_name(fields: pa.Schema | pa.StructType, path: structs.Path) -> str:
    """Returns what to ask Parquet for: the path up to any list, whose parts have no fixed names."""
    kind = fields.field(path[0]).type
    return (
        f"{path[0]}.{_column_name(kind, path[1:])}"
        if path[1:] and pa.types.is_struct(kind)
        else path[0]
    )


@dataclasses.dataclass(eq=False)
class RowGroup(Fragment):
    """A row group can only be read from its start, so shuffling unpacks the fields in use."""

    stream: Stream
    metadata: Any
    schema: pa.Schema
    keys: Sequence[str]
    paths: Mapping[str, structs.Path]
    options: FileOptions
    store: TempStore
    number: int
    first_row: int

    def __post_init__(self) -> None:
        self.name = self.stream.name
        self._lock = threading.Lock()
        self._places: dict[Keys, np.ndarray] = {}
        group = self.metadata.row_group(self.number)
        self.rows = group.num_rows
        columns = [group.column(i) for i in range(group.num_columns)]
        values = sum(column.num_values for column in columns)
        self.row_bytes = max(8 * values, group.total_byte_size) / self.rows
        # A writer goes on without its dictionary once that is large, which shows in the size.
        self._with_dictionary = frozenset(
            column.path_in_schema
            for column in columns
            if column.physical_type == "BYTE_ARRAY"
            and column.has_dictionary_page
            and column.total_uncompressed_size < _DICTIONARY_BYTES_PER_VALUE * column.num_values
        )

    def walk(self, keys: Keys, together: int) -> Iterator[tuple[int, Load]]:
        task_rows = together * self.chunk_rows
        at_once = self._rows_in(_READ_BYTES, task_rows)
        # Each task hashes a whole dictionary, which pays only if it has many rows.
        coded = self._with_dictionary & set(keys) if task_rows >= _ROWS_WORTH_A_DICTIONARY else ()
        reads = _Reads(self._batches(keys, at_once, sorted(coded)))
        for first in range(0, self.rows, at_once):
            read = reads.add()
            rows = min(at_once, self.rows - first)
            for start in range(0, rows, self.chunk_rows):
                span = Span(read, start, min(self.chunk_rows, rows - start))
                yield span.size, span

    def locate(self, number: int, keys: Keys) -> Load:
        if self.rows <= self.chunk_rows:
            return lambda: next(self._batches(keys, self.rows))
        return functools.partial(self._unpack, number, keys)

    def decode(self, chunks: Sequence[Any], rows: int, keys: Keys) -> Mapping[str, pa.Array]:
        return columns_of(chunks)

    def _rows_in(self, size: int, multiple: int) -> int:
        """Returns how many rows to read at once, a `multiple` that takes about `size` bytes."""
        return multiple * max(int(size / (multiple * max(self.row_bytes, 8))), 1)

    def _batches(
        self, keys: Keys, at_once: int, dictionaries: Sequence[str] = ()
    ) -> Iterator[pa.RecordBatch]:
        with _open(
            self.stream,
            metadata=self.metadata,
            read_dictionary=dictionaries,
            buffer_size=1 << 16,
            pre_buffer=self.stream.is_remote,  # It fetches adjacent columns in one request.
            page_checksum_verification=True,
        ) as file:
            left = self.rows
            threads = at_once < self.rows and pa.cpu_count() > 2
            paths = {key: self.paths[key] for key in keys}
            columns = [_column_name(self.schema, path) for path in paths.values()]
            for batch in file.iter_batches(at_once, [self.number], columns, threads):
                if len(batch) != min(left, at_once):
                    break
                left -= len(batch)
                self.stream.check_unchanged()
                yield structs.select(batch, paths)
            if left:
                raise OSError(f"row group {self.number} does not have the rows that it declares")

    def _unpack(self, number: int, keys: Keys) -> pa.RecordBatch:
        with self._lock:
            if keys not in self._places:
                batches = self._batches(keys, self._rows_in(_UNPACK_BYTES, self.chunk_rows))
                self._places[keys] = self.store.put_batches(batches, self.chunk_rows)
        return self.store.get_batch(self._places[keys][number])


class _Reads:
    """The successive reads of one row group. Each is made by the first thread that needs it."""

    def __init__(self, batches: Iterator[pa.RecordBatch]) -> None:
        self._batches = batches
        self._lock = threading.Lock()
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
                    # The iterator is spent, so each later read has to repeat the error.
                    first.set_exception(error)
                    self._batches = map(Future.result, itertools.repeat(first))
        return future.result().slice(start, size)
