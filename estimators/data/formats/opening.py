"""Chooses the format of a file, and opens the file with it."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from estimators import registry
from estimators.data.arguments import FileOptions
from estimators.data.formats.base import Format, IndexedFormat
from estimators.data.formats.csv import Csv
from estimators.data.formats.parquet import Parquet
from estimators.data.formats.streams import Stream, streams_of
from estimators.data.formats.temp_store import TempStore, columns_of
from estimators.data.formats.tfrecord import TFRecord
from estimators.data.fragments import Fragment, Keys, Load
from estimators.errors import DataError


def open_file(path: Path, options: FileOptions, store: TempStore) -> list[Fragment]:
    """Returns the fragments of a file, or of all the files in a zip archive."""
    fragments: list[Fragment] = []
    for stream in streams_of(path):
        head, _ = stream.head(1024)
        if not head:
            continue
        name = Path(stream.member or path).name
        form = registry.find("format", options.format)() if options.format else _detect(name, head)
        if isinstance(form, IndexedFormat):
            fragments += form.fragments(stream, options, store)
        else:
            fragments += _copy(form, stream, options, store)
    return fragments


def _detect(name: str, head: bytes) -> Format:
    def candidates() -> Iterator[type[Format]]:
        # Content counts for more than a name. Looking for plug-ins takes time, so they come last.
        yield from (Parquet, TFRecord, Csv)
        yield from registry.registered("format").values()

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
                    yield batch
    except Exception as error:
        raise DataError(
            f"{stream.name} cannot be read as {type(form).__name__}: {error}"
        ) from error


class _StoredBatches(Fragment):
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
