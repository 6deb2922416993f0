"""The fixed-shape arrays that a step takes."""

import dataclasses
import functools
import itertools
from collections.abc import Collection
from typing import Any, NamedTuple

NO_ROW = 2**31 - 1
"""Fills the unused places of a row buffer. It lies past the end of every table."""

SINGLE, BAG, DENSE, SEQUENCE = range(4)
"""The kinds of lookup: one row per example, a bag of rows, row `i` for example `i`, a sequence."""

NEGATIVE_SAMPLE_RATE = "(negative_sample_rate)"
"""The key among a batch's `extras` of the share of negative rows that was kept, for the head."""

LOGIT_OFFSET = "offset of the logit"
"""The key, among what a model has learned, of a number that its binary head adds to each logit."""

GROUPS = "(groups)"
"""The key among a `model_fn`'s features of `int32[batch]` group numbers, with -1 for padding."""


class Place(NamedTuple):
    """Where a lookup lies in a batch: its `number` among those of its `kind`."""

    kind: int
    number: int


@dataclasses.dataclass(frozen=True)
class Layout:
    """The static part of a batch. A step compiles once for each layout and batch size.

    Attributes:
        bags: The lookups that have had several ids in one example, or have weights.
        bag_capacity: The number of places that each of them has.
        steps: The padded length of each sequence: those of ids, then those of numbers.
        capacities: The size of each id space's row buffer; `None` if ids are left as they are.
        growths: How often the row buffers have grown.
    """

    bags: tuple[int, ...] = ()
    bag_capacity: int = 0
    steps: tuple[int, ...] = ()
    capacities: tuple[int, ...] | None = None
    growths: int = dataclasses.field(default=0, compare=False)

    def to_json(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Layout":
        fields: Any = {k: tuple(v) if isinstance(v, list) else v for k, v in stored.items()}
        return cls(**fields)

    @classmethod
    def holding(cls, layouts: Collection["Layout"]) -> "Layout":
        """Returns the smallest layout that holds all of `layouts`, which have no row buffers."""
        return cls(
            tuple(sorted({lookup for layout in layouts for lookup in layout.bags})),
            max(layout.bag_capacity for layout in layouts),
            tuple(map(max, itertools.zip_longest(*(own.steps for own in layouts), fillvalue=1))),
        )

    @functools.cached_property
    def starts(self) -> tuple[int, ...]:
        """Where each id space begins in `Batch.rows`."""
        return tuple(itertools.accumulate(self.capacities or (), initial=0))

    def span(self, space: int) -> slice:
        """Returns where an id space's distinct ids lie in `Batch.rows`."""
        return slice(*self.starts[space : space + 2])


class Batch(NamedTuple):
    """Encoded examples.

    A position indexes its space's row buffer, or the table itself if there are no row buffers.
    -1 is no position.

    Attributes:
        layout: Says which array holds each lookup.
        numbers: `float32[batch, width]`, all numeric columns before normalizing.
        singles: `int32[batch, lookups]`, the position for each single-valued lookup.
        bags: `int32[lookups, 2, capacity]`, positions and the example of each, in rising order
            of example. Unused places name the example past the last. On several devices
            `capacity` is two axes, of which the first is the device, and each device's examples
            are counted from 0.
        bag_weights: `float32[capacity]` for each weighted lookup, likewise.
        sequences: `[batch, steps]` positions or `[batch, steps, width]` numbers for each
            sequence, with its `int32[batch]` lengths.
        rows: `int32[sum(capacities)]`, the distinct ids of each space, then `NO_ROW`.
        labels: The encoded labels, by name.
        extras: Further features for the `model_fn`, such as example weights.
    """

    layout: Layout
    numbers: Any
    singles: Any
    bags: Any
    bag_weights: dict[int, Any]
    sequences: tuple[tuple[Any, Any], ...]
    rows: Any
    labels: dict[str, Any]
    extras: dict[str, Any]

    @property
    def size(self) -> int:
        return self.numbers.shape[0]

    def positions(self, place: Place) -> Any:
        """Returns the positions of one lookup."""
        if place.kind == SINGLE:
            return self.singles[:, place.number]
        return (self.bags if place.kind == BAG else self.sequences)[place.number][0]
