"""Packs encoded rows into batches whose shapes seldom change."""

import math
from collections.abc import Iterable

import numpy as np

from estimators.data.rows import Ragged, Rows
from estimators.encoding import pack_kernels as kernels
from estimators.encoding.batch import Batch, Layout
from estimators.encoding.encoder import Encoder
from estimators.encoding.ids import MISSING
from estimators.errors import DataError
from estimators.feature_column import _kinds as kinds

LABELS, EXTRAS = "labels/", "extras/"
"""Rows whose names start so pass through to the batch's fields of that name."""

# How much room a row buffer gets beyond what a batch needed: at first, and after each overflow.
_HEADROOM = (1.05, 1.3, 2.0, math.inf)


class Packer:
    """Lays rows out in capacities that are fitted to the data and only grow.

    Args:
        encoder: What made the rows.
        deduplicate: Whether to give batches row buffers, as the train step needs.
        layout: Where to go on from, such as the layout of the last batch before a checkpoint.
    """

    def __init__(self, encoder: Encoder, *, deduplicate: bool, layout: Layout | None = None):
        self._encoder, self._deduplicate = encoder, deduplicate
        self._streams = np.array([lookup.stream for lookup in encoder.lookups], np.int64)
        self._spaces = np.array([lookup.space for lookup in encoder.lookups], np.int64)
        self._by_space = np.argsort(self._spaces, kind="stable")
        columns = [encoder.streams[stream] for stream in self._streams]
        self._sequences = sequence_lookups(encoder)
        self._weighted = [i for i, c in enumerate(columns) if isinstance(c, kinds.WeightedColumn)]
        self._is_pooled = np.array([not column.is_sequence for column in columns], bool)
        self._adopt(layout or Layout(bags=tuple(self._weighted)))

    def _adopt(self, layout: Layout) -> None:
        self._layout = layout
        self._bags = np.array(layout.bags, np.int64)
        self._singles = np.array(single_lookups(self._encoder, layout), np.int64)
        self._starts = np.array(layout.starts, np.int64)

    def __call__(self, rows: Rows) -> Batch:
        counts = rows["counts"].astype(np.int32)
        size = len(counts)
        positions, examples, starts, several = kernels.by_lookup(
            rows["ids"].values, counts, self._streams
        )
        steps = [
            Ragged.from_lengths(*self._sequence(i, positions, starts, counts))
            for i in self._sequences
        ]
        steps += [rows[f"steps/{i}"] for i in range(len(self._encoder.number_sequences))]
        distinct, found = positions, None
        if self._deduplicate:  # This rewrites `positions`, of which `steps` holds views.
            distinct, found = kernels.deduplicate(
                positions, starts, self._spaces, self._by_space, len(self._encoder.space_sizes)
            )
        self._fit(size, several, starts, steps, found)
        layout = self._layout
        bags = kernels.lay_bags(positions, examples, starts, self._bags, layout.bag_capacity, size)
        return Batch(
            layout=layout,
            numbers=rows["numbers"],
            singles=kernels.lay_singles(positions, examples, starts, self._singles, size),
            bags=bags if layout.bags else None,
            bag_weights={i: self._weights(i, rows, positions, starts) for i in self._weighted},
            sequences=tuple(map(self._pad, range(len(steps)), steps)),
            rows=None if found is None else kernels.lay_rows(distinct, found, self._starts),
            labels=_under(LABELS, rows),
            extras=_under(EXTRAS, rows),
        )

    def _sequence(
        self, lookup: int, positions: np.ndarray, starts: np.ndarray, counts: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        return positions[starts[lookup] : starts[lookup + 1]], counts[:, self._streams[lookup]]

    def _weights(
        self, lookup: int, rows: Rows, positions: np.ndarray, starts: np.ndarray
    ) -> np.ndarray:
        known = positions[starts[lookup] : starts[lookup + 1]] >= 0
        weights = rows[f"weights/{self._streams[lookup]}"].values[known]
        return np.pad(weights, (0, self._layout.bag_capacity - len(weights)))

    def _step_width(self, index: int) -> int:
        index -= len(self._sequences)
        return 1 if index < 0 else self._encoder.number_sequences[index].width

    def _pad(self, index: int, steps: Ragged) -> tuple[np.ndarray, np.ndarray]:
        """Returns one sequence column padded to its capacity, and its lengths."""
        capacity, width = self._layout.steps[index], self._step_width(index)
        lengths = (steps.lengths // width).astype(np.int32)
        filled = np.arange(capacity) < lengths[:, None]
        if index >= len(self._sequences):
            default = self._encoder.number_sequences[index - len(self._sequences)].default_value
            padded = np.full((*filled.shape, width), default, np.float32)
            padded[filled] = steps.values.reshape(-1, width)
            return padded, lengths
        padded = np.full(filled.shape, MISSING, np.int32)
        padded[filled] = steps.values
        ends = np.where(padded != MISSING, np.arange(1, capacity + 1, dtype=np.int32), 0)
        return np.maximum(padded, -1), ends.max(axis=1)

    def _fit(
        self,
        size: int,
        several: np.ndarray,
        starts: np.ndarray,
        steps: list[Ragged],
        found: np.ndarray | None,
    ) -> None:
        """Grows the layout, if this batch needs more of anything."""
        old = self._layout
        bags, bag_capacity = old.bags, old.bag_capacity
        if several[self._singles].any():
            bags = tuple(sorted({*bags, *np.flatnonzero(several & self._is_pooled).tolist()}))
        if bags:
            longest = int(np.diff(starts)[list(bags)].max())
            if longest > bag_capacity or not bag_capacity:
                bag_capacity = _power_of_two(max(longest * 1.1, 8))
        lengths = [int(s.lengths.max()) // self._step_width(i) for i, s in enumerate(steps)]
        padded = tuple(
            had if length <= had else _power_of_two(length)
            for length, had in zip(lengths, old.steps or [max(n, 1) for n in lengths], strict=True)
        )
        grown = (bags, bag_capacity, padded) != (old.bags, old.bag_capacity, old.steps)
        capacities, growths = old.capacities, old.growths
        if found is not None:
            overflow = capacities is not None and bool((found > np.diff(self._starts)).any())
            if grown or overflow or capacities is None:
                growths = min(growths + (overflow and not grown), len(_HEADROOM) - 1)
                most = np.full(len(self._streams), size)
                most[list(bags)] = bag_capacity
                most[self._sequences] = size * np.array(padded[: len(self._sequences)], np.int64)
                capacities = self._capacities(found, most, _HEADROOM[growths])
        if grown or capacities != old.capacities:
            self._adopt(Layout(bags, bag_capacity, padded, capacities, growths))

    def _capacities(self, found: np.ndarray, most: np.ndarray, headroom: float) -> tuple[int, ...]:
        """Returns room for the distinct ids found, and for the noise in that count."""
        sizes = self._encoder.space_sizes
        limits = np.minimum(np.bincount(self._spaces, most, len(sizes)), sizes)
        wanted = np.ceil(((found + 1) * headroom + 4 * np.sqrt(found)) / 32) * 32
        fitted = np.maximum(np.minimum(wanted, limits), self._layout.capacities or 1)
        return tuple(fitted.astype(int).tolist())


def sequence_lookups(encoder: Encoder) -> list[int]:
    """Returns the lookups in the order of `Batch.sequences`."""
    return [
        i for i, (stream, _) in enumerate(encoder.lookups) if encoder.streams[stream].is_sequence
    ]


def single_lookups(encoder: Encoder, layout: Layout) -> list[int]:
    """Returns the lookups in the order of the columns of `Batch.singles`."""
    others = {*layout.bags, *sequence_lookups(encoder)}
    return [i for i in range(len(encoder.lookups)) if i not in others]


def check_equal_lengths(batch: Batch, groups: Iterable[Iterable[tuple[str, int]]]) -> None:
    """Checks that the sequences of each group, given by name and place, are equally long."""
    for (first, place), *others in groups:
        expected = batch.sequences[place][1]
        for name, other in others:
            lengths = batch.sequences[other][1]
            if (differ := np.flatnonzero(lengths != expected)).size:
                row = differ[0]
                raise DataError(
                    f"Row {row} of a batch has {expected[row]} steps in {first!r} but "
                    f"{lengths[row]} in {name!r}. Sequences that go into one "
                    "`sequence_input_layer` must be equally long."
                )


def _power_of_two(at_least: float) -> int:
    return 1 << (math.ceil(at_least) - 1).bit_length()


def _under(prefix: str, rows: Rows) -> dict[str, np.ndarray]:
    return {name[len(prefix) :]: value for name, value in rows.items() if name.startswith(prefix)}
