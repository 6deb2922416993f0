"""Decides which rows are read, and which of them together. It decodes nothing."""

import dataclasses
import fractions
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from estimators.data.parts import Keys, Load, Part

# However long its records are, a block of this many pieces has offsets that fit in an int32.
_BLOCK_ROWS, _BLOCK_BYTES, _BLOCK_PIECES = 16384, 4 << 20, 24


class Piece(NamedTuple):
    """Consecutive rows, which start at `row` in their part and at `first` in the source.

    `locate` must be called, if at all, before the next piece is asked for.
    """

    part: Part
    row: int
    first: int
    rows: int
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

    def count(self, piece: Piece) -> int:
        return int(self.before(piece.first + piece.rows) - self.before(piece.first))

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
    parts: Sequence[Part], keys: Callable[[Part], Keys], selection: Selection
) -> Iterator[Piece]:
    """Yields the pieces that hold selected rows, scanning no further than it has to."""
    first = 0
    for part in parts:
        row = 0
        for rows, locate in part.walk(keys(part)):
            piece = Piece(part, row, first + row, rows, locate)
            if selection.count(piece):
                yield piece
            row += rows
        first += row


def number_blocks(pieces: Iterable[Piece]) -> Iterator[tuple[int, Piece]]:
    """Gives consecutive pieces one number while they fit in a block, which is decoded at once."""
    number, fullness = 0, 0.0
    for piece in pieces:
        share = max(
            piece.rows / _BLOCK_ROWS,
            piece.rows * piece.part.row_bytes / _BLOCK_BYTES,
            1 / _BLOCK_PIECES,
        )
        if fullness and fullness + share > 1:
            number, fullness = number + 1, 0.0
        fullness += share
        yield number, piece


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
    wanted = np.flatnonzero(np.diff(selection.before(firsts)))
    rows = int(np.diff(firsts)[wanted].sum())
    count = max(1, -(-rows // min(part.window_rows for part in parts)))
    runs = np.append(wanted, np.full(-len(wanted) % count, -1)).reshape(-1, count)
    dealt = rng.permuted(runs, axis=1)

    def piece(index: int) -> Piece:
        owner = int(np.searchsorted(part_starts, index, side="right")) - 1
        part, first, origin = parts[owner], int(firsts[index]), int(part_starts[owner])
        locate = functools.partial(part.locate, index - origin, keys(part))
        return Piece(
            part, first - int(firsts[origin]), first, int(firsts[index + 1]) - first, locate
        )

    for number in range(start, count):
        yield number, [piece(index) for index in dealt[:, number].tolist() if index >= 0]
