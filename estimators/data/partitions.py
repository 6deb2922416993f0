"""Reads the fields that Hive's layout keeps in the names of folders, as in `dt=2026-01-31/`."""

import urllib.parse
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from estimators.data import buffers
from estimators.data.convert import Style

STYLE = Style(untyped=True, decimal=".")
"""A folder's name is text, and is read as a value of a CSV file is."""

_NULL = "__HIVE_DEFAULT_PARTITION__"


def of_file(path: Any) -> dict[str, bytes]:
    """Returns the value of each key in a file's folders. That of a null is blank.

    >>> from pathlib import Path
    >>> of_file(Path("logs/dt=2026-01-31/city=New%20York/part-0.parquet"))
    {'dt': b'2026-01-31', 'city': b'New York'}
    """
    pairs = (folder.partition("=") for folder in path.parts[:-1] if "=" in folder[1:])
    return {urllib.parse.unquote(key): _unescaped(value) for key, _, value in pairs}


def _unescaped(value: str) -> bytes:
    written = b"" if value == _NULL else value.encode(errors="surrogateescape")
    return urllib.parse.unquote_to_bytes(written)


def column(values: Sequence[bytes], counts: Sequence[int] | int = 1) -> pa.Array:
    """Returns each value so many times over."""
    offsets = np.cumsum([0, *map(len, values)], dtype=np.int32)
    words = buffers.binary(offsets, buffers.read_only(b"".join(values)))
    return pa.DictionaryArray.from_arrays(
        buffers.wrap(np.arange(len(values), dtype=np.int32).repeat(counts)), words
    )
