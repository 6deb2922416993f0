"""Writes one checkpoint: blocks are pulled on the caller's thread and stored on others."""

import dataclasses
import json
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import google_crc32c
import numpy as np

from estimators.checkpoint import folders, manifest, parts
from estimators.checkpoint.arrays import (
    BLOCK_BYTES,
    LazyArray,
    as_bytes,
    block_rows,
    is_on_device,
    read_rows,
    row_blocks,
    row_bytes,
)
from estimators.errors import CheckpointError

_PARTS_IN_FLIGHT = 3


@dataclasses.dataclass(frozen=True)
class Team:
    """The processes that write one checkpoint together, to a folder that all of them see.

    Attributes:
        index: This process. Process 0 locks, commits and prunes.
        size: The number of processes.
        barrier: Returns once all have called it with that name. Any thread may call it.
    """

    index: int = 0
    size: int = 1
    barrier: Callable[[str], None] = lambda name: None


class _Piece(NamedTuple):
    """A block of an array, and its place in a part."""

    name: str
    rows: Any
    offset: int
    size: int


class Draft:
    """A checkpoint on its way to the disk: `pull`, then `finish`, then `commit`."""

    def __init__(self, staging: Path, step: int, metadata: Mapping[str, Any], team: Team) -> None:
        self._staging, self._step, self._team = staging, step, team
        self._metadata = _copy_json(metadata)
        self._entries: dict[str, manifest.Entry] = {}
        self._parts: list[list[_Piece]] = []
        self._writes: dict[int, Future[list[int]]] = {}
        self._pool = ThreadPoolExecutor(_PARTS_IN_FLIGHT, "checkpoint")
        self._room = threading.Semaphore(_PARTS_IN_FLIGHT)
        self._failed = False

    def pull(self, arrays: Mapping[str, LazyArray]) -> None:
        """Reads this process's share of the parts, in order, and starts to write them."""
        try:
            self._entries = {name: _describe(name, array) for name, array in arrays.items()}
            self._parts = list(_pack(arrays))
            for first in range(0, len(self._parts), self._team.size):
                # A pull may be a collective, so it goes on even after a write has failed.
                blocks = self._pull_one_of(self._parts[first : first + self._team.size], arrays)
                if blocks and not self._failed:
                    number = first + self._team.index
                    self._room.acquire()
                    self._writes[number] = self._pool.submit(self._write, number, blocks)
        except BaseException:
            self._pool.shutdown(cancel_futures=True)
            folders.discard(self._staging)
            raise

    def _pull_one_of(
        self, parts: list[list[_Piece]], arrays: Mapping[str, LazyArray]
    ) -> list[np.ndarray]:
        """Returns the blocks of this process's part, while each other process reads its own."""
        index = self._team.index
        own = {piece.name: piece for piece in parts[index]} if index < len(parts) else {}
        blocks = []
        for name in dict.fromkeys(piece.name for pieces in parts for piece in pieces):
            if name in own:
                blocks.append(_pull(arrays[name], own[name]))
            elif is_on_device(arrays[name]):
                read_rows(arrays[name], 0, 1)  # The others' reads need this process's devices.
        return blocks

    def finish(self) -> None:
        """Waits for this process's parts, and leaves their checksums for process 0."""
        self._pool.shutdown()
        checksums = self._checksums()
        (self._staging / folders.STAGED_DATA).mkdir(parents=True, exist_ok=True)
        if self._team.index:
            self._receipt(self._team.index).write_text(json.dumps(list(checksums.items())))

    def commit(self, target: Path) -> None:
        """Puts the checkpoint in place, once every process has finished."""
        checksums = self._checksums()
        for index in range(1, self._team.size):
            try:
                checksums.update(json.loads(self._receipt(index).read_text()))
            except (FileNotFoundError, ValueError) as error:
                raise CheckpointError(
                    f"Cannot write {target}: the share of process {index} did not arrive. See "
                    "its log, and check that all processes see the same folder."
                ) from error
            self._receipt(index).unlink()
        for number, pieces in enumerate(self._parts):
            for piece, checksum in zip(pieces, checksums[number], strict=True):
                block = manifest.Block(number, piece.offset, checksum)
                self._entries[piece.name].blocks.append(block)
        data = f"data-{folders.token()}"
        contents = manifest.Manifest(self._step, data, self._entries, self._metadata)
        folders.commit(self._staging, contents, target)

    def _receipt(self, index: int) -> Path:
        return self._staging / f"share-{index}.json"

    def _checksums(self) -> dict[int, list[int]]:
        return {number: write.result() for number, write in self._writes.items()}

    def _write(self, number: int, blocks: list[np.ndarray]) -> list[int]:
        try:
            checksums = [google_crc32c.value(block) for block in blocks]
            content = blocks[0] if len(blocks) == 1 else np.concatenate(blocks)
            blocks.clear()  # Not to hold the part twice while it waits for the disk.
            parts.write_part(self._staging / folders.STAGED_DATA, number, content)
            return checksums
        except BaseException:
            self._failed = True
            raise
        finally:
            self._room.release()


def write_checkpoint(
    path: str | os.PathLike[str], arrays: Mapping[str, LazyArray], metadata: Mapping[str, Any]
) -> None:
    """Writes a checkpoint folder that stands alone, and returns when it is on the disk.

    A checkpoint at `path` is replaced atomically. The step is the array `global_step`, or 0.
    """
    target = Path(path).resolve()
    step = int(arrays["global_step"][...]) if "global_step" in arrays else 0
    staging = target.with_name(f".writing-{folders.token()}")
    with folders.reporting(target):
        folders.check_replaceable(target)
        folders.make_folder(target.parent)
        draft = Draft(staging, step, metadata, Team())
        try:
            draft.pull(arrays)
            draft.finish()
            draft.commit(target)
        finally:
            folders.discard(staging)


def _copy_json(metadata: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return json.loads(json.dumps(dict(metadata)))
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"A checkpoint's metadata must be JSON: {error}.") from error


def _describe(name: str, array: LazyArray) -> manifest.Entry:
    dtype = np.dtype(array.dtype)
    if dtype.kind in "OSUTMm" or dtype.name.startswith("void") or not dtype.isnative:
        raise CheckpointError(
            f"Cannot save {name!r} of dtype {dtype}: expected booleans or numbers in the "
            "machine's byte order. Text belongs in the metadata."
        )
    return manifest.Entry(dtype.name, tuple(map(int, array.shape)), block_rows(array), [])


def _pack(arrays: Mapping[str, LazyArray]) -> Iterator[list[_Piece]]:
    """Groups blocks into parts, so that small arrays share a file and its `fsync`."""
    pieces: list[_Piece] = []
    offset = 0
    for name, array in arrays.items():
        for rows in row_blocks(array):
            size = row_bytes(array) * (1 if rows is ... else rows.stop - rows.start)
            if pieces and offset + size > BLOCK_BYTES:
                yield pieces
                pieces, offset = [], 0
            pieces.append(_Piece(name, rows, offset, size))
            offset += size
    if pieces:
        yield pieces


def _pull(array: LazyArray, piece: _Piece) -> np.ndarray:
    # A slice of a NumPy array is a view, which its owner is free to change after the save.
    block = np.array(array[piece.rows], order="C", copy=isinstance(array, np.ndarray) or None)
    if block.dtype != array.dtype or block.nbytes != piece.size:
        raise CheckpointError(
            f"Cannot save {piece.name!r}: it is declared as {array.dtype}{list(array.shape)}, "
            f"but its block {piece.rows} came as {block.dtype}{list(block.shape)}."
        )
    return as_bytes(block)
