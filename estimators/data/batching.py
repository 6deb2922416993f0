"""Reads the planned chunks on a pool of threads, shuffles their rows and cuts them into batches."""

import bisect
import concurrent.futures
import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from estimators.data import plan, rows, threads
from estimators.data.plan import Chunk
from estimators.data.reader import Reader
from estimators.data.records import Records
from estimators.data.rows import Rows

_ARRAY_OVERHEAD_BYTES = 200


@dataclasses.dataclass
class RowCounts:
    """How many rows a pass has read so far, and how many of them had a label."""

    selected: int = 0
    labelled: int = 0

    def add(self, chunks: Iterable[Chunk], labelled: int) -> None:
        self.selected += sum(chunk.selected for chunk in chunks)
        self.labelled += labelled


@dataclasses.dataclass(frozen=True)
class Position:
    """Where a batch starts.

    Attributes:
        epoch: The number of finished passes.
        row: The number of rows that this pass has given.
        window: The shuffle window, or without shuffling the block.
        offset: The number of rows that this window has given.
    """

    epoch: int = 0
    row: int = 0
    window: int = 0
    offset: int = 0


_Prepared = dict[tuple[int, int], tuple[Rows, list[int]]]
"""Prepared rows and how many each chunk gave, by where their first and last chunk begin."""


class Cache:
    """Keeps the first prepared rows that fit in a budget, for one dataset and one `prepare`."""

    def __init__(self, budget_bytes: int) -> None:
        self.budget_bytes = budget_bytes
        self.nbytes = 0
        self._lock = threading.Lock()
        self._content: Any = None
        self._entries: _Prepared = {}

    def entries(self, content: Any) -> _Prepared:
        """Returns what is kept of `content`, a source and a way to read it. Forgets any other."""
        with self._lock:
            if content != self._content:
                self._content = content
                self._entries = {}
                self.nbytes = 0
            return self._entries

    def keep(self, entries: _Prepared, prepared: _Prepared) -> None:
        """Adds to `entries`, if there is room and they have not been forgotten."""
        # The chunks of a task are views of the same arrays, so all are kept or none.
        size = sum(
            rows.nbytes(own) + _ARRAY_OVERHEAD_BYTES * len(own) for own, _ in prepared.values()
        )
        with self._lock:
            if entries is self._entries and self.nbytes + size <= self.budget_bytes:
                entries.update(prepared)
                self.nbytes += size


def read_blocks(reader: Reader, counts: RowCounts) -> Generator[Records, None, None]:
    """Yields all selected rows in order."""

    def read(task: list[Chunk]) -> tuple[list[Chunk], list[Records]]:
        return task, [records for records, _ in reader.read(task)]

    with threads.pool() as pool:
        tasks = plan.tasks(plan.in_order(reader.source.fragments, reader.keys, reader.selection))
        for future in threads.ahead((pool.submit(read, task) for task in tasks), threads.count()):
            task, blocks = future.result()
            counts.add(task, sum(records.size for records in blocks))
            yield from (records for records in blocks if records.size)


class _Window(NamedTuple):
    """A shuffle window, or without shuffling one task. Its rows are `cached` or in `futures`."""

    chunks: list[Chunk]
    cached: _Prepared
    futures: list[Future[_Prepared]]


