"""Warns about features that tell a model nothing, which is most often a mistake."""

import threading
import warnings

import numpy as np

from estimators.data.records import Records
from estimators.encoding import values
from estimators.encoding.encoder import Encoder
from estimators.encoding.ids import MISSING, IdReader, as_arrow
from estimators.encoding.numbers import number_field
from estimators.feature_column import _kinds as kinds

_ENOUGH_ROWS = 2000


class Audit:
    """Watches the first rows of an input, from any thread, until each feature has shown a value."""

    def __init__(self, encoder: Encoder) -> None:
        parts = dict.fromkeys(
            part
            for column in (*encoder.numbers, *encoder.number_sequences, *encoder.streams)
            for part in column.walk()
        )
        self._absent = {f.key: f for f in encoder.fields}
        self._absent |= {
            p.key: number_field(p) for p in parts if isinstance(p, kinds.NumericColumn)
        }
        self._unknown = [IdReader(p) for p in parts if isinstance(p, kinds.VocabularyListColumn)]
        self._rows, self._reported = 0, False
        self._lock = threading.Lock()

    def see(self, records: Records) -> None:
        with self._lock:
            if self._rows >= _ENOUGH_ROWS:
                return
            self._rows += records.size
            self._absent = {
                key: field
                for key, field in self._absent.items()
                if _is_absent(records.columns[field], categorical=field.kind != "float")
            }
            self._unknown = [r for r in self._unknown if not _knows_a_word(r, records)]

    def report(self, *, finished: bool = False) -> None:
        """Warns, once, when enough rows have been seen or there are no more."""
        if self._reported or not self._rows or not (finished or self._rows >= _ENOUGH_ROWS):
            return
        self._reported = True
        rows = f"in all of the first {self._rows:,} rows"
        for key in self._absent:
            warnings.warn(
                f"The feature {key!r} is missing {rows}. Check its name and `na_values`.",
                stacklevel=2,
            )
        for column in (reader.column for reader in self._unknown):
            if column.key not in self._absent:
                warnings.warn(
                    f"The feature {column.key!r} is out of vocabulary {rows}. Check its case and "
                    f"spacing against the vocabulary: {list(column.vocabulary_list[:3])}...",
                    stacklevel=2,
                )


def _is_absent(array: object, *, categorical: bool) -> bool:
    given, _ = values.flatten(array)
    if given.null_count == len(given):
        return True
    return categorical and bool(values.codes(given)[1].all())


def _knows_a_word(reader: IdReader, records: Records) -> bool:
    column, ids = reader.column, reader.read(records).values
    known = (ids != MISSING) & (ids >= 0) & (ids < len(column.vocabulary_list))
    if column.default_value >= 0:  # An unknown word shares that word's id.
        given, _ = values.flatten(records.columns[reader.fields[0]])
        default, _ = values.codes(
            as_arrow([column.vocabulary_list[column.default_value]], column.dtype)
        )
        known &= (ids != column.default_value) | (values.codes(given)[0] == default)
    return bool(np.any(known))
