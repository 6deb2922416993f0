"""Decides which rows are read, in what order, and which of them together. It decodes nothing.

Rows are read in chunks. In order, consecutive chunks make a block. When shuffling, chunks from all
over the source make a window. A stored `Position` counts those blocks or windows, so a change to
how they are formed would make old checkpoints resume at the wrong row.
"""

import dataclasses
import fractions
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from estimators.data.fragments import Fragment, Keys, Load

_BLOCK_ROWS = 16384
_BLOCK_BYTES = 4 << 20
_BLOCK_CHUNKS = 24


class Chunk(NamedTuple):
    """Consecutive `rows`, of which `selected` are wanted.

    They start at `row` in their fragment, and at `first` in the whole source. `window` is the
    number of their window or, in order, of their block.
    """

    fragment: Fragment
    row: int
    first: int
    rows: int
    selected: int
    window: int
    load: Load


class HoldOut(NamedTuple):
    """One side of `Dataset.split`. `whole` is the dataset's `group_by` when it was split."""

    fraction: float
    held_out: bool
    by: str | None = None
    group: str | None = None
    whole: str | None = None
    last_of: str | None = None


@dataclasses.dataclass(frozen=True)
class Evenly:
    """Flags a fraction of the rows, evenly spaced: every fifth, for 0.2."""

    fraction: float

    def before(self, row: Any) -> Any:
        numerator, denominator = _ratio(self.fraction)
        return row * numerator // denominator


class Flags:
    """A flag for each row, kept in two bits a row."""

    def __init__(self, flags: np.ndarray) -> None:
        self._rows = len(flags)
        packed = np.packbits(flags, bitorder="little")
        self._words = np.pad(packed, (0, 8 + -len(packed) % 8)).view("<u8")
        counts = np.bitwise_count(self._words)
        self._before = np.cumsum(counts, dtype=np.int64) - counts

    def before(self, row: Any) -> Any:
        word, bit = np.divmod(np.minimum(row, self._rows), 64)
        lower = (np.uint64(1) << bit.astype(np.uint64)) - np.uint64(1)
        found = self._before[word] + np.bitwise_count(self._words[word] & lower)
        return int(found) if isinstance(row, int) else found


class Stage(NamedTuple):
    """Of the rows that earlier stages have left, the `flagged` ones or else the others.

    `flags.before` counts the flagged rows before a row, or before each of an array.
    """

    flags: Evenly | Flags
    flagged: bool = True


