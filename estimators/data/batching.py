"""Runs a plan on a pool of threads, and cuts what comes back into batches."""

import bisect
import concurrent.futures
import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from estimators.data import plan, rows, threads
from estimators.data.plan import Chunk, Task
from estimators.data.reader import Reader
from estimators.data.records import Records
from estimators.data.rows import Rows

Tally = Callable[[int, int], None]
"""Is told how many rows were selected, and how many of them had a label."""

_ARRAY_OVERHEAD_BYTES = 200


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


class _Shelf(_Prepared):
    nbytes = 0


class Cache:
    """Keeps the first prepared blocks that fit in a budget, for one dataset and one `prepare`."""

    def __init__(self, budget_bytes: int) -> None:
        self.budget_bytes = budget_bytes
        self._lock = threading.Lock()
        self._shelf, self._content = _Shelf(), None

    @property
    def nbytes(self) -> int:
        return self._shelf.nbytes

    def shelf(self, content: Any) -> _Shelf:
        """Returns what is kept, after forgetting it if it was prepared from other content."""
        with self._lock:
            if content != self._content:
                self._shelf, self._content = _Shelf(), content
            return self._shelf

    def keep(self, shelf: _Shelf, block: _Prepared) -> None:
        # The chunks of a block are views of the same arrays, so all are kept or none.
        size = sum(
            rows.nbytes(chunk) + _ARRAY_OVERHEAD_BYTES * len(chunk) for chunk, _ in block.values()
        )
        with self._lock:
            if shelf.nbytes + size <= self.budget_bytes:
                shelf.update(block)
                shelf.nbytes += size


def read_blocks(reader: Reader, tally: Tally) -> Iterator[Records]:
    """Yields all selected rows in order."""

    def read(task: Task) -> tuple[int, list[Records]]:
        return _selected(task.chunks), [records for records, _ in reader.read(task)]

    with threads.pool() as pool:
        tasks = plan.tasks(plan.in_order(reader.source.fragments, reader.keys, reader.selection))
        for future in threads.ahead((pool.submit(read, task) for task in tasks), threads.count()):
            selected, blocks = future.result()
            tally(selected, sum(records.size for records in blocks))
            yield from (records for records in blocks if records.size)


def _selected(chunks: Iterable[Chunk]) -> int:
    return sum(chunk.selected for chunk in chunks)


class _Window(NamedTuple):
    """Rows that are on their way: a shuffle window, or without shuffling one task.

    Attributes:
        chunks: In order, each with its `Position.window` in `numbers`.
        cached: The rows that need no work.
        futures: The others.
    """

    chunks: list[Chunk]
    numbers: list[int]
    cached: _Prepared
    futures: list[Future[_Prepared]]


class Batcher:
    """Makes the batches of one epoch after another. All work on their rows is left to threads."""

    def __init__(
        self,
        reader: Reader,
        prepare: Callable[[Records], Rows],
        pool: concurrent.futures.Executor,
        cache: Cache,
        batch_size: int,
        seed: Sequence[int] | None,
        blocks: int,
    ) -> None:
        self._reader, self._prepare, self._pool, self._cache = reader, prepare, pool, cache
        self._batch_size, self._seed, self._blocks = batch_size, seed, blocks
        content = (reader.source, frozenset(reader.fields), reader.rules, reader.selection)
        self._shelf = cache.shelf(content)

    def epoch(self, start: Position, tally: Tally) -> Iterator[tuple[Rows, Position]]:
        """Yields the batches from `start` to the end of its epoch."""
        held: list[tuple[Rows, Any]] = []
        given, room = start.row, self._batch_size
        skip, begun = start.offset, {start.window: start.row - start.offset}
        for window in self._windows(start):
            prepared, sizes = self._collect(window)
            size, ends = sum(sizes), list(itertools.accumulate(sizes))
            tally(_selected(window.chunks), size)
            shuffled = self._seed and size
            order = (
                self._rng(start.epoch, window.numbers[0]).permutation(size) if shuffled else None
            )
            for number, end, count in zip(window.numbers, ends, sizes, strict=True):
                begun.setdefault(number, given - skip + end - count)
            offset, skip = min(skip, size), max(skip - size, 0)
            while offset < size:
                # A full batch waits for one more row, to learn whether it ends the epoch.
                if not room:
                    number = window.numbers[bisect.bisect(ends, offset)]
                    position = Position(start.epoch, given, number, given - begun[number])
                    yield _batch(self._batch_size, held), position
                    held, room = [], self._batch_size
                taken = min(room, size - offset)
                which = slice(offset, offset + taken)
                held.append((prepared, which if order is None else order[which]))
                offset, given, room = offset + taken, given + taken, room - taken
            del prepared
        if held:
            yield _batch(self._batch_size - room, held), Position(start.epoch + 1)

    def _rng(self, epoch: int, window: int = -1) -> np.random.Generator:
        return np.random.default_rng([window + 1, epoch, *(self._seed or ())])

    def _windows(self, start: Position) -> Iterator[_Window]:
        source = (self._reader.source.fragments, self._reader.keys, self._reader.selection)
        windows: Iterator[_Window]
        if self._seed:
            dealt = plan.windows(*source, self._rng(start.epoch), start.window)
            windows = itertools.starmap(self._submit_shuffled, dealt)
        else:
            tasks = plan.tasks(plan.in_order(*source, self._blocks), self._blocks, start.window)
            windows = map(self._submit_in_order, tasks)
        return threads.ahead(
            windows, threads.count(), lambda window: len(window.futures) or threads.count()
        )

    def _submit_in_order(self, task: Task) -> _Window:
        if (key := _key(task.chunks)) in self._shelf:
            return _Window(task.chunks, task.blocks, {key: self._shelf[key]}, [])
        return _Window(task.chunks, task.blocks, {}, [self._pool.submit(self._work, task)])

    def _submit_shuffled(self, number: int, chunks: list[Chunk]) -> _Window:
        cached = {key: self._shelf[key] for p in chunks if (key := _key([p])) in self._shelf}
        tasks = plan.tasks(chunk for chunk in chunks if _key([chunk]) not in cached)
        futures = [self._pool.submit(self._work_by_chunk, task) for task in tasks]
        return _Window(chunks, [number] * len(chunks), cached, futures)

    def _work(self, task: Task) -> _Prepared:
        read = list(self._reader.read(task))
        parts = [self._prepare(records) for records, _ in read if records.size]
        sizes = [size for _, own in read for size in own.tolist()]
        return {_key(task.chunks): (rows.concatenate(parts) if parts else {}, sizes)}

    def _work_by_chunk(self, task: Task) -> _Prepared:
        """Each epoch deals the chunks into other windows, so they are cached one by one."""
        [(whole, sizes)] = self._work(task).values()
        ends = itertools.accumulate(sizes)
        return {
            _key([chunk]): (rows.take(whole, slice(end - size, end)), [size])
            for chunk, size, end in zip(task.chunks, sizes, ends, strict=True)
        }

    def _collect(self, window: _Window) -> tuple[Rows, list[int]]:
        """Waits for a window's rows. Returns them, and how many each chunk gave."""
        prepared = dict(window.cached)
        while window.futures:
            done = window.futures.pop(0).result()
            self._cache.keep(self._shelf, done)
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
