"""Remembers when each row of a large table last changed, so that a delta export need not search.

A state of the model gets a random name when it is saved or exported, and a period is the time
between two such states. Steps are no use as names, since a run that goes back to a checkpoint takes
the same steps again, perhaps with other results.
"""

import bisect
import dataclasses
import functools
import secrets
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np

from estimators.checkpoint.arrays import LazyArray, RowReader, gather
from estimators.checkpoint.base import EXTRA_PREFIX, Checkpoint
from estimators.checkpoint.moves import Move

# The number is that of the format. A log of any other is passed over, which costs only time.
_PREFIX = "row_log/1/"
_STATES = _PREFIX + "states"
_MOST_STATES = 255
_FORGOTTEN_AT_ONCE = 64
_RECENT_SHARE = 1 / 32


class RowLog:
    """The period in which each row last changed, as one byte.

    Args:
        sizes: The number of rows of each table. Every change to one of them must be recorded.

    Attributes:
        periods: The byte of each row, for all tables end to end.
        places: Where each table lies in `periods`.
    """

    def __init__(self, sizes: Mapping[str, int]) -> None:
        ends = np.cumsum([0, *sizes.values()]).tolist()
        self.periods = np.zeros(ends[-1], np.uint8)
        self.places = {name: slice(*ends[i : i + 2]) for i, name in enumerate(sizes)}
        # Period `i` ends with state `i`.
        self._states: list[int] = []
        self._is_named = False

    @classmethod
    def of_checkpoint(cls, checkpoint: Checkpoint) -> Self:
        """Returns the log that was saved with a checkpoint, or else an empty one."""
        extras = checkpoint.extras
        stored = {
            n: extras[key] for n in checkpoint.arrays if (key := _key("periods", n)) in extras
        }
        log = cls({name: periods.shape[0] for name, periods in stored.items()})
        for name, periods in stored.items():
            log.periods[log.places[name]] = periods[...]
        if stored:
            log._states = extras[_STATES][...].tolist()
            log._is_named = True
        return log

    @property
    def sizes(self) -> dict[str, int]:
        return {name: place.stop - place.start for name, place in self.places.items()}

    def after(self, moves: Mapping[str, Sequence[Move]]) -> Self:
        """Returns the log once rows have been moved, added or reset, as a vocabulary's are."""
        sources = {name: move.sources for name in self.places for move in moves.get(name, ())}
        log = type(self)(self.sizes | {name: len(own) for name, own in sources.items()})
        log._states = list(self._states)  # noqa: SLF001
        for name, place in self.places.items():
            periods = log.periods[log.places[name]]
            periods[: self.sizes[name]] = self.periods[place][: len(periods)]
            if name in sources:
                periods[sources[name] != np.arange(len(periods))] = log.begin_change()
        return log

    def begin_change(self) -> int:
        """Returns the period to write for each row that is about to change."""
        self._is_named = False
        return len(self._states)

    def name_state(self) -> int:
        """Returns the name of the present state, and ends the period."""
        if not self._is_named:
            if len(self._states) == _MOST_STATES:
                del self._states[:_FORGOTTEN_AT_ONCE]
                self.periods -= np.minimum(self.periods, _FORGOTTEN_AT_ONCE)
            self._states.append(secrets.randbits(53))
            self._is_named = True
        return self._states[-1]

    def changed_since(self, state: int | None) -> dict[str, np.ndarray]:
        """Returns the ids that have changed in each table, or nothing if the state is not known."""
        if state not in self._states:
            return {}
        period = self._states.index(state)
        return {n: np.flatnonzero(self.periods[own] > period) for n, own in self.places.items()}

    def to_arrays(self, variables: Mapping[str, LazyArray]) -> dict[str, LazyArray]:
        """Returns the further arrays in which a checkpoint keeps the log.

        That includes a copy of the rows that changed last. Without it, an export from the
        checkpoint would have to read the whole table, since changed rows lie in every block.
        """
        if not self.places:
            return {}
        self.name_state()
        extras: dict[str, LazyArray] = {_STATES: np.array(self._states, np.int64)}
        for name, place in self.places.items():
            extras[_key("periods", name)] = self.periods[place]
            if isinstance(table := variables[name], RowReader) and table.take:
                ids = self._recent_ids(self.periods[place])
                extras[_key("recent_ids", name)] = ids.astype(np.int32)
                extras[_key("recent_rows", name)] = table.take(ids)
        return {EXTRA_PREFIX + name: array for name, array in extras.items()}

    def _recent_ids(self, periods: np.ndarray) -> np.ndarray:
        """Returns the rows of as many of the latest periods as make a small share of the table."""

        def are_few(after: int) -> bool:
            return int(np.count_nonzero(periods > after)) <= _RECENT_SHARE * len(periods)

        after = bisect.bisect_left(range(len(self._states)), True, key=are_few)
        return np.flatnonzero(periods > after)


def with_recent_rows(checkpoint: Checkpoint) -> dict[str, LazyArray]:
    """Returns a checkpoint's arrays, from which `gather` takes recently changed rows quickly."""

    def take(name: str, ids: np.ndarray) -> np.ndarray:
        recent = checkpoint.extras[_key("recent_ids", name)][...]
        places = np.searchsorted(recent, ids)
        if np.array_equal(np.append(recent, -1)[places], ids):
            return gather(checkpoint.extras[_key("recent_rows", name)], places)
        return gather(checkpoint.arrays[name], ids)

    return {
        name: dataclasses.replace(array, take=functools.partial(take, name))
        if isinstance(array, RowReader) and _key("recent_ids", name) in checkpoint.extras
        else array
        for name, array in checkpoint.arrays.items()
    }


def _key(part: str, table: str) -> str:
    return f"{_PREFIX}{part}/{table}"
