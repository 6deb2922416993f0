"""Opens the source of a `Dataset` as a list of fragments."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np
import pyarrow as pa

from estimators import registry
from estimators.data import arrays, buffers, partitions, paths, structs
from estimators.data.arguments import FileOptions
from estimators.data.convert import Style, simplify
from estimators.data.formats.arrow import Arrow
from estimators.data.formats.base import Format, IndexedFormat
from estimators.data.formats.csv import Csv
from estimators.data.formats.json_lines import JsonLines
from estimators.data.formats.parquet import Parquet
from estimators.data.formats.streams import Stream, streams_of
from estimators.data.formats.temp_store import TempStore, columns_of, simplified
from estimators.data.formats.tfrecord import TFRecord
from estimators.data.fragments import Fragment, Keys, Load, matching_names
from estimators.errors import DataError
from estimators.files import AnyPath, RemotePath, in_parallel

_DIGEST_SAMPLES = 64
_DIGEST_SAMPLE_BYTES = 1 << 16
_TABLE_DIGEST_BYTES = 1 << 19
# Reading more would delay the start. A change to this would keep stored runs from resuming.
_CHECKSUM_BYTES = 256 << 20


@dataclasses.dataclass(eq=False)
class OpenedSource:
    """The fragments of a source, with their indexes. It is replaced when a file changes.

    Attributes:
        derived: What took a pass over the rows to find, such as the rows that a filter keeps.
    """

    fragments: Sequence[Fragment]
    files: Sequence[AnyPath] = ()
    derived: dict[Any, Any] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def digest(self) -> str:
        """Identifies the content, by its size and an even sample of it."""
        digests = [own.digest() for own in self.fragments if isinstance(own, MemoryTable)]
        return hashlib.sha256(b"".join([*digests, *map(_digest, self.files)])).hexdigest()

    @functools.cached_property
    def checksum(self) -> str:
        """Covers the first bytes of the files that are too large for `digest` to see whole."""
        checksum = 0
        left = _CHECKSUM_BYTES
        for stream in map(Stream, self.files):
            if stream.size > _DIGEST_SAMPLES * _DIGEST_SAMPLE_BYTES and not stream.is_remote:
                size = min(stream.size, left)
                left -= size
                for start in range(0, size, 1 << 18):
                    data = stream.read(start, min(1 << 18, size - start))
                    checksum = google_crc32c.extend(checksum, data)
        return f"{checksum:08x}" if left < _CHECKSUM_BYTES else ""

    @functools.cached_property
    def partitions_checksum(self) -> str:
        """Covers the fields in the names of folders, if there are any."""
        found = [dict(own.partition) for own in self.fragments if own.partition]
        return f"{google_crc32c.value(repr(found).encode()):08x}" if found else ""

    @property
    def name(self) -> str:
        more = f" and {len(self.files) - 1} more files" if len(self.files) > 1 else ""
        return self.fragments[0].name + more


# Datasets over the same files, such as the two sides of a split, share indexes and temporary space.
_opened: weakref.WeakValueDictionary[Any, OpenedSource] = weakref.WeakValueDictionary()


def open_files(
    source: Any, options: FileOptions, choose: Callable[[list[AnyPath]], list[AnyPath]] = list
) -> OpenedSource:
    """Opens those of a source's files that `choose` picks by their paths."""
    files = choose(paths.find(source, options.format))
    stats = [((file, file.absolute()), file.stat()) for file in files]
    # A forked process must not share the offset in a temporary file with its parent.
    key = (os.getpid(), options, *((f, s.st_size, s.st_mtime_ns, s.st_ino) for f, s in stats))
    return _opened.get(key) or _opened.setdefault(key, _open(files, options))


def _open(files: Sequence[AnyPath], options: FileOptions) -> OpenedSource:
    store = TempStore()
    each = in_parallel if any(isinstance(file, RemotePath) for file in files) else map
    found = list(each(lambda file: _open_file(file, options, store), files))
    empty = [str(file) for file, fragments in zip(files, found, strict=True) if not fragments]
    listed = ", ".join(empty[:3]) + (f" and {len(empty) - 3} more" if len(empty) > 3 else "")
    if not any(found):
        raise DataError(f"{listed} {'is' if len(empty) == 1 else 'are'} empty: there are no rows.")
    if empty:
        warnings.warn(f"Some files are empty: {listed}.", stacklevel=2)
    return OpenedSource([fragment for fragments in found for fragment in fragments], files)


