"""Decides which rows are read, and which of them together. It decodes nothing."""

import dataclasses
import fractions
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from estimators.data.parts import Keys, Load, Part

_BLOCK_ROWS, _BLOCK_BYTES, _BLOCK_PIECES = 16384, 4 << 20, 24
"""Stored positions count blocks, so these cannot change."""


class Piece(NamedTuple):
    """Consecutive rows, which start at `row` in their part and at `first` in the source.

    Of its `rows`, so many are `selected`. `locate` must be called, if at all, before the next piece
    is asked for.
    """

    part: Part
    row: int
    first: int
    rows: int
    selected: int
    locate: Callable[[], Load]


class Split(NamedTuple):
    fraction: float
    held_out: bool


@dataclasses.dataclass(frozen=True)
class Selection:
    """The rows that remain after each of `splits`, and of those the ones from `low` to `high`."""

    splits: tuple[Split, ...] = ()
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

    def mask(self, piece: Piece) -> np.ndarray:
        return np.diff(self.before(np.arange(piece.first, piece.first + piece.rows + 1))) > 0

    def shared(self, parts: Sequence[Part], host: int, hosts: int) -> "Selection":
        """Narrows to one host's consecutive run of rows."""
        if hosts == 1:
            return self
        total = int(self.before(sum(int(part.counts().sum()) for part in parts)))
        return Selection(self.splits, -(-total * host // hosts), -(-total * (host + 1) // hosts))


@functools.cache
def _ratio(fraction: float) -> tuple[int, int]:
    return fractions.Fraction(fraction).limit_denominator(10**6).as_integer_ratio()


def in_order(
    parts: Sequence[Part], keys: Callable[[Part], Keys], selection: Selection, blocks: int = 1
) -> Iterator[Piece]:
    """Yields the pieces that hold selected rows, for tasks of so many `blocks`."""
    first = before = 0
    for part in parts:
        row, together = 0, max(int(blocks / _fullness(part.piece_rows, part)), 1)
        for rows, locate in part.walk(keys(part), together):
            after = selection.before(first + row + rows)
            if after > before:
                yield Piece(part, row, first + row, rows, after - before, locate)
            row, before = row + rows, after
        first += row


def _fullness(rows: int, part: Part) -> float:
    """Returns how much of a block a piece fills."""
    return max(rows / _BLOCK_ROWS, rows * part.row_bytes / _BLOCK_BYTES, 1 / _BLOCK_PIECES)


class Task(NamedTuple):
    """Pieces that one thread decodes at once, each with its `Load` and the number of its block."""

    pieces: list[Piece]
    loads: list[Load]
    blocks: list[int]


def tasks(pieces: Iterable[Piece], blocks: int = 1, start: int = 0) -> Iterator[Task]:
    """Groups pieces into tasks of up to so many `blocks`, from the block `start` on.

    A task that has a block's worth ends with its part, so that one row group is one task.
    """
    task, number, in_block, in_task = Task([], [], []), 0, 0.0, 0.0
    for piece in pieces:
        share = _fullness(piece.rows, piece.part)
        if in_block and in_block + share > 1:
            number, in_block = number + 1, 0.0
        in_block += share
        if number < start:
            continue
        if in_task and in_task + share > (blocks if piece.row else 1):
            yield task
            task, in_task = Task([], [], []), 0.0
        in_task += share
        task.pieces.append(piece)
        task.loads.append(piece.locate())
        task.blocks.append(number)
    if task.pieces:
        yield task


def windows(
    parts: Sequence[Part],
    keys: Callable[[Part], Keys],
    selection: Selection,
    rng: np.random.Generator,
    start: int,
) -> Iterator[tuple[int, list[Piece]]]:
    """Deals the pieces into windows, and yields those from `start` on.

    Each run of as many pieces as there are windows gives one piece to each window. So every
    window samples the whole source evenly, however that is sorted.
    """
    counts = [part.counts(shuffling=selection == Selection(selection.splits)) for part in parts]
    part_starts = np.cumsum([0, *map(len, counts)])
    firsts = np.concatenate([[0], np.cumsum(np.concatenate(counts))]).astype(np.int64)
    selected = np.diff(selection.before(firsts))
    wanted = np.flatnonzero(selected)
    rows = int(np.diff(firsts)[wanted].sum())
    count = max(1, -(-rows // min(part.window_rows for part in parts)))
    runs = np.append(wanted, np.full(-len(wanted) % count, -1)).reshape(-1, count)
    dealt = rng.permuted(runs, axis=1)

    def piece(index: int) -> Piece:
        owner = int(np.searchsorted(part_starts, index, side="right")) - 1
        part, first, origin = parts[owner], int(firsts[index]), int(part_starts[owner])
        locate = functools.partial(part.locate, index - origin, keys(part))
        size = int(firsts[index + 1]) - first
        return Piece(part, first - int(firsts[origin]), first, size, int(selected[index]), locate)

    for number in range(start, count):
        yield number, [piece(index) for index in dealt[:, number].tolist() if index >= 0]
