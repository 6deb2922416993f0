"""The compiled loops that de-duplicate a batch's ids and pad them to fixed shapes.

Between the loops, lookup `i` has its ids, or their positions, at `starts[i]:starts[i + 1]` of one
flat array. Negative ones are unknown or missing.
"""

import numpy as np

from estimators.data.compiled import array_kernel
from estimators.encoding.batch import NO_ROW

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_BAND = 128  # This many rows stay in the L1 cache while each lookup takes its ids from them.


@array_kernel
def by_lookup(
    ids: np.ndarray, counts: np.ndarray, streams: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Regroups ids that come row by row.

    Returns:
        The ids, the example of each, `starts`, and whether a lookup has several in one example.
    """
    size, width = counts.shape
    totals = np.zeros(width, np.int64)
    for row in range(size):
        for stream in range(width):
            totals[stream] += counts[row, stream]
    starts = np.zeros(len(streams) + 1, np.int64)
    for i in range(len(streams)):
        starts[i + 1] = starts[i] + totals[streams[i]]
    grouped, examples = np.empty(starts[-1], np.int32), np.empty(starts[-1], np.int32)
    several, ends = np.zeros(len(streams), np.bool_), starts[:-1].copy()
    firsts, seen = np.empty((_BAND, width), np.int32), 0
    for top in range(0, size, _BAND):
        band = counts[top : top + _BAND]
        for row in range(len(band)):
            for stream in range(width):
                firsts[row, stream] = seen
                seen += band[row, stream]
        for i in range(len(streams)):
            own, filled = np.uint64(streams[i]), np.uint64(ends[i])
            for row in range(len(band)):
                first, count = np.uint64(firsts[row, own]), band[row, own]
                if count == 1:  # The usual case, which entering a loop would make twice as slow.
                    grouped[filled], examples[filled] = ids[first], top + row
                    filled += np.uint64(1)
                    continue
                several[i] |= count > 1
                for j in range(count):
                    grouped[filled], examples[filled] = ids[first + np.uint64(j)], top + row
                    filled += np.uint64(1)
            ends[i] = filled
    return grouped, examples, starts, several


@array_kernel
def deduplicate(
    ids: np.ndarray, starts: np.ndarray, spaces: np.ndarray, by_space: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Overwrites each id with its position among the distinct ids of its space.

    Returns:
        The distinct ids, space after space, and how many each of the `count` spaces has.
    """
    totals = np.zeros(count, np.int64)
    for i in range(len(spaces)):
        totals[spaces[i]] += starts[i + 1] - starts[i]
    distinct, found = np.empty(len(ids) + 1, np.int32), np.zeros(count, np.int64)
    # An open-addressed table of places in `distinct`. Those of earlier spaces count as empty.
    bits = 2
    for total in totals:
        while 1 << bits < 4 * total:
            bits += 1
    places = np.full(1 << bits, -1, np.int32)
    mask, shift = np.uint64(len(places) - 1), np.uint64(64 - bits)
    filled, first, space = 0, 0, -1
    for i in by_space:
        if spaces[i] != space:
            first, space = filled, spaces[i]
        own = ids[starts[i] : starts[i + 1]]
        for j in range(len(own)):
            value = own[j]
            if value < 0:
                continue
            slot = (np.uint64(value) * _GOLDEN) >> shift
            while places[slot] >= first and distinct[np.uint64(places[slot])] != value:
                slot = (slot + np.uint64(1)) & mask
            if places[slot] < first:
                places[slot], distinct[filled] = filled, value
                filled += 1
            own[j] = places[slot] - first
        found[space] = filled - first
    return distinct, found


@array_kernel
def pack_rows(distinct: np.ndarray, found: np.ndarray, starts: np.ndarray) -> np.ndarray:
    rows = np.full(starts[-1], NO_ROW, np.int32)
    taken = 0
    for space in range(len(found)):
        for j in range(found[space]):
            rows[starts[space] + j] = distinct[taken + j]
        taken += found[space]
    return rows


@array_kernel
def pack_singles(
    positions: np.ndarray, examples: np.ndarray, starts: np.ndarray, lookups: np.ndarray, size: int
) -> np.ndarray:
    singles = np.full((size, len(lookups)), -1, np.int32)
    for place in range(len(lookups)):
        own = slice(starts[lookups[place]], starts[lookups[place] + 1])
        own_positions, own_examples = positions[own], examples[own]
        for j in range(len(own_positions)):
            singles[np.uint64(own_examples[j]), place] = max(own_positions[j], -1)
    return singles


@array_kernel
def pack_bags(
    positions: np.ndarray,
    examples: np.ndarray,
    starts: np.ndarray,
    lookups: np.ndarray,
    shape: tuple[int, int, int],
) -> np.ndarray:
    """`shape` is the number of devices, and each device's number of examples and capacity."""
    shares, size, capacity = shape
    bags = np.empty((len(lookups), 2, shares, capacity), np.int32)
    for place in range(len(lookups)):
        j, stop = starts[lookups[place]], starts[lookups[place] + 1]
        for share in range(shares):
            own_positions, own_examples = bags[place, 0, share], bags[place, 1, share]
            filled, first = 0, share * size
            while j < stop and examples[j] < first + size:
                if positions[j] >= 0:
                    own_positions[filled], own_examples[filled] = positions[j], examples[j] - first
                    filled += 1
                j += 1
            own_positions[filled:], own_examples[filled:] = -1, size
    return bags
