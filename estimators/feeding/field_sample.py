"""Keeps a bounded sample of the rows that pass through training or a server, for their summary."""

import dataclasses
import itertools
import threading
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from estimators.data import Ragged, Records, Rows, buffers, rows
from estimators.encoding import spelling, values
from estimators.encoding.encoder import Encoder
from estimators.feeding.field_summary import SummarizedField, summarized_fields

SAMPLE_ROWS = 10_000
# A call into Arrow costs as much as hundreds of rows do, so small blocks are read many at a time.
_FEW_ROWS = 256
_MOST_WAITING = 64
_PRIORITY = "\0priority"


class FieldSample:
    """A uniform sample of the rows that it is given, or the `latest` of them. Threads share it.

    Each row gets a priority, and those with the lowest are kept. So the longer the input is, the
    fewer of a block's rows have to be read at all.

    Attributes:
        fields: How each key is read.
        seen: How many rows it has been given.
    """

    def __init__(self, encoder: Encoder, *, latest: bool = False) -> None:
        self.fields = summarized_fields(encoder)
        self._encoder = encoder
        self._latest = latest
        self._random = np.random.default_rng(0)
        self._lock = threading.Lock()
        self.seen = 0
        self._cutoff = np.inf
        self._waiting: list[tuple[Records, np.ndarray]] = []
        self._blocks: list[Rows] = []

    def add(self, records: Records) -> None:
        with self._lock:
            priorities = self._priorities(records.size)
        wanted = np.flatnonzero(priorities < self._cutoff)
        if not len(wanted):
            return
        if records.size - len(wanted) > _FEW_ROWS:
            records = self._take(records, wanted)
            priorities = priorities[wanted]
        with self._lock:
            self._waiting.append((records, priorities))
            held = sum(own.size for own, _ in self._waiting)
            if len(self._waiting) >= _MOST_WAITING or held >= SAMPLE_ROWS:
                self._read_waiting()
                if sum(map(rows.count, self._blocks)) >= 2 * SAMPLE_ROWS:
                    self._trim()

    def rows(self) -> Rows | None:
        """Returns the sampled values of each field, or `None` if there have been no rows."""
        with self._lock:
            self._read_waiting()
            return self._trim() if self._blocks else None

    def go_on_from(self, earlier: "FieldSample") -> None:
        """Starts with the rows of another model's sample, if that reads the same fields alike."""
        mine, theirs = ({k: f.field.kind for k, f in own.fields.items()} for own in (self, earlier))
        if mine == theirs and (held := earlier.rows()):
            self._blocks = [held]
            self.seen = earlier.seen

    def _priorities(self, count: int) -> np.ndarray:
        self.seen += count
        if self._latest:
            return -np.arange(self.seen - count, self.seen)
        return self._random.random(count)

    def _take(self, records: Records, wanted: np.ndarray) -> Records:
        indices = buffers.wrap(wanted)
        columns = {f.field: records.columns[f.field].take(indices) for f in self.fields.values()}
        return dataclasses.replace(records, columns=columns, size=len(wanted))

    def _read_waiting(self) -> None:
        if self._waiting:
            blocks, priorities = zip(*self._waiting, strict=True)
            read = read_values(self._encoder, list(self.fields.values()), blocks)
            self._blocks.append({**read, _PRIORITY: np.concatenate(priorities)})
            self._waiting = []

    def _trim(self) -> Rows:
        held = rows.concatenate(self._blocks)
        if rows.count(held) > SAMPLE_ROWS:
            held = rows.take(held, np.argpartition(held[_PRIORITY], SAMPLE_ROWS)[:SAMPLE_ROWS])
            self._cutoff = held[_PRIORITY].max()
        self._blocks = [held]
        return held


def read_values(
    encoder: Encoder, fields: Sequence[SummarizedField], blocks: Sequence[Records]
) -> Rows:
    """Returns the values that each row has of each field: numbers, or fingerprints of words."""
    found: dict[str, Ragged] = {}
    for own in fields:
        key = own.field.key
        spelled = encoder.spellings.get(key) if own.field.kind == "string" else None
        arrays = [_decoded(records.columns[own.field]) for records in blocks]
        runs = [list(run) for _, run in itertools.groupby(arrays, lambda array: array.type)]
        found |= rows.concatenate([{key: _read(own, pa.concat_arrays(r), spelled)} for r in runs])
    return found


def _decoded(array: pa.Array) -> pa.Array:
    return array.dictionary_decode() if isinstance(array, pa.DictionaryArray) else array


def _read(own: SummarizedField, array: pa.Array, spelled: spelling.Spelling | None) -> Ragged:
    given, offsets = values.flatten(spelling.respell(array, spelled) if spelled else array)
    if own.is_numeric:
        with np.errstate(over="ignore"):
            found = buffers.numbers(given).astype(np.float32)
        missing = np.isnan(found)
    else:
        found, missing = values.codes(given, digits_are_integers=own.field.kind == "any")
    return values.keep(Ragged(found, offsets), ~missing)
