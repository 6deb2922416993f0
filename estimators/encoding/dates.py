"""Reads dates and times, and takes numbers out of them."""

import contextlib
import datetime
import functools
import re
from collections.abc import Callable

import numpy as np
import pyarrow as pa

from estimators.data import buffers
from estimators.data.text import BadValue, show

_ISO = re.compile(r"\d{4}-\d\d-\d\d")
_EPOCH = datetime.date(1970, 1, 1).toordinal()
PARTS: dict[str, Callable[[datetime.datetime], int]] = {
    "days": lambda time: time.toordinal() - _EPOCH,
    "year": lambda time: time.year,
    "month": lambda time: time.month,
    "day": lambda time: time.day,
    "weekday": lambda time: time.weekday(),
    "hour": lambda time: time.hour,
}


@functools.lru_cache(1 << 15)  # Each part of a date is a column, and reads the same block.
def parse(word: bytes, format: str | None) -> datetime.datetime | None:
    """Returns the time that is written in `format`, or else as in ISO 8601, if there is one."""
    text = word.decode(errors="replace").strip()
    if format is not None:
        with contextlib.suppress(ValueError):
            return datetime.datetime.strptime(text, format)
    with contextlib.suppress(ValueError):
        return datetime.datetime.fromisoformat(text) if _ISO.match(text) else None
    return None


def read_part(words: pa.Array, part: str, format: str | None) -> pa.Array:
    """Returns that part of each date in a `binary` array, or raises `BadValue`.

    >>> read_part(pa.array([b"2024-02-29", b"", b"1/3/2024"]), "weekday", "%d/%m/%Y").to_pylist()
    [3.0, None, 4.0]
    """
    coded, take = words.dictionary_encode(), PARTS[part]
    codes = buffers.numbers(coded.indices, -1)
    numbers = np.full(len(coded.dictionary) + 1, np.nan)
    for code, word in enumerate(coded.dictionary.to_pylist()):
        if time := parse(word, format):
            numbers[code] = take(time)
        elif word.strip():
            raise BadValue(int((codes == code).argmax()), _why_not(word, format))
    return buffers.without(buffers.wrap(numbers[codes]), np.isnan(numbers)[codes])


def _why_not(word: bytes, format: str | None) -> str:
    expected = "such as 2024-01-31 or 2024-01-31 17:30" if format is None else f"as in {format!r}"
    return (
        f"should be a date {expected}, but is {show(word)}. Mend it, set the column's "
        "`date_format`, or add it to `na_values` if it stands for a missing value."
    )
