"""Opens the source of a `Dataset` as a list of fragments."""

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
from estimators.data.arguments import FileOptions
from estimators.data.formats.opening import open_file
from estimators.data.formats.streams import Stream
from estimators.data.formats.temp_store import TempStore
from estimators.data.fragments import Fragment
from estimators.data.memory_table import MemoryTable
from estimators.errors import DataError

_DIGEST_SAMPLES = 64
_DIGEST_SAMPLE_BYTES = 1 << 16


@dataclasses.dataclass(eq=False)
class OpenedSource:
    """The fragments of a source, with their indexes. It is replaced when a file changes."""

    fragments: Sequence[Fragment]
    files: Sequence[Path] = ()

    @functools.cached_property
    def digest(self) -> str:
        """Identifies the content, by its size and an even sample of it."""
        digests = [own.digest() for own in self.fragments if isinstance(own, MemoryTable)]
        return hashlib.sha256(b"".join([*digests, *map(_digest, self.files)])).hexdigest()

    @property
    def name(self) -> str:
        more = f" and {len(self.files) - 1} more files" if len(self.files) > 1 else ""
        return self.fragments[0].name + more


# Datasets over the same files, such as the two sides of a split, share indexes and temporary space.
_opened: weakref.WeakValueDictionary[Any, OpenedSource] = weakref.WeakValueDictionary()


def open_files(source: Any, options: FileOptions) -> OpenedSource:
    files = paths.find(source if isinstance(source, list | tuple) else [source])
    stats = [((file, file.absolute()), file.stat()) for file in files]
    # A forked process must not share the offset in a temporary file with its parent.
    key = (os.getpid(), options, *((f, s.st_size, s.st_mtime_ns, s.st_ino) for f, s in stats))
    return _opened.get(key) or _opened.setdefault(key, _open(files, options))


def _open(files: Sequence[Path], options: FileOptions) -> OpenedSource:
    store = TempStore()
    found = [open_file(file, options, store) for file in files]
    empty = [str(file) for file, fragments in zip(files, found, strict=True) if not fragments]
    listed = ", ".join(empty[:3]) + (f" and {len(empty) - 3} more" if len(empty) > 3 else "")
    if not any(found):
        raise DataError(f"{listed} {'is' if len(empty) == 1 else 'are'} empty: there are no rows.")
    if empty:
        warnings.warn(f"Some files are empty: {listed}.", stacklevel=2)
    return OpenedSource([fragment for fragments in found for fragment in fragments], files)


def _digest(path: Path) -> bytes:
    size = path.stat().st_size
    sample = min(size, _DIGEST_SAMPLE_BYTES)
    digest = hashlib.sha256(str(size).encode())
    count = min(_DIGEST_SAMPLES, size // _DIGEST_SAMPLE_BYTES + 1)
    for k in range(count + 1):
        digest.update(Stream(path).read((size - sample) * k // count, sample))
    return digest.digest()
