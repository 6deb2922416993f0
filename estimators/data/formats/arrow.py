"""Reads Arrow's own files and streams. Feather is another name for those files."""

import re
from collections.abc import Iterator
from typing import BinaryIO

import pyarrow as pa

from estimators.data.formats.base import Format
from estimators.data.formats.parquet import registers_pandas_types
from estimators.registry import register

_FILE = b"ARROW1\0"
_STREAM = rb"\xff{4}...\0"


@register("format", "arrow")
class Arrow(Format):
    """Arrow IPC. Its index does not say how many rows each batch has, so it is read whole."""

    def recognizes(self, name: str, head: bytes) -> bool:
        return head.startswith(_FILE) or re.match(_STREAM, head, re.DOTALL) is not None

    def read(self, file: BinaryIO) -> Iterator[pa.RecordBatch]:
        source = file if file.seekable() else pa.BufferReader(file.read())
        reader = _open(source)
        if registers_pandas_types(reader.schema, "An Arrow file"):
            reader = _open(source)
        is_file = isinstance(reader, pa.ipc.RecordBatchFileReader)
        for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader:
            # The format has no checksums, and a damaged offset would be followed out of its buffer.
            batch.validate(full=True)
            yield batch


def _open(source: BinaryIO) -> pa.ipc.RecordBatchFileReader | pa.ipc.RecordBatchStreamReader:
    source.seek(0)
    is_file = source.read(len(_FILE)) == _FILE
    source.seek(0)
    return pa.ipc.open_file(source) if is_file else pa.ipc.open_stream(source)
