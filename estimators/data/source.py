"""Opens what a `Dataset` names as a list of parts."""

import dataclasses
import functools
import hashlib
import os
import warnings
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from estimators.data import paths
from estimators.data.csv_file import open_csv
from estimators.data.memory_table import MemoryTable
from estimators.data.parts import Part, Settings, Spill
from estimators.data.streams import Stream, is_tfrecord, streams_of
from estimators.data.tfrecord_file import TFRecordFile
from estimators.errors import DataError

_DIGEST_BLOCKS, _DIGEST_BLOCK_BYTES = 64, 1 << 16


@dataclasses.dataclass(eq=False)
class Source:
    """Parts, with what has been learned of them. It is replaced when one of its files changes."""

    parts: Sequence[Part]
    files: Sequence[Path] = ()

    @functools.cached_property
    def digest(self) -> str:
        """Identifies the content, by its size and an even sample of it."""
        digests = [part.digest() for part in self.parts if isinstance(part, MemoryTable)]
        return hashlib.sha256(b"".join([*digests, *map(_digest, self.files)])).hexdigest()

    @property
    def name(self) -> str:
        more = f" and {len(self.files) - 1} more files" if len(self.files) > 1 else ""
        return self.parts[0].name + more


# Datasets over the same files, such as the two sides of a split, share an index and a spill.
_open_sources: weakref.WeakValueDictionary[Any, Source] = weakref.WeakValueDictionary()


def is_paths(source: Any) -> bool:
    items = source if isinstance(source, list | tuple) else [source]
    return all(isinstance(item, str | os.PathLike) for item in items)


def open_table(table: Any, settings: Settings) -> Source:
    part = MemoryTable(table, settings)
    if not part.estimated_rows():
        raise DataError("The table has no rows.")
    return Source([part])


def open_files(source: Any, settings: Settings) -> Source:
    files = paths.find(source if isinstance(source, list | tuple) else [source])
    stats = [((file, file.absolute()), file.stat()) for file in files]
    key = (settings, *((file, s.st_size, s.st_mtime_ns, s.st_ino) for file, s in stats))
    opened = _open_sources.get(key)
    if opened is None:
        opened = _open_sources[key] = Source(_open_parts(files, settings), files)
    return opened


def _open_parts(files: Sequence[Path], settings: Settings) -> list[Part]:
    spill = Spill()
    parts, empty = [], []
    for file in files:
        found = [part for stream in streams_of(file) for part in _open(stream, settings, spill)]
        parts += found
        if not found:
            empty.append(str(file))
    listed = ", ".join(empty[:3]) + (f" and {len(empty) - 3} more" if len(empty) > 3 else "")
    if not parts:
        raise DataError(f"{listed} {'is' if len(empty) == 1 else 'are'} empty: there are no rows.")
    if empty:
        warnings.warn(f"Some files are empty: {listed}.", stacklevel=2)
    return parts


def _open(stream: Stream, settings: Settings, spill: Spill) -> Sequence[Part]:
    head, _ = stream.head(64)
    if not head:
        return []
    match settings.format or _detect_format(head, stream):
        case "tfrecord":
            return [TFRecordFile(stream, settings, spill)]
        case "parquet":
            if stream.compression:
                raise DataError(f"{stream.name} is Parquet inside {stream.compression}. Unpack it.")
            from estimators.data.parquet_file import open_parquet

            return open_parquet(stream.path, settings, spill)
    return open_csv(stream, settings, spill)


def _detect_format(head: bytes, stream: Stream) -> str:
    # Parquet's magic word is followed by binary data, where a header's would be by text.
    if head.startswith(b"PAR1") and any(byte < 9 or 13 < byte < 32 for byte in head[4:8]):
        return "parquet"
    named = "tfrecord" in stream.path.name.lower() and 0 in head[:8]
    return "tfrecord" if named or is_tfrecord(head) else "csv"


def _digest(path: Path) -> bytes:
    size, stream = path.stat().st_size, Stream(path)
    block = min(size, _DIGEST_BLOCK_BYTES)
    digest = hashlib.sha256(str(size).encode())
    count = min(_DIGEST_BLOCKS, size // _DIGEST_BLOCK_BYTES + 1)
    for k in range(count + 1):
        digest.update(stream.read((size - block) * k // count, block))
    return digest.digest()
