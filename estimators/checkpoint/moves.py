"""Moves the parts of a variable to where another model has them, such as the rows of words."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from estimators.checkpoint.arrays import LazyArray, RowReader, is_on_device, take


class Move(NamedTuple):
    """How one axis of a variable differs between an old model and a new one.

    Attributes:
        axis: Which axis.
        sources: For each place along it in the new model, that in the old one, or -1 for none.
        old_size: Its length in the old model.
        zero: Whether the places with no source start at zero, and not at their initial values.
    """

    axis: int
    sources: np.ndarray
    old_size: int
    zero: bool = False

    @property
    def changes_nothing(self) -> bool:
        return np.array_equal(self.sources, np.arange(self.old_size))


def moved(
    old: LazyArray, fresh: LazyArray, moves: Sequence[Move], *, is_slot: bool = False
) -> LazyArray | None:
    """Returns `fresh` with the parts of `old` in their new places, or `None` if they do not fit.

    A slot's new places always keep their initial values.

    >>> moved(np.array([10, 11, 12]), np.array([7, 8]), [Move(0, np.array([2, -1]), 3)])[...]
    array([12,  8])
    """
    old_shape = list(fresh.shape)
    for move in moves:
        if fresh.shape[move.axis : move.axis + 1] != move.sources.shape:
            return None
        old_shape[move.axis] = move.old_size
    if not moves or tuple(old_shape) != old.shape:
        return None
    zeroed = [move for move in moves if move.zero and not is_slot]
    if len(moves) == 1 and moves[0].axis < 2 and not zeroed:  # Tables go a block at a time.
        return take(old, moves[0].sources, fresh, moves[0].axis)

    @functools.cache
    def whole() -> np.ndarray:
        result = np.array(fresh[...])
        for move in zeroed:
            np.moveaxis(result, move.axis, 0)[move.sources < 0] = 0
        targets = [np.arange(size) for size in fresh.shape]
        sources = list(targets)
        for move in moves:
            targets[move.axis] = np.flatnonzero(move.sources >= 0)
            sources[move.axis] = move.sources[targets[move.axis]]
        result[np.ix_(*targets)] = old[...][np.ix_(*sources)]
        return result

    def read(start: int, stop: int) -> np.ndarray:
        return whole()[start:stop].copy()

    return RowReader(fresh.shape, fresh.dtype, read, on_device=is_on_device(old, fresh))
