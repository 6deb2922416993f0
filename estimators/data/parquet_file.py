"""Reads Parquet files, a row group at a time."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from estimators.data.convert import simplify
from estimators.data.parts import Keys, Load, Part, Settings, Spill, even_counts, walk_forward
from estimators.errors import DataError

# Arrow needs some three times a read's size while it decodes. Smaller reads are slower, which
# matters little when unpacking, since that is done once for all epochs.
_READ_BYTES, _UNPACK_BYTES = 8 << 20, 4 << 20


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
        values = sum(group.column(i).num_values for i in range(group.num_columns))
        self.row_bytes = max(8 * values, group.total_byte_size) / self._rows

    def keys(self) -> list[str]:
        return self._names

    def estimated_rows(self) -> int:
        return self._rows

    def counts(self, *, shuffling: bool = False) -> np.ndarray:
        return even_counts(self._rows, self.piece_rows)

    def where(self, row: int) -> str:
        return f"{self.name}, row {self._first + row}"

    def walk(self, keys: Keys) -> Iterator[tuple[int, Callable[[], Load]]]:
        return walk_forward(self.counts(), self._pieces(keys))

    def locate(self, number: int, keys: Keys) -> Load:
        if self._rows <= self.piece_rows:
            return lambda: next(self._pieces(keys))
        with self._lock:
            if keys not in self._places:
                pieces = self._pieces(keys, _UNPACK_BYTES)
                self._places[keys] = np.array([self._spill.put(_pack(piece)) for piece in pieces])
        return functools.partial(self._unpack, *self._places[keys][number].tolist())

    def decode(
        self, pieces: Sequence[pa.RecordBatch], rows: int, keys: Keys
    ) -> Mapping[str, pa.Array]:
        joined = pa.concat_batches(pieces) if keys else {}
        return {key: joined[key] for key in keys}

    def _pieces(self, keys: Keys, read_bytes: int = _READ_BYTES) -> Iterator[pa.RecordBatch]:
        size = self.piece_rows
        at_once = size * max(int(read_bytes / (size * max(self.row_bytes, 8))), 1)
        with (
            _reporting_damage(self._path),
            pq.ParquetFile(
                self._path,
                metadata=self._metadata,
                buffer_size=1 << 16,
                pre_buffer=False,
                page_checksum_verification=True,
            ) as file,
        ):
            left = self._rows
            for batch in file.iter_batches(
                at_once, [self._number], list(keys), use_threads=pa.cpu_count() > 2
            ):
                if len(batch) != min(left, at_once):
                    break
                left -= len(batch)
                plain = pa.record_batch({key: simplify(batch[key]) for key in keys})
                for start in range(0, len(batch), size):
                    yield plain.slice(start, size)
            if left:
                raise OSError(f"row group {self._number} does not have the rows that it declares")

    def _unpack(self, offset: int, size: int) -> pa.RecordBatch:
        return pa.ipc.open_stream(self._spill.get(offset, size)).read_next_batch()


def _pack(piece: pa.RecordBatch) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, piece.schema) as writer:
        writer.write_batch(piece)
    return sink.getvalue()
