"""Streams a data set once, and keeps a bounded sample of its training rows.

A field has whichever types `Dataset` can read all of its rows as, so a config that is made from
the sample cannot fail on a row outside it.
"""

import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from estimators.data import Dataset, Field, Records
from estimators.data.dataset import group_index
from estimators.data.plan import Evenly, Flags, Selection, Stage
from estimators.data.records import Kind
from estimators.data.text import DEFAULT_NA_VALUES
from estimators.encoding.values import flatten
from estimators.errors import DataError

HELD_OUT = 0.2
MAX_CLASSES = 1000
_MAX_ROWS = 100_000
_MAX_BYTES = 64 << 20
_TRAINING = Selection((Stage(Evenly(HELD_OUT), flagged=False),))
_KINDS: tuple[Kind, ...] = ("integer", "float", "string")


@dataclasses.dataclass(frozen=True)
class Values:
    """One field of the sampled rows.

    Attributes:
        lengths: How many values each row has. A missing one does not count.
        flat: The values end to end, in each type that they can be read as, narrowest first.
        finite: Whether every number in the source fits in a float32.
        source_rows: How many rows the sample was drawn from, held-out ones included.
        not_numbers: Why the field cannot be read as numbers, if it cannot.
    """

    key: str
    lengths: np.ndarray
    flat: dict[Kind, pa.Array]
    finite: bool
    source_rows: int
    not_numbers: str | None

    @property
    def numbers(self) -> np.ndarray | None:
        return self.flat["float"].to_numpy() if "float" in self.flat else None

    def words(self, limit: int | None = None) -> list[str]:
        """Returns the values as they are written; none, if they are stored as fractions."""
        stored = self.flat["string"][:limit].to_pylist() if "string" in self.flat else []
        return [word.decode(errors="replace") for word in stored]

    def codes(self) -> np.ndarray:
        """Numbers the distinct values from 0, and returns the number of each value."""
        return next(iter(self.flat.values())).dictionary_encode().indices.to_numpy()

    def by_row(self, each: np.ndarray, missing: float) -> np.ndarray:
        """Turns an array by value into one by row. Each row must hold one value or none."""
        spread = np.full(len(self.lengths), missing, each.dtype)
        spread[self.lengths > 0] = each
        return spread


@dataclasses.dataclass
class Labels:
    """What all rows hold as their label. Counting stops beyond `MAX_CLASSES` distinct values."""

    counts: collections.Counter[Any] = dataclasses.field(default_factory=collections.Counter)
    rows: int = 0
    missing: int = 0
    widest: int = 0

    def add(self, column: pa.Array) -> None:
        lengths, values = _present(column)
        self.rows += len(lengths)
        self.missing += int((lengths == 0).sum())
        self.widest = max(self.widest, int(lengths.max(initial=0)))
        if len(self.counts) <= MAX_CLASSES:
            counted = pc.value_counts(values).flatten()
            self.counts.update(dict(zip(*(part.to_pylist() for part in counted), strict=True)))


@dataclasses.dataclass(frozen=True)
class Sample:
    """Labelled training rows by field, and a tally of every row's label."""

    fields: dict[str, Values]
    labels: Labels

    @property
    def train_rows(self) -> int:
        return round((self.labels.rows - self.labels.missing) * (1 - HELD_OUT))


def take_sample(data: Dataset, keys: Sequence[str], label: str) -> Sample:
    """Reads the label and `keys` as features. A key that has no readable type is left out."""
    fields = [Field(key, kind) for key in [label, *keys] for kind in _KINDS]
    problems: dict[Field, str] = {}
    # Most fields show their type in the first block. If one fails later, all rows are tried.
    with contextlib.suppress(DataError):
        problems = _problems(data, fields, blocks=1)
        fields = [field for field in fields if field not in problems]
        return _read(data, fields, label, problems)
    problems |= _problems(data, fields, blocks=None)
    return _read(data, [field for field in fields if field not in problems], label, problems)


def _problems(data: Dataset, fields: Sequence[Field], blocks: int | None) -> dict[Field, str]:
    """Finds, by bisection, the fields that the first blocks cannot be read as."""

    def attempt(some: Sequence[Field]) -> None:
        collections.deque(itertools.islice(data.blocks(some), blocks), maxlen=0)

    def bisect(some: Sequence[Field]) -> dict[Field, str]:
        try:
            attempt(some)
        except DataError as error:
            half = len(some) // 2
            return bisect(some[:half]) | bisect(some[half:]) if half else {some[0]: str(error)}
        return {}

    attempt([])  # If the file itself is damaged, that error goes to the user.
    return bisect(sorted(fields, key=lambda field: field.kind))


