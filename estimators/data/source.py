"""Opens what a `Dataset` names as a list of fragments."""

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
from estimators.data.formats.opening import open_file
from estimators.data.formats.streams import Stream
from estimators.data.fragments import FileOptions, Fragment, TempStore
from estimators.data.memory_table import MemoryTable
from estimators.errors import DataError

_DIGEST_BLOCKS, _DIGEST_BLOCK_BYTES = 64, 1 << 16


@dataclasses.dataclass(eq=False)
class OpenedSource:
    """Parts, with what has been learned of them. It is replaced when one of its files changes."""

    fragments: Sequence[Fragment]
    files: Sequence[Path] = ()

    @functools.cached_property
    def digest(self) -> str:
        """Identifies the content, by its size and an even sample of it."""
        digests = [
            fragment.digest() for fragment in self.fragments if isinstance(fragment, MemoryTable)
        ]
        return hashlib.sha256(b"".join([*digests, *map(_digest, self.files)])).hexdigest()

    @property
    def name(self) -> str:
        more = f" and {len(self.files) - 1} more files" if len(self.files) > 1 else ""
        return self.fragments[0].name + more


# Datasets over the same files, such as the two sides of a split, share an index and a store.
_open_sources: weakref.WeakValueDictionary[Any, OpenedSource] = weakref.WeakValueDictionary()


def is_paths(source: Any) -> bool:
    items = source if isinstance(source, list | tuple) else [source]
    return all(isinstance(item, str | os.PathLike) for item in items)


def open_table(table: Any, settings: FileOptions) -> OpenedSource:
    fragment = MemoryTable(table, settings)
    if not fragment.estimated_rows():
        raise DataError("The table has no rows.")
    return OpenedSource([fragment])


def open_files(source: Any, settings: FileOptions) -> OpenedSource:
    files = paths.find(source if isinstance(source, list | tuple) else [source])
    stats = [((file, file.absolute()), file.stat()) for file in files]
    # A forked process must not share the offset in a temporary file with its parent.
    key = (
        os.getpid(),
        settings,
        *((file, s.st_size, s.st_mtime_ns, s.st_ino) for file, s in stats),
    )
    opened = _open_sources.get(key)
    if opened is None:
        opened = _open_sources[key] = OpenedSource(_open_fragments(files, settings), files)
    return opened


def _open_fragments(files: Sequence[Path], settings: FileOptions) -> list[Fragment]:
    store = TempStore()
    fragments, empty = [], []
    for file in files:
        found = open_file(file, settings, store)
        fragments += found
        if not found:
            empty.append(str(file))
    listed = ", ".join(empty[:3]) + (f" and {len(empty) - 3} more" if len(empty) > 3 else "")
    if not fragments:
        raise DataError(f"{listed} {'is' if len(empty) == 1 else 'are'} empty: there are no rows.")
    if empty:
        warnings.warn(f"Some files are empty: {listed}.", stacklevel=2)
    return fragments


def _digest(path: Path) -> bytes:
    size, stream = path.stat().st_size, Stream(path)
    block = min(size, _DIGEST_BLOCK_BYTES)
    digest = hashlib.sha256(str(size).encode())
    count = min(_DIGEST_BLOCKS, size // _DIGEST_BLOCK_BYTES + 1)
    for k in range(count + 1):
        digest.update(stream.read((size - block) * k // count, block))
    return digest.digest()
