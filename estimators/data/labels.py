"""Reads labels through a map or a threshold, and finds the missing ones."""

import dataclasses
import decimal
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from estimators.data import arrays, buffers, text
from estimators.data.convert import Style, is_text, missing_words, read_flat, simplify
from estimators.data.records import Field
from estimators.data.text import BadValue
from estimators.errors import suggest


def read_mapped(
    label_map: Mapping[str, Any], array: pa.Array, field: Field, style: Style
) -> pa.Array:
    """Replaces each label by its value in `label_map`, where `1`, `1.0` and `true` are alike."""
    if is_text(array):
        words = missing_words(field, style) - set(label_map)
        array = text.mark_missing(array, words | {""})
    elif pa.types.is_floating(array.type):
        array = read_flat(array, Field("", "float"), Style()).cast(pa.string()).view(pa.binary())
    else:
        array = read_flat(array, Field("", "string"), style)
    coded = array.dictionary_encode()
    by_number = {
        _number(key): value for key, value in label_map.items() if _number(key) is not None
    }
    values = []
    for code, raw in enumerate(coded.dictionary.to_pylist()):
        word = raw.decode(errors="replace").strip()
        if word not in label_map and _number(word) not in by_number:
            problem = f"is {text.show(word)}, which `label_map` lacks. {suggest(word, label_map)}"
            raise BadValue(coded.indices.to_pylist().index(code), problem)
        values.append(label_map[word] if word in label_map else by_number[_number(word)])
    numeric = values and all(isinstance(value, int) for value in values)
    table = arrays.to_arrow(np.array(values) if numeric else values, "the values of `label_map`")
    mapped = simplify(table).take(coded.indices)
    return read_flat(mapped, dataclasses.replace(field, text_only=False), Style(plain=True))


def _number(word: str) -> decimal.Decimal | None:
    try:
        number = decimal.Decimal({"true": "1", "false": "0"}.get(word.lower(), word))
    except decimal.InvalidOperation:
        return None
    return number if number.is_finite() else None


def read_above(threshold: float, array: pa.Array, field: Field, style: Style) -> pa.Array:
    """Gives 1 where the label is above `threshold`, and 0 elsewhere."""
    numbers = read_flat(array, Field("", "float"), dataclasses.replace(style, plain=False))
    above = buffers.view(numbers) > threshold
    labels = buffers.without(buffers.wrap(above.astype(np.int64)), buffers.flags(numbers.is_null()))
    return read_flat(labels, dataclasses.replace(field, text_only=False), Style())


def missing_rows(labels: pa.Array, *, empty_too: bool) -> np.ndarray:
    """Flags the rows whose label is null or holds a null, and with `empty_too` empty lists."""
    missing = buffers.flags(labels.is_null())
    if not isinstance(labels, pa.ListArray):
        return missing
    offsets = buffers.offsets_of(labels)
    nulls = np.concatenate([[0], np.cumsum(buffers.flags(labels.values.is_null()))])
    return missing | (np.diff(nulls[offsets]) > 0) | (empty_too & (np.diff(offsets) == 0))
