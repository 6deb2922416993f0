"""Writes one checkpoint: blocks are read on the caller's thread, and written on others."""

import dataclasses
import json
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import google_crc32c
import numpy as np

from estimators.checkpoint import folders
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
from estimators.files import AnyPath, as_path

_CHUNKS_IN_FLIGHT = 3


@dataclasses.dataclass(frozen=True)
class ProcessGroup:
    """The processes that write one checkpoint together, to a folder that all of them see.

    Attributes:
        index: This process. Process 0 locks, commits and prunes.
        size: The number of processes.
        barrier: Returns once all have called it with that name. Any thread may call it.
    """

    index: int = 0
    size: int = 1
    barrier: Callable[[str], None] = lambda name: None


class _BlockPlan(NamedTuple):
    """Which rows of which array make a block, and where it goes in its chunk."""

    name: str
    rows: Any
    offset: int
    size: int


class CheckpointWriter:
    """Writes a checkpoint in a staging folder. Call `start`, then `finish`, then `commit`."""

    def __init__(
        self, staging: AnyPath, step: int, metadata: Mapping[str, Any], group: ProcessGroup
    ) -> None:
        self._staging = staging
        self._step = step
        self._group = group
        self._metadata = _copy_json(metadata)
        self._entries: dict[str, folders.Entry] = {}
        self._chunks: list[list[_BlockPlan]] = []
        self._writes: list[Future[tuple[int, list[int]]]] = []
        self._pool = ThreadPoolExecutor(_CHUNKS_IN_FLIGHT, "checkpoint")

    def start(self, arrays: Mapping[str, LazyArray]) -> None:
        """Reads this process's share of the chunks, in order, and starts to write them."""
        try:
            self._entries = {name: _describe(name, array) for name, array in arrays.items()}
            self._chunks = list(_pack(arrays))
            for first in range(0, len(self._chunks), self._group.size):
                # Reading goes on after a failed write, since other processes may wait for it.
                chunks = self._chunks[first : first + self._group.size]
                blocks = self._read_own_chunk(chunks, arrays)
                if blocks and self._wait_for_room():
                    number = first + self._group.index
                    self._writes.append(self._pool.submit(self._write, number, blocks))
        except BaseException:
            self._pool.shutdown(cancel_futures=True)
            folders.discard(self._staging)
            raise

    def _wait_for_room(self) -> bool:
        """Waits until another chunk may be in flight. Returns false if a write has failed."""
        oldest = len(self._writes) - _CHUNKS_IN_FLIGHT
        return oldest < 0 or self._writes[oldest].exception() is None

    def _read_own_chunk(
        self, chunks: list[list[_BlockPlan]], arrays: Mapping[str, LazyArray]
    ) -> list[np.ndarray]:
        """Returns the blocks of this process's chunk, while each other process reads its own."""
        index = self._group.index
        own = {plan.name: plan for plan in chunks[index]} if index < len(chunks) else {}
        blocks = []
        for name in dict.fromkeys(plan.name for plans in chunks for plan in plans):
            if name in own:
                blocks.append(_read_block(arrays[name], own[name]))
            elif is_on_device(arrays[name]):
                read_rows(arrays[name], 0, 1)  # The others' reads need this process's devices.
        return blocks

    def finish(self) -> None:
        """Waits for this process's chunks, and leaves their checksums for process 0."""
        self._pool.shutdown()
        checksums = [write.result() for write in self._writes]
        (self._staging / folders.STAGED_DATA).mkdir(parents=True, exist_ok=True)
        self._checksum_file(self._group.index).write_text(json.dumps(checksums))

    def commit(self, target: AnyPath) -> None:
        """Puts the checkpoint in place, once every process has finished."""
        checksums: dict[int, list[int]] = {}
        for index in range(self._group.size):
            try:
                checksums.update(json.loads(self._checksum_file(index).read_text()))
            except (FileNotFoundError, ValueError) as error:
                raise CheckpointError(
                    f"Cannot write {target}: the chunks of process {index} did not arrive. See "
                    "its log, and check that all processes see the same folder."
                ) from error
            self._checksum_file(index).unlink()
        for number, plans in enumerate(self._chunks):
            for plan, checksum in zip(plans, checksums[number], strict=True):
                block = folders.Block(number, plan.offset, checksum)
                self._entries[plan.name].blocks.append(block)
        contents = folders.Manifest(self._step, folders.STAGED_DATA, self._entries, self._metadata)
        folders.commit(self._staging, contents, target)

    def _checksum_file(self, index: int) -> AnyPath:
        return self._staging / f"share-{index}.json"

    def _write(self, number: int, blocks: list[np.ndarray]) -> tuple[int, list[int]]:
        folders.write_chunk(self._staging / folders.STAGED_DATA, number, blocks)
        return number, [google_crc32c.value(block) for block in blocks]


def write_checkpoint(
    path: str | os.PathLike[str], arrays: Mapping[str, LazyArray], metadata: Mapping[str, Any]
) -> None:
    """Writes a checkpoint folder that stands alone, and returns when it is on the disk.

    A checkpoint at `path` is replaced atomically. The step is the array `global_step`, or 0.
    """
    target = as_path(path).resolve()
    step = int(arrays["global_step"][...]) if "global_step" in arrays else 0
    with folders.explaining_errors(target):
        folders.check_replaceable(target)
        with folders.staging_for(target) as staging:
            writer = CheckpointWriter(staging, step, metadata, ProcessGroup())
            writer.start(arrays)
            writer.finish()
            writer.commit(target)


def _copy_json(metadata: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return json.loads(json.dumps(dict(metadata)))
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"A checkpoint's metadata must be JSON: {error}.") from error


def _describe(name: str, array: LazyArray) -> folders.Entry:
    dtype = np.dtype(array.dtype)
    if dtype.kind in "OSUTMm" or dtype.name.startswith("void") or not dtype.isnative:
        raise CheckpointError(
            f"Cannot save {name!r} of dtype {dtype}: expected booleans or numbers in the "
            "machine's byte order. Text belongs in the metadata."
        )
    return folders.Entry(dtype.name, tuple(map(int, array.shape)), block_rows(array), [])


def _pack(arrays: Mapping[str, LazyArray]) -> Iterator[list[_BlockPlan]]:
    """Groups blocks into chunks, so that small arrays share a file and its `fsync`."""
    plans: list[_BlockPlan] = []
    offset = 0
    for name, array in arrays.items():
        for rows in row_blocks(array):
            size = row_bytes(array) * (1 if rows is ... else rows.stop - rows.start)
            if plans and offset + size > BLOCK_BYTES:
                yield plans
                plans, offset = [], 0
            plans.append(_BlockPlan(name, rows, offset, size))
            offset += size
    if plans:
        yield plans


def _read_block(array: LazyArray, plan: _BlockPlan) -> np.ndarray:
    # A slice of a NumPy array is a view, which its owner is free to change after the save.
    block = np.array(array[plan.rows], order="C", copy=isinstance(array, np.ndarray) or None)
    if block.dtype != array.dtype or block.nbytes != plan.size:
        raise CheckpointError(
            f"Cannot save {plan.name!r}: it is declared as {array.dtype}{list(array.shape)}, "
            f"but its block {plan.rows} came as {block.dtype}{list(block.shape)}."
        )
    return as_bytes(block)
