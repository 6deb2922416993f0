"""Reads CSV and TSV files."""

import warnings
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from estimators.data import buffers, csv_dialect, csv_kernels, limits, text
from estimators.data.compiled import PADDING
from estimators.data.convert import Style
from estimators.data.parts import Keys, Settings, Spill
from estimators.data.record_file import HEAD_BYTES, PIECE_BYTES, RecordFile
from estimators.data.streams import Stream
from estimators.data.text import BadValue
from estimators.errors import DataError


def open_csv(stream: Stream, settings: Settings, spill: Spill) -> list["CsvFile"]:
    """Returns the file as a part, or no part if it holds only blank lines."""
    stream = csv_dialect.detect_encoding(stream, settings.encoding)
    size = HEAD_BYTES
    while True:
        head, whole = stream.head(size)
        # A few lines are needed to tell a title from a header, however long they are.
        exhausted = len(head) < size or size > limits.RECORD_BYTES
        if exhausted or _count_lines(head) > settings.skip_rows + 8:
            if found := csv_dialect.sniff(head, whole, stream.name, settings):
                return [CsvFile(stream, settings, spill, *found, head, whole)]
            if whole:
                return []
        if len(head) < size:
            for _ in stream.chunks():  # Raises what cut the head short.
                pass
        if exhausted:
            raise DataError(
                f"{stream.name}: the first row is longer than the limit of "
                f"{limits.RECORD_BYTES >> 20} MB. Look for a quote that is never closed."
            )
        size = min(size * 8, limits.RECORD_BYTES + 1)


class CsvFile(RecordFile):
    def __init__(
        self,
        stream: Stream,
        settings: Settings,
        spill: Spill,
        dialect: csv_dialect.Dialect,
        start: int,
        head: bytes,
        whole: bool,
    ) -> None:
        super().__init__(stream, settings, spill, start)
        self.layout = self._dialect = dialect
        self._grammar = csv_kernels.grammar(dialect.delimiter, settings.quoting)
        self._first_line = 1 + _count_lines(head[:start])
        self._warned = False
        self._measure(head, whole)

    def keys(self) -> list[str]:
        return list(self._dialect.names)

    def style(self, key: str) -> Style:
        return Style(untyped=True, decimal=self._dialect.decimal)

    def _cut(self, data: bytes, final: bool, piece_rows: int) -> tuple[np.ndarray, str | None]:
        pieces = np.empty(
            (len(data) // piece_rows // 2 + len(data) // PIECE_BYTES + 2, 2), np.int64
        )
        found = csv_kernels.cut(
            buffers.read_only(data), *self._grammar, final, piece_rows, PIECE_BYTES, pieces
        )
        return pieces[:found], None

    def where(self, row: int) -> str:
        line = self._first_line
        for rows, piece, problem in self._pieces():
            data = bytes(piece)
            if row < rows or problem:
                end = self._cut(data, True, 1)[0][row - 1, 0] if row else 0
                start = csv_kernels.next_record(buffers.read_only(data), end, self._grammar[0])
                return f"{self.name}, line {line + _count_lines(data[:start])}"
            line, row = line + _count_lines(data), row - rows
        return self.name

    def decode(self, pieces: Sequence[bytes], rows: int, keys: Keys) -> Mapping[str, pa.Array]:
        joined = b"\n".join([*pieces, bytes(PADDING)])
        data, names = buffers.read_only(joined), self._dialect.names
        slots = np.full(len(names), -1)
        slots[[names.index(key) for key in keys]] = np.arange(len(keys))
        spans, sizes = np.empty((rows, len(keys), 2), np.int32), np.full(len(keys), PADDING)
        good, fields = csv_kernels.split_records(data, *self._grammar, slots, spans, sizes)
        if good < rows:
            raise BadValue(good, self._row_problem(fields))
        bases = np.cumsum(sizes) - sizes
        offsets, out = np.zeros((len(keys), rows + 1), np.int32), np.zeros(sizes.sum(), np.uint8)
        csv_kernels.gather(data, spans, bases, offsets, out)
        columns = {}
        for key, ends, base in zip(keys, offsets, bases.tolist(), strict=True):
            _check_field_sizes(key, ends)
            columns[key] = buffers.binary(ends, out[base : base + ends[-1]])
        if out.max(initial=0) < 128:
            return columns
        return {key: self._as_utf8(key, column) for key, column in columns.items()}

    def _row_problem(self, fields: int) -> str:
        if fields in (csv_kernels.OPEN_QUOTE, csv_kernels.STRAY_QUOTE):
            return (
                "a quote opens a field and does not close it. "
                "Mend it, or pass `quoting=False` if quotes are ordinary text in this file."
            )
        given = "`names`" if self.settings.names else "the header"
        return (
            f"expected {len(self._dialect.names)} fields, as in {given}, but found {fields} "
            f"between the delimiters {self._dialect.delimiter!r}. Mend the row, quoting any value "
            "that holds the delimiter, or pass `delimiter=` or `skip_rows=`."
        )

    def _as_utf8(self, key: str, column: pa.Array) -> pa.Array:
        try:
            column.cast(pa.string())
            return column
        except pa.ArrowInvalid:
            row = text.first_failure(lambda part: part.cast(pa.string()), column)
        if self.settings.encoding:
            raise BadValue(row, f"{key!r} is not valid UTF-8. Pass the right `encoding=`.")
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"{self.name} is not UTF-8, so it is read as Windows-1252, which gives "
                f"{text.show(csv_dialect.as_text(column[row].as_py()))}. "
                "Pass `encoding=` to confirm or change that.",
                stacklevel=2,
            )
        coded = column.dictionary_encode()
        words = [csv_dialect.as_text(word) for word in coded.dictionary.to_pylist()]
        return pa.array(words, pa.binary()).take(coded.indices)


def _check_field_sizes(key: str, offsets: np.ndarray) -> None:
    if offsets[-1] > limits.FIELD_BYTES and np.diff(offsets).max() > limits.FIELD_BYTES:
        raise BadValue(
            int(np.diff(offsets).argmax()),
            f"{key!r} is longer than the limit of {limits.FIELD_BYTES >> 20} MB for a field. "
            "Look for a quote that is never closed.",
        )


def _count_lines(data: bytes) -> int:
    return data.count(b"\n") + data.count(b"\r") - data.count(b"\r\n")
