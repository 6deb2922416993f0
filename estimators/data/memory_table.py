"""Reads a frame, or a mapping of arrays, as a source."""

import contextlib
import hashlib
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from estimators.data import arrays, buffers
from estimators.data.convert import Style, simplify
from estimators.data.fragments import FileOptions, Fragment, Keys, Load, even_counts, loaded
from estimators.errors import DataError

_DIGEST_BYTES = 1 << 19


class MemoryTable(Fragment):
    name = "The table"
    layout = "memory"

    def __init__(self, table: Any, settings: FileOptions) -> None:
        super().__init__(settings)
        self._values = {str(key): value for key, value in arrays.as_columns(table).items()}
        self._columns: dict[str, pa.Array] = {}
        self._lock = threading.Lock()
        self.sparse = frozenset(
            key for key, value in self._values.items() if arrays.is_sparse(value)
        )
        sizes = {key: self._size(key) for key in self._values}
        self._rows = next(iter(sizes.values()), 0)
        for key, size in sizes.items():
            if size != self._rows:
                raise DataError(
                    f"Every column needs the same number of rows, but {next(iter(sizes))!r} "
                    f"has {self._rows} and {key!r} has {size}."
                )
        width = sum(getattr(value, "nbytes", 0) for value in self._values.values())
        self.row_bytes = max(8 * len(sizes), width / max(self._rows, 1))

    def _size(self, key: str) -> int:
        value = self._values[key]
        sized = isinstance(value, list) or not arrays.is_plain(value)
        return len(value if sized else self._column(key))

    def _column(self, key: str) -> pa.Array:
        with self._lock:
            if key not in self._columns:
                self._columns[key] = arrays.to_arrow(self._values[key], f"the column {key!r}")
            return self._columns[key]

    def keys(self) -> list[str]:
        return list(self._values)

    def style(self, key: str) -> Style:
        return Style(plain=arrays.is_plain(self._values[key]), decimal=self.settings.decimal)

    def estimated_rows(self) -> int:
        return self._rows

    def counts(self, *, shuffling: bool = False) -> np.ndarray:
        return even_counts(self._rows, self.chunk_rows)

    def where(self, row: int) -> str:
        return f"row {row}"

    def locate(self, number: int, keys: Keys) -> Load:
        for key in keys:
            self._column(key)
        return loaded(number * self.chunk_rows)

    def decode(self, chunks: Sequence[int], rows: int, keys: Keys) -> Mapping[str, pa.Array]:
        size = self.chunk_rows
        if chunks[-1] - chunks[0] == (len(chunks) - 1) * size:
            chunks, size = chunks[:1], rows
        return {
            key: pa.concat_arrays([simplify(self._columns[key].slice(at, size)) for at in chunks])
            for key in keys
        }

    def digest(self) -> bytes:
        """Hashes the keys, the size and an even sample of the rows."""
        digest = hashlib.sha256(repr((self._rows, sorted(self._values))).encode())
        stride = int(self._rows * self.row_bytes / _DIGEST_BYTES) + 1
        sample = buffers.wrap(np.arange(0, self._rows, stride))
        for key in sorted(self._values):
            # A column that cannot be read is no fragment of the input.
            with contextlib.suppress(ValueError, OverflowError, pa.ArrowException):
                digest.update(repr(self._column(key).take(sample).to_pylist()).encode())
        return digest.digest()
