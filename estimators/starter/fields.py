"""Decides what each field holds, from its values and its name."""

import collections
import dataclasses
import enum
import re
import unicodedata
import warnings
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from estimators.data import Dataset, Field
from estimators.data.text import CURRENCIES, show
from estimators.encoding.dates import parse, read_part
from estimators.encoding.values import flatten
from estimators.feature_column import numeric_column
from estimators.starter.sampling import Values

_VALUES_SEEN = 2000
"""How many values are enough to see how a field is written."""

_ID_NAME = re.compile(
    r"(?i:(^|[\W_])(ids?|code|key|uid|zip|zipcode|postcode|sku))$|[a-z](Id|ID)s?$"
)
_NUMBER = re.compile(
    rf"[+-]?[{CURRENCIES}]?(\d+([.,]\d{{3}})*[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?(\s?[%{CURRENCIES}])?"
)
_WITH_UNIT = re.compile(r"-?\d[\d.,]*\s[^\W\d]{1,3}")

DateFormat = str | None
"""As `strptime` takes it. `None` is ISO 8601."""

_DATES_SEEN = 20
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


class Role(enum.Enum):
    NUMBER = enum.auto()
    FLAG = enum.auto()
    VECTOR = enum.auto()
    CATEGORY = enum.auto()
    BAG = enum.auto()
    DATE_PART = enum.auto()


@dataclasses.dataclass(frozen=True)
class Feature:
    """A field that the model can use, with the number of distinct values that were sampled.

    For a part of a date, `date` holds the arguments of its `numeric_column`.
    """

    values: Values
    role: Role
    distinct: int
    date: dict[str, str] = dataclasses.field(default_factory=dict)

    @property
    def key(self) -> str:
        return self.values.key

    @property
    def field(self) -> str:
        return self.date.get("key", self.key)

    @property
    def dtype(self) -> str:
        """How to read it as ids: as integers, unless that would make `007` and `7` one."""
        whole = "integer" in self.values.flat and not _zero_padded(self.values)
        return "int64" if whole and -1 not in self.values.flat["integer"].to_numpy() else "string"


@dataclasses.dataclass(frozen=True)
class Unused:
    """A field that is left out. `warn` says that the user may have expected otherwise."""

    key: str
    reason: str
    warn: bool = True


def classify(values: Values, told: Role | None = None) -> Feature | Unused:
    """`told` is `CATEGORY` or `NUMBER`, if the user has said which it is."""
    counts = np.bincount(values.codes())
    if not len(counts):
        return Unused(values.key, "is always missing", warn=False)
    if len(counts) == 1 and np.ptp(values.lengths) == 0:
        return Unused(values.key, "is always the same", warn=False)
    numeric = values.numbers is not None and len(counts) > 1
    if numeric and (told == Role.NUMBER if told else not _is_id(values)):
        role = _numeric_role(values, counts, may_count_rows=not told)
    else:
        role = _categorical_role(values, counts, may_be_unique=bool(told))
    return Unused(values.key, role) if isinstance(role, str) else Feature(values, role, len(counts))


def whole_date(values: Values) -> list[Feature]:
    """Returns a date itself as a category, if most rows share theirs with another."""
    counts = np.bincount(values.codes())
    repeats = len(counts) > 1 and _repeated_share(counts) >= 0.9
    return [Feature(values, Role.CATEGORY, len(counts))] if repeats else []


def _numeric_role(values: Values, counts: np.ndarray, *, may_count_rows: bool) -> Role | str:
    numbers = np.asarray(values.numbers)
    whole = "integer" in values.flat
    if not values.finite:
        return "holds a number that is infinite, or too large for float32"
    if len(signs := _currencies(values)) > 1:
        return f"holds amounts in several currencies ({', '.join(signs)}). Convert them to one"
    if values.lengths.max() > 1:
        if np.ptp(values.lengths[values.lengths > 0]) == 0:
            return Role.VECTOR
        return Role.BAG if whole else "holds a varying count of numbers"
    if (
        may_count_rows
        and whole
        and counts.max() == 1
        and np.ptp(numbers) < 1.5 * values.source_rows
    ):
        return "is unique per row, like a row number"
    return Role.FLAG if len(counts) == 2 else Role.NUMBER


