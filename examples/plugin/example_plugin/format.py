"""Labeled tab-separated values, a format of web servers' logs."""

import itertools
from collections.abc import Iterator
from typing import BinaryIO

import pyarrow as pa
from estimators.plugins import Format, register


@register("format", "ltsv")
class Ltsv(Format):
    """A line for each example, with tabs between its `key:value` pairs."""

    def recognizes(self, name: str, head: bytes) -> bool:
        return ".ltsv" in name

    def read(self, file: BinaryIO) -> Iterator[pa.RecordBatch]:
        lines = (line.decode().rstrip("\r\n") for line in file if line.strip())
        rows = (dict(pair.split(":", 1) for pair in line.split("\t")) for line in lines)
        keys: dict[str, None] = {}
        while batch := list(itertools.islice(rows, 10_000)):
            keys |= dict.fromkeys(key for row in batch for key in row)
            yield pa.RecordBatch.from_pylist(batch, pa.schema((key, pa.string()) for key in keys))