@dataclasses.dataclass(frozen=True)
class Selection:
    """The rows that remain after each of `stages`, and of those the ones from `low` to `high`."""

    stages: tuple[Stage, ...] = ()
    low: int = 0
    high: int = 1 << 62

    @property
    def is_share(self) -> bool:
        """Whether other hosts read the rest, in which case all rows have been counted."""
        return self != Selection(self.stages)

    def before(self, row: Any) -> Any:
        """Counts the selected rows before a row of the source, or before each of an array."""
        for flags, flagged in self.stages:
            count = flags.before(row)
            row = count if flagged else row - count
        if isinstance(row, int):
            return min(max(row, self.low), self.high) - self.low
        return np.clip(row, self.low, self.high) - self.low

    def mask(self, first: int, rows: int) -> np.ndarray:
        """Flags the selected rows among some consecutive ones."""
        return np.diff(self.before(np.arange(first, first + rows + 1))) > 0

    def shared(self, fragments: Sequence[Fragment], host: int, hosts: int) -> "Selection":
        """Narrows to one host's consecutive run of rows."""
        if hosts == 1:
            return self
        total = int(self.before(sum(int(fragment.counts().sum()) for fragment in fragments)))
        return Selection(self.stages, -(-total * host // hosts), -(-total * (host + 1) // hosts))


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
    first = before = block = 0
    in_block = 0.0
    for fragment in fragments:
        if selection.is_share and not selection.before(first + fragment.estimated_rows()):
            first += fragment.estimated_rows()
            continue
        row = 0
        together = max(int(blocks / _share_of_block(fragment.chunk_rows, fragment)), 1)
        for rows, load in fragment.walk(keys(fragment), together):
            after = selection.before(first + row + rows)
            if after > before:
                share = _share_of_block(rows, fragment)
                if in_block and in_block + share > 1:
                    block += 1
                    in_block = 0.0
                in_block += share
                yield Chunk(fragment, row, first + row, rows, after - before, block, load)
            if after == selection.high - selection.low:
                return
            row += rows
            before = after
        first += row


def _share_of_block(rows: int, fragment: Fragment) -> float:
    return max(rows / _BLOCK_ROWS, rows * fragment.row_bytes / _BLOCK_BYTES, 1 / _BLOCK_CHUNKS)


def tasks(chunks: Iterable[Chunk], blocks: int = 1) -> Iterator[list[Chunk]]:
    """Groups chunks into tasks of up to so many `blocks`, which one thread decodes at once.

    A task that has a block's worth ends with its fragment, so that one row group is one task.
    """
    task: list[Chunk] = []
    in_task = 0.0
    for chunk in chunks:
        share = _share_of_block(chunk.rows, chunk.fragment)
        if task and in_task + share > (blocks if chunk.row else 1):
            yield task
            task = []
            in_task = 0.0
        in_task += share
        task.append(chunk)
    if task:
        yield task


class Chunks:
    """All chunks of a source, to be read in any order.

    Attributes:
        rows: The number of rows in each chunk, and `selected` how many of them are wanted.
        window_rows: How many rows are shuffled together.
    """

    def __init__(
        self, fragments: Sequence[Fragment], keys: Callable[[Fragment], Keys], selection: Selection
    ) -> None:
        self._fragments = fragments
        self._keys = keys
        counts = [fragment.counts(shuffling=not selection.is_share) for fragment in fragments]
        self._first_chunks = np.cumsum([0, *map(len, counts)])
        self.rows = np.concatenate(counts).astype(np.int64)
        self._first_rows = np.cumulative_sum(self.rows, include_initial=True)
        self.selected = np.diff(selection.before(self._first_rows))
        self.window_rows = min(fragment.window_rows for fragment in fragments)

    def chunk(self, index: int, window: int) -> Chunk:
        owner = int(np.searchsorted(self._first_chunks, index, side="right")) - 1
        fragment = self._fragments[owner]
        first_chunk = int(self._first_chunks[owner])
        first, end = self._first_rows[index : index + 2].tolist()
        row = first - int(self._first_rows[first_chunk])
        load = fragment.locate(index - first_chunk, self._keys(fragment))
        return Chunk(fragment, row, first, end - first, int(self.selected[index]), window, load)

    def holding(self, firsts: np.ndarray, lasts: np.ndarray) -> np.ndarray:
        """Returns the chunks that hold any of some runs, whose rows count among the selected."""
        ends = np.cumsum(self.selected)
        # The runs are in order, so a chunk has some if more begin by its end than end before it.
        begun = np.searchsorted(firsts, ends)
        finished = np.searchsorted(lasts, ends - self.selected)
        return np.flatnonzero((begun > finished) & (self.selected > 0))


def windows(chunks: Chunks, rng: np.random.Generator, start: int) -> Iterator[list[Chunk]]:
    """Deals the chunks into windows, and yields those from `start` on.

    Each run of as many chunks as there are windows gives one chunk to each window. So every
    window samples the whole source evenly, however that is sorted.
    """
    wanted = np.flatnonzero(chunks.selected)
    count = max(1, -(-int(chunks.rows[wanted].sum()) // chunks.window_rows))
    runs = np.append(wanted, np.full(-len(wanted) % count, -1)).reshape(-1, count)
    dealt = rng.permuted(runs, axis=1)
    for number in range(start, count):
        yield [chunks.chunk(index, number) for index in dealt[:, number].tolist() if index >= 0]
