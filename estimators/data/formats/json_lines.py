"""Reads JSON Lines: an object on each line.

Arrow parses the lines. It refuses a key whose values differ in type, and rounds large integers, so
a block that has either is parsed by Python instead. So is one with an error, to find its line.
"""

import codecs
import contextlib
import dataclasses
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from estimators.data import arrays, buffers, structs
from estimators.data.arguments import FileOptions
from estimators.data.formats import csv_dialect
from estimators.data.formats.base import IndexedFormat
from estimators.data.formats.record_file import HEAD_BYTES, RecordFile
from estimators.data.formats.streams import Stream
from estimators.data.formats.temp_store import TempStore
from estimators.data.fragments import Keys
from estimators.data.text import BadValue, show
from estimators.errors import DataError
from estimators.registry import register

_NAME = re.compile(r"\.(jsonl|ndjson)(\.\w+)?$", re.IGNORECASE)
_START = re.compile(rb'(\xef\xbb\xbf)?\s*\{[ \t]*"[^"\n]*"[ \t]*:')
_ADVICE = "Each line of a JSON Lines file holds one whole object."


@register("format", "jsonl")
class JsonLines(IndexedFormat):
    """JSON Lines, also known as NDJSON."""

    def recognizes(self, name: str, head: bytes) -> bool:
        return bool(_NAME.search(name) or _START.match(head))

    def fragments(
        self, stream: Stream, options: FileOptions, store: TempStore
    ) -> list["JsonLinesFile"]:
        stream = csv_dialect.detect_encoding(stream, options.encoding)
        stream = dataclasses.replace(stream, footer=options.skip_footer)
        head, whole = stream.head(HEAD_BYTES)
        parts = head.removeprefix(codecs.BOM_UTF8).split(b"\n", options.skip_rows)
        rest = b"".join(parts[options.skip_rows :])
        if not (whole or rest):
            raise DataError(
                f"{stream.name}: `skip_rows` reaches only {HEAD_BYTES >> 10} kB into it."
            )
        if whole and not rest.strip():
            return []
        return [JsonLinesFile(stream, options, store, len(head) - len(rest), head, whole)]


class JsonLinesFile(RecordFile):
    """Its `keys` are those of the first lines. Writers leave out nulls, so more may follow."""

    open_ended = True

    def __init__(
        self,
        stream: Stream,
        options: FileOptions,
        store: TempStore,
        start: int,
        head: bytes,
        whole: bool,
    ) -> None:
        super().__init__(stream, options, store, start)
        self._measure(head, whole)
        ends, _ = self._record_ends(head[start:], whole)
        if len(ends):
            rows, sample = len(ends), head[start : start + ends[-1]]
        else:  # The first line is long, or wrong.
            rows, sample = next(((rows, bytes(load())) for rows, load in self._scan()), (0, b""))
        try:
            self._types = _infer_types(sample, rows)
            self.keys = list(structs.paths(self._types))
        except pa.ArrowException:
            self._types = pa.schema([])
            self.keys = self._parse_keys(sample)
        self.schema = ("jsonl", frozenset(self.keys))

    def _parse_keys(self, sample: bytes) -> list[str]:
        try:
            return list(dict.fromkeys(key for row in _objects(sample) for key in _keys_of(row)))
        except BadValue as bad:
            raise DataError(f"{self.where(bad.index)}: {bad.problem}") from None

    def find(self, key: str) -> str:
        return super().find(key) or key

    def _record_ends(self, data: bytes, final: bool) -> tuple[np.ndarray, str | None]:
        text = buffers.read_only(data)
        ends = np.flatnonzero(text == ord("\n")) + 1
        if final and data and not data.endswith(b"\n"):
            ends = np.append(ends, len(data))
        starts = np.append(0, ends)[:-1]
        is_row = text[starts] == ord("{")
        for line in np.flatnonzero(~is_row).tolist():
            content = data[starts[line] : ends[line]].strip()
            if content and not content.startswith(b"{"):
                return ends[:line][is_row[:line]], f"{show(content)} is no object. {_ADVICE}"
            is_row[line] = bool(content)
        return ends[is_row], None

    def where(self, row: int) -> str:
        line = 1 + self.options.skip_rows
        for rows, load, problem in self._find_chunks():
            data = bytes(load())
            if row < rows or problem:
                rest = data[self._record_ends(data, True)[0][row - 1] if row else 0 :]
                line += data.count(b"\n", 0, len(data) - len(rest.lstrip()))
                return f"{self.name}, line {line}"
            line += data.count(b"\n")
            row -= rows
        return self.name

    def decode(self, chunks: Sequence[bytes], rows: int, keys: Keys) -> Mapping[str, pa.Array]:
        data = b"\n".join(chunks)
        if set(keys) <= set(self.keys):
            with contextlib.suppress(pa.ArrowException):
                return _parse_with_arrow(data, rows, keys, self._types)
        with contextlib.suppress(pa.ArrowException):
            return _parse_with_arrow(data, rows, keys, _infer_types(data, rows))
        objects = list(_objects(data))
        return {key: _column(objects, key) for key in keys}


