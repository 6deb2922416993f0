"""Decides which rows are read, and which of them together. It decodes nothing."""

import dataclasses
import fractions
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from estimators.data.fragments import Fragment, Keys, Load

_BLOCK_ROWS, _BLOCK_BYTES, _BLOCK_CHUNKS = 16384, 4 << 20, 24
"""Stored positions count blocks, so these cannot change."""


class Chunk(NamedTuple):
    """Consecutive rows, which start at `row` in their fragment and at `first` in the source.

    Of its `rows`, so many are `selected`. `locate` must be called, if at all, before the next chunk
    is asked for.
    """

    fragment: Fragment
    row: int
    first: int
    rows: int
    selected: int
    locate: Callable[[], Load]


class HoldOut(NamedTuple):
    fraction: float
    held_out: bool


@dataclasses.dataclass(frozen=True)
class Selection:
    """The rows that remain after each of `splits`, and of those the ones from `low` to `high`."""

    splits: tuple[HoldOut, ...] = ()
    low: int = 0
    high: int = 1 << 62

    def before(self, row: Any) -> Any:
        """Counts the selected rows before a row of the source, or before each of an array."""
        for fraction, held_out in self.splits:
            numerator, denominator = _ratio(fraction)
            held = row * numerator // denominator
            row = held if held_out else row - held
        if isinstance(row, int):
            return min(max(row, self.low), self.high) - self.low
        return np.clip(row, self.low, self.high) - self.low

    def mask(self, chunk: Chunk) -> np.ndarray:
        return np.diff(self.before(np.arange(chunk.first, chunk.first + chunk.rows + 1))) > 0

    def shared(self, fragments: Sequence[Fragment], host: int, hosts: int) -> "Selection":
        """Narrows to one host's consecutive run of rows."""
        if hosts == 1:
            return self
        total = int(self.before(sum(int(fragment.counts().sum()) for fragment in fragments)))
        return Selection(self.splits, -(-total * host // hosts), -(-total * (host + 1) // hosts))


@functools.cache
def _ratio(fraction: float) -> tuple[int, int]:
    return fractions.Fraction(fraction).limit_denominator(10**6).as_integer_ratio()


def in_order(
    fragments: Sequence[Fragment],
    keys: Callable[[Fragment], Keys],
    selection: Selection,
    blocks: int = 1,
) -> Iterator[Chunk]:
    """Yields the chunks that hold selected rows, for tasks of so many `blocks`."""
    first = before = 0
    for fragment in fragments:
        row, together = 0, max(int(blocks / _fullness(fragment.chunk_rows, fragment)), 1)
        for rows, locate in fragment.walk(keys(fragment), together):
            after = selection.before(first + row + rows)
            if after > before:
                yield Chunk(fragment, row, first + row, rows, after - before, locate)
            row, before = row + rows, after
        first += row


def _fullness(rows: int, fragment: Fragment) -> float:
    """Returns how much of a block a chunk fills."""
    return max(rows / _BLOCK_ROWS, rows * fragment.row_bytes / _BLOCK_BYTES, 1 / _BLOCK_CHUNKS)


class Task(NamedTuple):
    """Chunks that one thread decodes at once, each with its `Load` and the number of its block."""

    chunks: list[Chunk]
    loads: list[Load]
    blocks: list[int]


def tasks(chunks: Iterable[Chunk], blocks: int = 1, start: int = 0) -> Iterator[Task]:
    """Groups chunks into tasks of up to so many `blocks`, from the block `start` on.

    A task that has a block's worth ends with its fragment, so that one row group is one task.
    """
    task, number, in_block, in_task = Task([], [], []), 0, 0.0, 0.0
    for chunk in chunks:
        share = _fullness(chunk.rows, chunk.fragment)
        if in_block and in_block + share > 1:
            number, in_block = number + 1, 0.0
        in_block += share
        if number < start:
            continue
        if in_task and in_task + share > (blocks if chunk.row else 1):
            yield task
            task, in_task = Task([], [], []), 0.0
        in_task += share
        task.chunks.append(chunk)
        task.loads.append(chunk.locate())
        task.blocks.append(number)
    if task.chunks:
        yield task


def windows(
    fragments: Sequence[Fragment],
    keys: Callable[[Fragment], Keys],
    selection: Selection,
    rng: np.random.Generator,
    start: int,
) -> Iterator[tuple[int, list[Chunk]]]:
    """Deals the chunks into windows, and yields those from `start` on.

    Each run of as many chunks as there are windows gives one chunk to each window. So every
    window samples the whole source evenly, however that is sorted.
    """
    counts = [
        fragment.counts(shuffling=selection == Selection(selection.splits))
        for fragment in fragments
    ]
    fragment_starts = np.cumsum([0, *map(len, counts)])
    firsts = np.concatenate([[0], np.cumsum(np.concatenate(counts))]).astype(np.int64)
    selected = np.diff(selection.before(firsts))
    wanted = np.flatnonzero(selected)
    rows = int(np.diff(firsts)[wanted].sum())
    count = max(1, -(-rows // min(fragment.window_rows for fragment in fragments)))
    runs = np.append(wanted, np.full(-len(wanted) % count, -1)).reshape(-1, count)
    dealt = rng.permuted(runs, axis=1)

    def chunk(index: int) -> Chunk:
        owner = int(np.searchsorted(fragment_starts, index, side="right")) - 1
        fragment, first, origin = fragments[owner], int(firsts[index]), int(fragment_starts[owner])
        locate = functools.partial(fragment.locate, index - origin, keys(fragment))
        size = int(firsts[index + 1]) - first
        return Chunk(
            fragment, first - int(firsts[origin]), first, size, int(selected[index]), locate
        )

    for number in range(start, count):
        yield number, [chunk(index) for index in dealt[:, number].tolist() if index >= 0]
