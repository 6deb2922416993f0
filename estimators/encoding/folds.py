"""Puts each training row in a fold, so that what is learned from labels can leave it out.

The fold is a hash of the row's features. So it is the same in every epoch, order, file format and
process, and a row that is trained on again later never meets its own label. Under `group_by` it
is a hash of the group alone.
"""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from estimators.data import Field, Records, buffers
from estimators.encoding import values

FOLDS = 5
KEY = "fields that decide the folds"
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def choose_fields(fields: Iterable[Field]) -> list[list[str]]:
    """Returns, as JSON to store under `KEY`, how to read each key that a model reads."""
    kinds: dict[str, str] = {}
    for field in fields:
        if kinds.get(field.key) != "float":
            kinds[field.key] = "float" if field.kind in ("float", "number") else "string"
    return [[key, kinds[key]] for key in sorted(kinds)]


def fields_of(learned: Mapping[str, Any]) -> tuple[Field, ...]:
    """A later model may have dropped a column, so these fields need not be in the data."""
    return tuple(Field(key, kind, optional=True) for key, kind in learned.get(KEY, ()))


def assign(records: Records, fields: Sequence[Field]) -> Records:
    """Returns the records with their `folds`."""
    hashes = np.zeros(records.size, np.uint64)
    for field in fields:
        hashes = _mix(hashes + _hash_rows(records.columns[field]))
    return dataclasses.replace(records, folds=(hashes % np.uint64(FOLDS)).view(np.int64))


def _hash_rows(array: pa.Array) -> np.ndarray:
    """Returns the sum of the hashes of each row's values. A missing one adds nothing."""
    given, offsets = values.flatten(array)
    if pa.types.is_floating(given.type):
        with np.errstate(over="ignore"):
            numbers = buffers.numbers(given, np.nan).astype(np.float32) + 0  # -0 becomes 0.
        codes = numbers.view(np.uint32).astype(np.uint64) + np.uint64(1)
        missing = np.isnan(numbers)
    else:
        codes, missing = values.codes(given)
    totals = np.cumulative_sum(_mix(codes) * ~missing, include_initial=True)
    return np.diff(totals[offsets])


def _mix(bits: np.ndarray) -> np.ndarray:
    bits = bits * _MULTIPLIER
    return bits ^ (bits >> np.uint64(29))