def _read(data: bytes, rows: int, types: pa.Schema | None) -> pa.Table:
    """Reads the fields that have `types`, or without those all of them."""
    from pyarrow import json as arrow_json  # Other formats do not need it.

    table = arrow_json.read_json(
        pa.BufferReader(data),
        arrow_json.ReadOptions(use_threads=False, block_size=len(data) + 1),
        arrow_json.ParseOptions(types, False, "infer" if types is None else "ignore"),
    )
    if len(table) != rows:
        raise pa.ArrowInvalid("The objects do not match the lines.")
    return table


def _infer_types(data: bytes, rows: int) -> pa.Schema:
    return pa.schema(_with_times_as_text(pa.struct(_read(data, rows, None).schema)))


def _with_times_as_text(kind: pa.DataType) -> pa.DataType:
    """Arrow would move a time to UTC, and only if all the other rows held times as well."""
    if pa.types.is_struct(kind):
        return pa.struct({field.name: _with_times_as_text(field.type) for field in kind})
    if pa.types.is_list(kind):
        return pa.list_(_with_times_as_text(kind.value_type))
    return pa.string() if pa.types.is_timestamp(kind) else kind


def _parse_with_arrow(data: bytes, rows: int, keys: Keys, types: pa.Schema) -> dict[str, pa.Array]:
    paths = structs.paths(types)
    wanted = {key: paths[key] for key in keys if key in paths}
    absent = [key for key in keys if key not in paths]
    if not types.names or any(other.startswith(f"{key}.") for key in absent for other in paths):
        raise pa.ArrowInvalid("The types are unknown, or a key names a whole object.")
    roots = {path[0] for path in wanted.values()}
    table = _read(data, rows, pa.schema(field for field in types if field.name in roots))
    table.validate(full=True)  # Arrow does not check UTF-8 as it parses.
    columns = {key: structs.descend(table[at[0]].chunk(0), at[1:]) for key, at in wanted.items()}
    for column in columns.values():
        values = pc.list_flatten(column, recursive=True) if column.type.num_fields else column
        if values.type == pa.float64() and (np.abs(buffers.numbers(values, 0)) >= 2**53).any():
            raise pa.ArrowInvalid("An integer may have been rounded.")
    return columns | {key: pa.nulls(rows) for key in absent}


def _objects(data: bytes) -> Iterator[dict[str, Any]]:
    for row, line in enumerate(filter(bytes.strip, data.split(b"\n"))):
        try:
            yield json.loads(line.decode())
        except UnicodeError:
            raise BadValue(row, "the text is not UTF-8. Pass the right `encoding=`.") from None
        except (ValueError, RecursionError) as error:
            reason = str(error).replace("line 1 ", "")
            raise BadValue(row, f"this is not valid JSON ({reason}). {_ADVICE}") from None


def _keys_of(value: Any) -> Iterable[str]:
    """Returns the keys within a value, as `structs` names them."""
    if isinstance(value, list):
        return [key for item in value for key in _keys_of(item)]
    return [
        key
        for name, item in (value.items() if isinstance(value, dict) else ())
        for key in [f"{name}.{inner}" for inner in _keys_of(item)] or [name]
    ]


def _value_at(value: Any, key: str) -> Any:
    if isinstance(value, list):
        return [_value_at(item, key) for item in value]
    if not isinstance(value, dict):
        return None
    if key in value:
        return value[key]
    name = next((name for name in value if key.startswith(f"{name}.")), None)
    return None if name is None else _value_at(value[name], key[len(name) + 1 :])


def _column(objects: Sequence[dict[str, Any]], key: str) -> pa.Array:
    values = [_value_at(row, key) for row in objects]
    for row, value in enumerate(values):
        if inner := next(iter(_keys_of(value)), None):
            raise BadValue(row, f"{key!r} is an object. Name a field of it, as in '{key}.{inner}'.")
    if {bool, float} <= set(map(type, values)):  # Arrow would make numbers of them all.
        values = [str(value) if isinstance(value, bool) else value for value in values]
    return arrays.to_arrow(values, f"the field {key!r}")
