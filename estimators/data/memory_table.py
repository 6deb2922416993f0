"""Reads a frame, or a mapping of arrays, as a source."""

import contextlib
import hashlib
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from estimators.data import arrays, buffers
from estimators.data.arguments import FileOptions
from estimators.data.convert import Style, simplify
from estimators.data.fragments import Fragment, Keys, Load
from estimators.errors import DataError

_DIGEST_BYTES = 1 << 19


class MemoryTable(Fragment):
    """A table whose columns are converted to Arrow when they are first used."""

    name = "The table"
    schema = "memory"

    def __init__(self, table: Any, options: FileOptions) -> None:
        self.options = options
        self._values = {str(key): value for key, value in arrays.as_columns(table).items()}
        self.keys = list(self._values)
        self._columns: dict[str, pa.Array] = {}
        self._lock = threading.Lock()
        self.sparse = frozenset(
            key for key, value in self._values.items() if arrays.is_sparse(value)
        )
        sizes = {key: self._size(key) for key in self._values}
        self.rows = next(iter(sizes.values()), 0)
        for key, size in sizes.items():
            if size != self.rows:
                raise DataError(
                    f"Every column needs the same number of rows, but {next(iter(sizes))!r} "
                    f"has {self.rows} and {key!r} has {size}."
                )
        if not self.rows:
            raise DataError("The table has no rows.")
        width = sum(getattr(value, "nbytes", 0) for value in self._values.values())
        self.row_bytes = max(8 * len(sizes), width / self.rows)

    def _size(self, key: str) -> int:
        value = self._values[key]
        sized = isinstance(value, list) or not arrays.is_plain(value)
        return len(value if sized else self._column(key))

    def _column(self, key: str) -> pa.Array:
        with self._lock:
            if key not in self._columns:
                self._columns[key] = arrays.to_arrow(self._values[key], f"the column {key!r}")
            return self._columns[key]

    def style(self, key: str) -> Style:
        return Style(plain=arrays.is_plain(self._values[key]), decimal=self.options.decimal)

    def where(self, row: int) -> str:
        return f"row {row}"

    def locate(self, number: int, keys: Keys) -> Load:
        return lambda: number * self.chunk_rows

    def decode(self, chunks: Sequence[int], rows: int, keys: Keys) -> Mapping[str, pa.Array]:
        # A chunk is the number of its first row. Consecutive ones need only one slice.
        consecutive = chunks[-1] - chunks[0] == (len(chunks) - 1) * self.chunk_rows
        slices = [(chunks[0], rows)] if consecutive else [(at, self.chunk_rows) for at in chunks]
        columns = {key: self._column(key) for key in keys}
        return {
            key: pa.concat_arrays([simplify(column.slice(*own)) for own in slices])
            for key, column in columns.items()
        }

    def digest(self) -> bytes:
        """Hashes the keys, the size and an even sample of the rows."""
        digest = hashlib.sha256(repr((self.rows, sorted(self._values))).encode())
        stride = int(self.rows * self.row_bytes / _DIGEST_BYTES) + 1
        sample = buffers.wrap(np.arange(0, self.rows, stride))
        for key in sorted(self._values):
            # A column that cannot be read is no part of the input.
            with contextlib.suppress(ValueError, OverflowError, pa.ArrowException):
                digest.update(repr(self._column(key).take(sample).to_pylist()).encode())
        return digest.digest()