def _categorical_role(values: Values, counts: np.ndarray, *, may_be_unique: bool) -> Role | str:
    if not values.flat.keys() & {"integer", "string"}:
        return "has one value, where it has any"
    if problem := why_not_numbers(values):
        return problem
    if not may_be_unique and _repeated_share(counts) < 0.05:
        return "is unique per row, or nearly, like an id"
    return Role.BAG if values.lengths.max() > 1 else Role.CATEGORY


def _currencies(values: Values) -> list[str]:
    characters = set("".join(values.words(20 * _VALUES_SEEN)))
    return sorted(sign for sign in characters if unicodedata.category(sign) == "Sc")


def _repeated_share(counts: np.ndarray) -> float:
    return counts[counts > 1].sum() / counts.sum()


def _is_id(values: Values) -> bool:
    if "integer" not in values.flat:
        words = values.words(_VALUES_SEEN)
        return bool(words) and all(map(str.isdigit, words))  # Too long for 64 bits.
    huge = np.median(np.abs(np.asarray(values.numbers))) > 2**53
    return bool(_ID_NAME.search(values.key) or _zero_padded(values) or huge)


def _zero_padded(values: Values) -> bool:
    """Two digits do not count, since months and hours are written so."""
    return any(re.fullmatch(r"0\d\d+", word) for word in values.words(_VALUES_SEEN))


def why_not_numbers(values: Values) -> str | None:
    """Says what is wrong, if a unit or a few words keep a field from being read as numbers."""
    words = set() if values.numbers is not None else set(values.words(20 * _VALUES_SEEN))
    if len(words) <= 30:
        return None
    if sum(not _WITH_UNIT.fullmatch(word) for word in words) <= 3:
        example = min(filter(_WITH_UNIT.fullmatch, words))
        return f"holds numbers with a unit, such as {example!r}. Save them without it"
    if sum(not _NUMBER.fullmatch(word) for word in words) > 3:
        return None
    return f"is mostly numbers ({values.not_numbers} Name a missing value with --na-value)"


def find_separator(values: Values) -> str | None:
    """Returns the text at which to split a field, if its parts repeat better than its wholes.

    That finds lists such as `drama|war`, and the words of free text.
    """
    if values.numbers is not None or values.lengths.max() > 1 or why_not_numbers(values):
        return None
    words = values.words(_VALUES_SEEN)
    wholes = collections.Counter(words)
    for separator in "|;, ":
        split = [[part.strip() for part in word.split(separator)] for word in wholes]
        parts = collections.Counter(part for some in split for part in set(some))
        several = sum(len(some) > 1 for some in split) > len(split) / 4
        # A name may well hold a space, so only text that seldom repeats is split at spaces.
        allowed = separator != " " or len(wholes) > len(words) / 2
        if several and allowed and _repeated_share(np.array([*parts.values()])) > 0.5:
            return separator
    return None


def find_date_formats(
    data: Dataset, fields: Sequence[Values], given: str | None
) -> tuple[dict[str, DateFormat], dict[str, str]]:
    """Returns the format of each field that is a date in every row, and why near misses are not."""
    formats = {}
    problems = {}
    for values in fields:
        if not (candidates := _likely_formats(values, given)):
            continue
        fitting, problem = _fitting_formats(data, values.key, candidates)
        if problem := problem or _ambiguity(values, fitting):
            problems[values.key] = f"{values.key!r} is not read as a date: {problem}."
            warnings.warn(problems[values.key], stacklevel=3)
        else:
            formats[values.key] = fitting[0]
    return formats, problems


def _likely_formats(values: Values, given: str | None) -> list[DateFormat]:
    """Returns the formats that read most of the first values."""
    words = values.words(_DATES_SEEN) if values.lengths.max(initial=0) == 1 else []

    def reads(format: DateFormat) -> bool:
        return 2 * sum(bool(parse(word.encode(), format)) for word in words) > len(words)

    for format in (None, given):
        if reads(format):
            return [format]
    likely = 2 * sum(bool(_MAY_BE_DATE.fullmatch(word)) for word in words) > len(words)
    return list(filter(reads, _FORMATS)) if likely else []


def _fitting_formats(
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


def date_parts(values: Values, format: DateFormat) -> Iterator[Feature]:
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
