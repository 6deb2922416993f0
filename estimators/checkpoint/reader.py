"""Reads a checkpoint folder."""

import functools
import types
from pathlib import Path

import google_crc32c
import numpy as np

from estimators.checkpoint import manifest
from estimators.checkpoint.arrays import RowReader, as_bytes, dtype_named
from estimators.checkpoint.base import (
    Checkpoint,
    DamagedCheckpointError,
    VanishedCheckpointError,
    damaged,
    open_range,
)

# A read this small is still in the processor's cache when its checksum is taken.
_CACHED_BYTES = 2**18


def read_folder(folder: Path) -> Checkpoint:
    """Opens a checkpoint folder, reading nothing but its manifest."""
    folder = folder.absolute()
    contents = manifest.read(folder)
    arrays = {}
    for name, entry in contents.arrays.items():
        read = functools.partial(_read_rows, folder / contents.data, name, entry)
        arrays[name] = RowReader(entry.shape, dtype_named(entry.dtype), read)
    return Checkpoint(types.MappingProxyType(arrays), contents.metadata, contents.step, folder)


def _read_rows(data: Path, name: str, entry: manifest.Entry, start: int, stop: int) -> np.ndarray:
    dtype = dtype_named(entry.dtype)
    size = entry.block_rows
    total, *row_shape = entry.shape or (1,)
    rows = np.empty((stop - start, *row_shape), dtype)
    for first in range(start - start % size, stop, size):
        last = min(first + size, total)
        low, high = max(first, start), min(last, stop)
        wanted = rows[low - start : high - start]
        whole = (low, high) == (first, last)
        block = wanted if whole else np.empty((last - first, *row_shape), dtype)
        _read_block(data, name, entry.blocks[first // size], as_bytes(block))
        if not whole:
            wanted[...] = block[low - first : high - first]
    return rows


def _read_block(data: Path, name: str, block: manifest.Block, into: np.ndarray) -> None:
    file = manifest.chunk_file(data, block.chunk)
    checksum = 0
    try:
        with open_range(file, block.offset, into.size, name) as stream:
            for start in range(0, into.size, _CACHED_BYTES):
                piece = into[start : start + _CACHED_BYTES]
                stream.readinto(piece.data)
                checksum = google_crc32c.extend(checksum, piece)
    except DamagedCheckpointError as error:
        if data.name.encode() in (manifest.read_bytes(data.parent) or b""):
            raise
        raise VanishedCheckpointError(
            f"{data.parent} was removed or replaced before {name!r} was read from it. "
            "Open the newest checkpoint, or raise `keep_checkpoint_max`."
        ) from error
    if checksum != block.checksum:
        raise damaged(file, f"{name!r} does not match its checksum")
