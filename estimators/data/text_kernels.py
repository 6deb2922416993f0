"""Compiled passes over Arrow text, in which value `i` is `data[offsets[i]:offsets[i + 1]]`.

Arrow has functions for each of these jobs, but they take 1.5 to 5 times as long.
"""

import numpy as np
from numpy import uint64

from estimators.data.compiled import PADDING, copy, find, helper, int64, kernel, starts_with

_EXACT_DIGITS = 15
_POWERS_OF_TEN = np.array([float(10**power) for power in range(_EXACT_DIGITS + 1)])


@kernel
def find_words(
    offsets: np.ndarray,
    data: np.ndarray,
    ends: np.ndarray,
    words: np.ndarray,
    first: np.ndarray,
    found: np.ndarray,
) -> None:
    """Flags the texts that are among `words`, which start with one of the `first` bytes."""
    for i in range(len(found)):
        start, stop = int64(offsets[i]), int64(offsets[i + 1])
        while start < stop and (data[uint64(start)] == 32 or data[uint64(start)] == 9):
            start += 1
        found[i] = start == stop and first[256]
        if start == stop or not first[data[uint64(start)]]:
            continue
        while data[stop - 1] == 32 or data[stop - 1] == 9:
            stop -= 1
        for w in range(len(ends) - 1):
            if ends[w + 1] - ends[w] == stop - start:
                k = 0
                while start + k < stop and data[start + k] == words[ends[w] + k]:
                    k += 1
                found[i] |= start + k == stop


@helper
def _trim(data: np.ndarray, start: int, stop: int) -> tuple[int, int]:
    while start < stop and (data[uint64(start)] == 32 or 9 <= data[uint64(start)] <= 13):
        start += 1
    while start < stop and (data[uint64(stop - 1)] == 32 or 9 <= data[uint64(stop - 1)] <= 13):
        stop -= 1
    return start, stop


@kernel
def split(
    offsets: np.ndarray,
    data: np.ndarray,
    valid: np.ndarray,
    mark: np.ndarray,
    rows: np.ndarray,
    ends: np.ndarray,
    out: np.ndarray,
) -> None:
    """Copies the trimmed parts of each valid text to `out`, with offsets for parts and for rows."""
    count = filled = ends[0] = 0
    for row in range(len(valid)):
        start, stop = _trim(data, int64(offsets[row]), int64(offsets[row + 1]))
        while valid[row] and start <= stop:
            end = find(data, start, stop, (int64(mark[0]),))
            while len(mark) > 1 and end < stop and not starts_with(data[:stop], end, mark):
                end = find(data, end + 1, stop, (int64(mark[0]),))
            low, high = _trim(data, start, end)
            if high + PADDING <= len(data):
                copy(data, low, high, out, filled)
            else:
                for i in range(high - low):
                    out[filled + i] = data[low + i]
            count, filled, start = count + 1, filled + high - low, end + len(mark)
            ends[uint64(count)] = filled
        rows[row + 1] = count


@kernel
def read_decimals(offsets: np.ndarray, data: np.ndarray, numbers: np.ndarray) -> bool:
    """Reads texts such as `-12.5`, and gives NaN for one with no digit.

    Returns false if a text has another form. The digits and the power of ten are exact as floats,
    so their quotient is rounded correctly.
    """
    for row in range(len(numbers)):
        start, stop = int64(offsets[row]), int64(offsets[row + 1])
        negative = start < stop and data[uint64(start)] == 45
        whole, point = 0, stop
        for i in range(start + negative, stop):
            digit = int64(data[uint64(i)]) - 48
            if 0 <= digit <= 9:
                whole = 10 * whole + digit
            elif digit == -2 and point == stop:
                point = i
            else:
                return False
        digits = stop - start - negative - (point < stop)
        if digits > _EXACT_DIGITS:
            return False
        size = whole / _POWERS_OF_TEN[uint64(max(stop - point - 1, 0))]
        numbers[row] = size * (1 - 2 * negative) if digits else np.nan
    return True
