"""Finds the fields that hold dates or times, how they are written, and their useful parts."""

import dataclasses
import re
import warnings
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from estimators.data import Dataset, Field
from estimators.data.text import show
from estimators.encoding.dates import parse, read_part
from estimators.encoding.values import flatten
from estimators.feature_column import numeric_column
from estimators.starter.fields import Feature, Role
from estimators.starter.sampling import Values

DateFormat = str | None
"""As `strptime` takes it. `None` is ISO 8601."""

_VALUES_SEEN = 20
_MAY_BE_DATE = re.compile(r"(19|20)\d{6}|\w+[-/. ]\w+(, |[-/. ])\d+( .+)?|\d\d?:\d\d.*")
_ORDERS = ("%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y", "%y %m %d")
_DAYS = (
    *(order.replace(" ", mark) for order in _ORDERS for mark in "-/."),
    *("%Y%m%d", "%d-%b-%Y", "%d-%b-%y", "%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y"),
)
_TIMES = ("%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%H:%M:%S UTC", "%I:%M %p", "%I:%M:%S %p")
_FORMATS = (*_DAYS, *_TIMES, *(f"{day} {time}" for day in _DAYS for time in _TIMES))
_PERIODS = {"hour": 0, "weekday": 7, "day": 31, "month": 365, "days": 1}
"""The parts to use, each with the days that the data must span to cover its cycle."""


def find_formats(
    data: Dataset, fields: Sequence[Values], given: str | None
) -> tuple[dict[str, DateFormat], dict[str, str]]:
    """Returns the format of each field that is a date in every row, and why near misses are not."""
    formats = {}
    problems = {}
    for values in fields:
        if not (candidates := _candidates(values, given)):
            continue
        fitting, problem = _fitting(data, values.key, candidates)
        if problem := problem or _ambiguity(values, fitting):
            problems[values.key] = f"{values.key!r} is not read as a date: {problem}."
            warnings.warn(problems[values.key], stacklevel=3)
        else:
            formats[values.key] = fitting[0]
    return formats, problems


def _candidates(values: Values, given: str | None) -> list[DateFormat]:
    """Returns the formats that read most of the first values."""
    words = values.words(_VALUES_SEEN) if values.lengths.max(initial=0) == 1 else []

    def reads(format: DateFormat) -> bool:
        return 2 * sum(bool(parse(word.encode(), format)) for word in words) > len(words)

    for format in (None, given):
        if reads(format):
            return [format]
    likely = 2 * sum(bool(_MAY_BE_DATE.fullmatch(word)) for word in words) > len(words)
    return list(filter(reads, _FORMATS)) if likely else []


def _fitting(
    data: Dataset, key: str, formats: list[DateFormat]
) -> tuple[list[DateFormat], str | None]:
    """Returns the formats that read every row, or else a message about the row that none reads."""
    field = Field(key, "string")
    for records in data.blocks([field]):
        words, offsets = flatten(records.columns[field])
        for word in filter(None, pc.unique(words).to_pylist()):
            formats = [format for format in formats if parse(word, format)]
            if not formats:
                row = int(np.searchsorted(offsets, pc.index(words, word).as_py(), "right")) - 1
                advice = "Mend it, or name it with --na-value"
                return [], f"{records.where(row)} has {show(word)}. {advice}"
    return formats, None


def _ambiguity(values: Values, formats: Sequence[DateFormat]) -> str | None:
    for word in pc.unique(values.flat["string"]).to_pylist() if formats[1:] else ():
        if len({parse(word, format) for format in formats}) > 1:
            choices = " or ".join(map(repr, formats))
            return f"{show(word)} may be {choices}. Say which with --date-format"
    return None


def parts_of(values: Values, format: DateFormat) -> Iterator[Feature]:
    """Yields each part that varies, and that later dates will share with these."""
    words = values.flat["string"]
    span = np.ptp(read_part(words, "days", format).to_numpy())
    for part, period in _PERIODS.items():
        numbers: pa.Array = read_part(words, part, format)
        if span >= period and (distinct := len(numbers.unique())) > 1:
            date = {"key": values.key, "date_part": part}
            date |= {"date_format": format} if format else {}
            name = numeric_column(values.key, date_part=part).name
            own = dataclasses.replace(values, key=name, flat={"float": numbers})
            yield Feature(own, Role.DATE_PART, distinct, date)
