"""Temporary space, in which files that cannot be read from the middle are unpacked."""

import tempfile
import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from estimators.data import buffers
from estimators.data.convert import LIST_TYPES, simplify, unnest
from estimators.errors import DataError

_MEMORY_BYTES = 8 << 20


class TempStore:
    """Holds chunks in memory, and then in a temporary file."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_MEMORY_BYTES)  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def put(self, data: Any) -> tuple[int, int]:
        """Stores bytes, and returns their offset and size."""
        try:
            with self._lock:
                return self._file.seek(0, 2), self._file.write(data)
        except OSError as error:
            raise DataError(
                f"Unpacking the input into {tempfile.gettempdir()} failed ({error}). "
                "Point TMPDIR at a folder with more room."
            ) from None

    def get(self, offset: int, size: int) -> bytes:
        with self._lock:
            self._file.seek(offset)
            return self._file.read(size)

    def put_batches(self, batches: Iterable[pa.RecordBatch], chunk_rows: int) -> np.ndarray:
        """Stores batches in chunks, and returns the offset, size and row count of each chunk."""
        places = []
        for batch in map(simplified, batches):
            for start in range(0, len(batch), chunk_rows):
                chunk = batch.slice(start, chunk_rows)
                sink = pa.BufferOutputStream()
                with pa.ipc.new_stream(sink, chunk.schema) as writer:
                    writer.write_batch(chunk)
                places.append((*self.put(sink.getvalue()), len(chunk)))
        return np.array(places)

    def get_batch(self, place: np.ndarray) -> pa.RecordBatch:
        offset, size, _ = place.tolist()
        return pa.ipc.open_stream(self.get(offset, size)).read_next_batch()


def columns_of(batches: Sequence[pa.RecordBatch]) -> dict[str, pa.Array]:
    """Joins batches of one schema, and returns their columns by name."""
    batch = pa.concat_batches(list(map(simplified, batches))) if batches[1:] else batches[0]
    return dict(zip(batch.schema.names, batch.columns, strict=True))


def simplified(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Returns a batch without dictionaries and views, which each slice of it would store whole."""
    columns = [_simplify_within_lists(column) for column in batch.columns]
    return pa.record_batch(columns, batch.schema.names) if columns else batch


def _simplify_within_lists(array: pa.Array) -> pa.Array:
    array = simplify(array)
    if type(array.type) not in LIST_TYPES:
        return array
    offsets, values = unnest(array)
    valid = buffers.flags(array.is_valid()) if array.null_count else None
    return buffers.lists(offsets, _simplify_within_lists(values), valid)
