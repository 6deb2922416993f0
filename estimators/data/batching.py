"""Runs a plan on a pool of threads, and cuts what comes back into batches."""

import concurrent.futures
import dataclasses
import itertools
import operator
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from estimators.data import plan, rows, threads
from estimators.data.plan import Piece
from estimators.data.reader import Block, Reader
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


class _Shelf(dict[int, Rows | None]):
    """Prepared pieces by their first row; `None` for one whose rows were all skipped."""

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

    def keep(self, shelf: _Shelf, block: dict[int, Rows | None]) -> None:
        # The pieces of a block are views of the same arrays, so all are kept or none.
        size = sum(
            rows.nbytes(piece) + _ARRAY_OVERHEAD_BYTES * len(piece)
            for piece in block.values()
            if piece
        )
        with self._lock:
            if shelf.nbytes + size <= self.budget_bytes:
                shelf.update(block)
                shelf.nbytes += size


def _blocks(pieces: Iterable[Piece]) -> Iterator[tuple[int, Iterator[Piece]]]:
    for number, group in itertools.groupby(plan.number_blocks(pieces), operator.itemgetter(0)):
        yield number, (piece for _, piece in group)


def read_blocks(reader: Reader, tally: Tally) -> Iterator[Records]:
    """Yields all selected rows in order."""

    def read(block: Block) -> tuple[int, list[Records]]:
        selected = sum(reader.selection.count(piece) for piece, _ in block)
        return selected, [records for records, _ in reader.read(block)]

    with threads.pool() as pool:
        pieces = plan.in_order(reader.source.parts, reader.keys, reader.selection)
        futures = (
            pool.submit(read, [(piece, piece.locate()) for piece in block])
            for _, block in _blocks(pieces)
        )
        for future in threads.ahead(futures, threads.count()):
            selected, blocks = future.result()
            tally(selected, sum(records.size for records in blocks))
            yield from (records for records in blocks if records.size)


@dataclasses.dataclass
class _Window:
    """Rows that are on their way. `pieces` holds the prepared ones, by their first row."""

    number: int
    selected: int = 0
    pieces: dict[int, Rows | None] = dataclasses.field(default_factory=dict)
    futures: list[Future] = dataclasses.field(default_factory=list)


class Batcher:
    """Makes the batches of one epoch after another."""

    def __init__(
        self,
        reader: Reader,
        prepare: Callable[[Records], Rows],
        pool: concurrent.futures.Executor,
        cache: Cache,
        batch_size: int,
        seed: Sequence[int] | None,
    ) -> None:
        self._reader, self._prepare, self._pool, self._cache = reader, prepare, pool, cache
        self._batch_size, self._seed = batch_size, seed
        content = (reader.source, frozenset(reader.fields), reader.rules, reader.selection)
        self._shelf = cache.shelf(content)

    def epoch(self, start: Position, tally: Tally) -> Iterator[tuple[Rows, Position]]:
        """Yields the batches from `start` to the end of its epoch."""
        held: list[Rows] = []
        given, room = start.row, self._batch_size
        for window in self._windows(start):
            prepared = self._collect(window)
            size = rows.count(prepared) if prepared else 0
            tally(window.selected, size)
            order = self._rng(start.epoch, window.number).permutation(size) if self._seed else None
            offset = start.offset if window.number == start.window else 0
            while prepared and offset < size:
                # A full batch waits for one more row, to learn whether it ends the epoch.
                if not room:
                    yield (
                        rows.concatenate(held),
                        Position(start.epoch, given, window.number, offset),
                    )
                    held, room = [], self._batch_size
                taken = min(room, size - offset)
                which = slice(offset, offset + taken)
                held.append(rows.take(prepared, which if order is None else order[which]))
                offset, given, room = offset + taken, given + taken, room - taken
            del prepared
        if held:
            yield rows.concatenate(held), Position(start.epoch + 1)

    def _rng(self, epoch: int, window: int = -1) -> np.random.Generator:
        return np.random.default_rng([window + 1, epoch, *(self._seed or ())])

    def _windows(self, start: Position) -> Iterator[_Window]:
        source = (self._reader.source.parts, self._reader.keys, self._reader.selection)
        if self._seed:
            dealt = plan.windows(*source, self._rng(start.epoch), start.window)
            return threads.ahead(itertools.starmap(self._submit, dealt), 1)
        blocks = (block for block in _blocks(plan.in_order(*source)) if block[0] >= start.window)
        return threads.ahead(itertools.starmap(self._submit, blocks), threads.count())

    def _submit(self, number: int, pieces: Iterable[Piece]) -> _Window:
        window = _Window(number)

        def uncached() -> Iterator[Piece]:
            for piece in pieces:
                window.selected += self._reader.selection.count(piece)
                if piece.first in self._shelf:
                    window.pieces[piece.first] = self._shelf[piece.first]
                else:
                    yield piece

        for _, block in _blocks(uncached()):
            located = [(piece, piece.locate()) for piece in block]
            window.futures.append(self._pool.submit(self._work, located))
        return window

    def _work(self, block: Block) -> dict[int, Rows | None]:
        prepared: list[Rows | None] = []
        for records, counts in self._reader.read(block):
            whole = self._prepare(records) if records.size else {}
            for low, high in itertools.pairwise([0, *np.cumsum(counts).tolist()]):
                prepared.append(rows.take(whole, slice(low, high)) if low < high else None)
        return {piece.first: part for (piece, _), part in zip(block, prepared, strict=True)}

    def _collect(self, window: _Window) -> Rows | None:
        pieces, window.pieces = window.pieces, {}
        while window.futures:
            block = window.futures.pop(0).result()
            self._cache.keep(self._shelf, block)
            pieces |= block
        parts = [piece for _, piece in sorted(pieces.items()) if piece]
        return rows.concatenate(parts) if parts else None