def _digest(path: AnyPath) -> bytes:
    if isinstance(path, RemotePath):
        return path.stat().st_ino.encode()  # The store's own tag covers every byte, at no cost.
    size = path.stat().st_size
    sample = min(size, _DIGEST_SAMPLE_BYTES)
    digest = hashlib.sha256(str(size).encode())
    count = min(_DIGEST_SAMPLES, size // _DIGEST_SAMPLE_BYTES + 1)
    for k in range(count + 1):
        digest.update(Stream(path).read((size - sample) * k // count, sample))
    return digest.digest()


def _open_file(path: AnyPath, options: FileOptions, store: TempStore) -> list[Fragment]:
    """Returns the fragments of a file, or of all the files in a zip archive."""
    fragments: list[Fragment] = []
    for stream in streams_of(path):
        head, _ = stream.head(1024)
        if not head:
            continue
        name = Path(stream.member or path).name
        form = _format(name, head, options)
        if isinstance(form, IndexedFormat):
            fragments += form.fragments(stream, options, store)
        else:
            fragments += _copy(form, stream, options, store)
    if partition := partitions.of_file(path):
        for fragment in fragments:
            fragment.partition = {
                key: own for key, own in partition.items() if not matching_names(key, fragment.keys)
            }
    return fragments


def _format(name: str, head: bytes, options: FileOptions) -> Format:
    if options.format:
        return registry.find("format", options.format)()

    def candidates() -> Iterator[type[Format]]:
        # Content counts for more than a name. Looking for plug-ins takes time, so they come last.
        yield from (Parquet, TFRecord, Arrow)
        if not (options.names or options.delimiter):
            yield JsonLines
        yield Csv
        plugins = registry.registered("format").values()
        yield from itertools.filterfalse(registry.is_built_in, plugins)

    return next((form() for form in candidates() if form().recognizes(name, head)), Csv())


def _copy(
    form: Format, stream: Stream, options: FileOptions, store: TempStore
) -> Iterator[Fragment]:
    """Reads a whole file into the store. Each run of batches with one schema is a fragment."""
    first_row = 0
    for _, batches in itertools.groupby(_read(form, stream), lambda batch: batch.schema):
        fragment = _StoredBatches(stream.name, first_row, batches, options, store)
        first_row += fragment.rows
        yield fragment


def _read(form: Format, stream: Stream) -> Iterator[pa.RecordBatch]:
    try:
        with stream.open() as file:
            for batch in form.read(file):
                if not isinstance(batch, pa.RecordBatch):
                    raise TypeError(f"`read` gave a {type(batch).__name__}, not a RecordBatch")
                if len(batch):
                    yield simplified(structs.flatten(batch))
    except Exception as error:
        raise DataError(
            f"{stream.name} cannot be read as {type(form).__name__}: {error}"
        ) from error
    finally:
        stream.check_unchanged()


class _StoredBatches(Fragment):
    """What a format with no index has read, kept in temporary space."""

    def __init__(
        self,
        name: str,
        first_row: int,
        batches: Iterator[pa.RecordBatch],
        options: FileOptions,
        store: TempStore,
    ) -> None:
        self.options = options
        first = next(batches)
        self.name = name
        self.schema = first.schema
        self.keys = first.schema.names
        self.row_bytes = max(8 * first.num_columns, first.nbytes / len(first))
        self.first_row = first_row
        self._store = store
        self._places = store.put_batches(itertools.chain([first], batches), self.chunk_rows)
        self.rows = int(self.counts().sum())

    def counts(self, *, shuffling: bool = False) -> np.ndarray:
        return self._places[:, 2]

    def locate(self, number: int, keys: Keys) -> Load:
        return functools.partial(self._store.get_batch, self._places[number])

    def decode(
        self, chunks: Sequence[pa.RecordBatch], rows: int, keys: Keys
    ) -> Mapping[str, pa.Array]:
        return columns_of([chunk.select(keys) for chunk in chunks])


def _nbytes(column: Any) -> int:
    try:
        return getattr(column, "nbytes", 0)
    except pa.ArrowTypeError:  # Arrow 21 cannot measure the part of a `string_view` that is in use.
        return column.get_total_buffer_size()


class MemoryTable(Fragment):
    """A table whose columns are converted to Arrow when they are first used."""

    name = "The table"
    schema = "memory"

    def __init__(self, table: Any, options: FileOptions) -> None:
        self.options = options
        self._values = {str(key): value for key, value in arrays.as_columns(table).items()}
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
        width = sum(map(_nbytes, self._values.values()))
        self.row_bytes = max(8 * len(sizes), width / self.rows)
        self._paths = structs.paths(pa.field(key, self._struct_type(key)) for key in self._values)
        self.keys = list(self._paths)

    def _struct_type(self, key: str) -> pa.DataType:
        """Returns the type of a column that holds structs. Any other need not be converted yet."""
        with contextlib.suppress(DataError):
            if structs.may_hold_structs(self._values[key]):
                return self._column(key).type
        return pa.null()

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
        column = self._values[self._paths[key][0]]
        return Style(plain=arrays.is_plain(column), decimal=self.options.decimal)

    def where(self, row: int) -> str:
        return f"row {row}"

    def locate(self, number: int, keys: Keys) -> Load:
        return lambda: number * self.chunk_rows

    def decode(self, chunks: Sequence[int], rows: int, keys: Keys) -> Mapping[str, pa.Array]:
        # A chunk is the number of its first row. Consecutive ones need only one slice.
        consecutive = chunks[-1] - chunks[0] == (len(chunks) - 1) * self.chunk_rows
        slices = [(chunks[0], rows)] if consecutive else [(at, self.chunk_rows) for at in chunks]

        def read(path: structs.Path) -> pa.Array:
            parts = [simplify(self._column(path[0]).slice(*own)) for own in slices]
            return structs.descend(pa.concat_arrays(parts), path[1:])

        return {key: read(self._paths[key]) for key in keys}

    def digest(self) -> bytes:
        """Hashes the keys, the size and an even sample of the rows."""
        digest = hashlib.sha256(repr((self.rows, sorted(self._values))).encode())
        stride = int(self.rows * self.row_bytes / _TABLE_DIGEST_BYTES) + 1
        sample = buffers.wrap(np.arange(0, self.rows, stride))
        for key in sorted(self._values):
            # A column that cannot be read is no part of the input.
            with contextlib.suppress(ValueError, OverflowError, pa.ArrowException):
                digest.update(repr(self._column(key).take(sample).to_pylist()).encode())
        return digest.digest()