def _read(data: Dataset, fields: Sequence[Field], label: str, problems: dict[Field, str]) -> Sample:
    target = next((field for field in fields if field.key == label), None)
    if target is None:
        raise DataError(f"The label {label!r} must be one field of numbers or of text.")
    labels = Labels()
    reservoir = _Reservoir(fields)
    infinite = set()
    selection = _training_rows(data)
    for records in data.blocks(fields):
        training = selection.mask(labels.rows, records.size)
        labels.add(records.columns[target])
        reservoir.add(records, training & (_present(records.columns[target])[0] > 0))
        infinite |= {f.key for f in fields if f.kind == "float" and _overflows(records.columns[f])}
    columns = reservoir.columns()
    by_key = {}
    for key in dict.fromkeys(field.key for field in fields):
        read = {f.kind: _present(columns[f]) for k in _KINDS if (f := Field(key, k)) in columns}
        lengths = next(iter(read.values()))[0]
        flat = {kind: values for kind, (_, values) in read.items()}
        problem = problems.get(Field(key, "float"))
        by_key[key] = Values(key, lengths, flat, key not in infinite, labels.rows, problem)
    return Sample(by_key, labels)


def _training_rows(data: Dataset) -> Selection:
    """Returns the rows that the config will not hold out."""
    if (index := group_index(data)) is None:
        return _TRAINING
    return Selection((Stage(Flags(index.by_row(_TRAINING.mask(0, len(index.sizes))))),))


def _present(column: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """Returns how many values that are not missing each row has, and those values."""
    values, offsets = flatten(column)
    before = np.concatenate([[0], np.cumsum(values.is_valid().to_numpy(zero_copy_only=False))])
    return np.diff(before[offsets]), values.drop_null()


def _overflows(column: pa.Array) -> bool:
    return (pc.max(pc.abs(flatten(column)[0])).as_py() or 0) > float(np.finfo(np.float32).max)


class _Reservoir:
    """A uniform sample: each row gets a random priority, and the lowest are kept."""

    def __init__(self, fields: Iterable[Field]) -> None:
        self._random = np.random.default_rng(0)
        self._highest = 1.0
        self._priorities: list[np.ndarray] = []
        self._parts: dict[Field, list[pa.Array]] = {field: [] for field in fields}

    def add(self, records: Records, wanted: np.ndarray) -> None:
        priorities = self._random.random(records.size)
        rows = np.flatnonzero(wanted & (priorities < self._highest))
        self._priorities.append(priorities[rows])
        for field, parts in self._parts.items():
            values, offsets = flatten(records.columns[field].take(rows))
            parts.append(pa.ListArray.from_arrays(offsets.astype(np.int32), _widened(values)))
        if self._fullness() > 1.5:
            self.columns()

    def _fullness(self) -> float:
        size = sum(part.nbytes for parts in self._parts.values() for part in parts)
        return max(sum(map(len, self._priorities)) / _MAX_ROWS, size / _MAX_BYTES)

    def columns(self) -> dict[Field, pa.Array]:
        """Drops rows until the sample is within its limits, and returns the rest by priority."""
        priorities = np.concatenate(self._priorities)
        fullness = self._fullness()
        rows = np.argsort(priorities)
        if fullness > 1:
            rows = rows[: max(int(len(rows) / fullness), 1)]
            self._highest = priorities[rows[-1]]
        self._priorities = [priorities[rows]]
        for parts in self._parts.values():
            parts[:] = [pa.concat_arrays(parts).take(rows)]
        return {field: parts[0] for field, parts in self._parts.items()}


def _widened(values: pa.Array) -> pa.Array:
    return values.cast(pa.float64()) if pa.types.is_floating(values.type) else values


def missing_words(data: Dataset, keys: Sequence[str]) -> list[str]:
    """Returns a comment for each of the usual spellings that some row has in these fields."""
    usual = DEFAULT_NA_VALUES.intersection(data.options().get("na_values", DEFAULT_NA_VALUES))
    wanted = pa.array(usual, pa.string())
    found: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for records in data.replace(na_values=[]).blocks([Field(key, "string") for key in keys]):
        for field, column in records.columns.items():
            words = pc.ascii_trim_whitespace(flatten(column)[0].view(pa.string()))
            for counted in pc.value_counts(words.filter(pc.is_in(words, wanted))).to_pylist():
                found[counted["values"]][field.key] += counted["counts"]
    return [
        f"{word!r} is read as missing, in "
        + ", ".join(f"{key!r} ({count:,})" for key, count in counts.items())
        + ". If it is a value, set `na_values` under `data` to a list without it."
        for word, counts in sorted(found.items())
    ]