@dataclasses.dataclass
class Batcher:
    """Makes the batches of one epoch after another, shuffled if there is a `seed`.

    It only plans. The pool reads and prepares rows, and whoever first looks at a batch copies them.
    """

    reader: Reader
    prepare: Callable[[Records], Rows]
    pool: concurrent.futures.Executor
    cache: Cache
    batch_size: int
    seed: Sequence[int] | None
    blocks: int

    def __post_init__(self) -> None:
        reader = self.reader
        tables = [reader.source, *(lookup.table for lookup in reader.lookups)]
        content = (tables, frozenset(reader.fields), reader.options, reader.selection)
        self._entries = self.cache.entries(content)

    def epoch(self, start: Position, counts: RowCounts) -> Iterator[tuple[Rows, Position]]:
        """Yields the batches from `start` to the end of its epoch."""
        held: list[tuple[Rows, Any]] = []
        given = start.row
        room = self.batch_size
        skip = start.offset
        # For each window or block, the number of rows that the epoch gave before it.
        begun = {start.window: start.row - start.offset}
        for window in self._windows(start):
            prepared, sizes = self._collect(window)
            size = sum(sizes)
            ends = list(itertools.accumulate(sizes))
            counts.add(window.chunks, size)
            rng = self.rng(start.epoch, window.chunks[0].window) if self.seed and size else None
            order = rng.permutation(size) if rng else None
            for chunk, end, count in zip(window.chunks, ends, sizes, strict=True):
                begun.setdefault(chunk.window, given - skip + end - count)
            offset = min(skip, size)
            skip -= offset
            while offset < size:
                # A full batch waits for one more row, to learn whether it ends the epoch.
                if not room:
                    number = window.chunks[bisect.bisect(ends, offset)].window
                    position = Position(start.epoch, given, number, given - begun[number])
                    yield _batch(self.batch_size, held), position
                    held = []
                    room = self.batch_size
                taken = min(room, size - offset)
                which = slice(offset, offset + taken)
                held.append((prepared, which if order is None else order[which]))
                offset += taken
                given += taken
                room -= taken
            del prepared
        if held:
            yield _batch(self.batch_size - room, held), Position(start.epoch + 1)

    def prepared(self, task: list[Chunk]) -> list[Rows]:
        """Returns the rows of each chunk that has any. It works on the calling thread."""
        kept = self._entries
        found = {key: kept[key] for chunk in task if (key := _key([chunk])) in kept}
        if lacking := [chunk for chunk in task if _key([chunk]) not in found]:
            done = self._work_by_chunk(lacking)
            self.cache.keep(kept, done)
            found |= done
        return [found[key][0] for key in sorted(found) if any(found[key][1])]

    def rng(self, epoch: int, window: int = -1) -> np.random.Generator:
        return np.random.default_rng([window + 1, epoch, *(self.seed or ())])

    def _windows(self, start: Position) -> Iterator[_Window]:
        source = (self.reader.source.fragments, self.reader.keys, self.reader.selection)
        if self.seed:
            dealt = plan.windows(plan.Chunks(*source), self.rng(start.epoch), start.window)
            windows = map(self._submit_shuffled, dealt)
        else:
            chunks = plan.in_order(*source, self.blocks)
            left = (chunk for chunk in chunks if chunk.window >= start.window)
            windows = map(self._submit_in_order, plan.tasks(left, self.blocks))
        # A window that is all cached counts as a full load, so that few of them pile up.
        return threads.ahead(
            windows, threads.count(), lambda window: len(window.futures) or threads.count()
        )

    def _submit_in_order(self, task: list[Chunk]) -> _Window:
        if kept := self._entries.get(key := _key(task)):
            return _Window(task, {key: kept}, [])
        return _Window(task, {}, [self.pool.submit(self._work, task)])

    def _submit_shuffled(self, chunks: list[Chunk]) -> _Window:
        kept = self._entries
        cached = {key: kept[key] for chunk in chunks if (key := _key([chunk])) in kept}
        tasks = plan.tasks(chunk for chunk in chunks if _key([chunk]) not in cached)
        futures = [self.pool.submit(self._work_by_chunk, task) for task in tasks]
        return _Window(chunks, cached, futures)

    def _work(self, task: list[Chunk]) -> _Prepared:
        read = list(self.reader.read(task))
        parts = [self.prepare(records) for records, _ in read if records.size]
        sizes = [size for _, own in read for size in own.tolist()]
        return {_key(task): (rows.concatenate(parts) if parts else {}, sizes)}

    def _work_by_chunk(self, task: list[Chunk]) -> _Prepared:
        """Each epoch deals the chunks into other windows, so they are cached one by one."""
        [(whole, sizes)] = self._work(task).values()
        ends = itertools.accumulate(sizes)
        return {
            _key([chunk]): (rows.take(whole, slice(end - size, end)), [size])
            for chunk, size, end in zip(task, sizes, ends, strict=True)
        }

    def _collect(self, window: _Window) -> tuple[Rows, list[int]]:
        """Waits for a window's rows. Returns them, and how many each chunk gave."""
        prepared = dict(window.cached)
        while window.futures:
            done = window.futures.pop(0).result()
            self.cache.keep(self._entries, done)
            prepared |= done
        in_order = [prepared[key] for key in sorted(prepared)]
        parts = [part for part, sizes in in_order if any(sizes)]
        sizes = [size for _, own in in_order for size in own]
        return rows.Deferred(sum(sizes), functools.partial(rows.concatenate, parts)), sizes


def _key(chunks: Sequence[Chunk]) -> tuple[int, int]:
    return chunks[0].first, chunks[-1].first


def _batch(size: int, parts: list[tuple[Rows, Any]]) -> Rows:
    """Returns the rows at some indices or slices of some windows."""
    return rows.Deferred(size, lambda: rows.concatenate([rows.take(*part) for part in parts]))
