"""Works out from its first lines how a text file was saved: encoding, delimiter, title, header."""

import codecs
import collections
import dataclasses
import logging
import re
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from estimators.data import buffers, limits
from estimators.data.arguments import FileOptions
from estimators.data.formats import csv_kernels
from estimators.data.formats.streams import Stream
from estimators.data.fragments import fold
from estimators.data.text import CURRENCIES
from estimators.errors import DataError

_logger = logging.getLogger(__name__)

_SAMPLE_RECORDS = 100
_DELIMITERS = ("\t", ";", ",", "|")
_QUOTED_WORDS = re.compile(rb'"[^"\r\n]*"( "[^"\r\n]*")+[\r\n]')
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_DECIMALS = {
    ",": re.compile(r"[+-]?(\d+|\d{1,3}([.\s]\d{3})+),\d+([eE][+-]?\d+)?"),
    ".": re.compile(r"[+-]?(\d+|\d{1,3}([,\s]\d{3})+)\.\d+([eE][+-]?\d+)?"),
}


@dataclasses.dataclass(frozen=True)
class Dialect:
    """How the rows of a file are written."""

    delimiter: str
    names: tuple[str, ...]
    decimal: str | None


class _Record(NamedTuple):
    start: int
    end: int
    cells: list[str]


def detect_encoding(stream: Stream, encoding: str | None) -> Stream:
    """Returns the stream as UTF-8. Windows-1252 is left as it is, and found value by value."""
    head, _ = stream.head(1024)
    encoding = encoding or _wide_encoding(head)
    if encoding:
        is_utf8 = encoding in ("utf-8", "utf-8-sig")
        return stream if is_utf8 else dataclasses.replace(stream, encoding=encoding)
    if head.count(0) > 2:
        raise DataError(
            f"{stream.name} is not text, nor in another known format, or its first bytes are "
            "damaged. If it is text, pass `encoding=`. Otherwise name its `format=`."
        )
    return stream


def _wide_encoding(head: bytes) -> str | None:
    """Recognizes UTF-32 and UTF-16 by a byte-order mark, or by a zero in every other byte."""
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    for name, high, low in (("utf-16-le", 1, 0), ("utf-16-be", 0, 1)):
        if head[high::2].count(0) > len(head) // 4 + 4 * head[low::2].count(0):
            return name
    return None


def sniff(
    head: bytes, whole: bool, name: str, options: FileOptions, default_delimiter: str | None
) -> tuple[Dialect, int] | None:
    """Returns the dialect and the offset of the first row, or `None` if `head` has no record."""
    start = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
    top = start
    for _, line in zip(range(options.skip_rows), re.finditer(rb"\r\n?|\n|\Z", head), strict=False):
        top, start = line.span()
    delimiter = options.delimiter
    if announced := re.compile(rb'"?sep=([ -~\t])"?(?=[\r\n])').match(head, start):
        delimiter = delimiter or announced[1].decode()
        top = start = announced.end()
    delimiter = delimiter or default_delimiter
    if delimiter is None and not options.names and _QUOTED_WORDS.match(head, start):
        delimiter = " "  # The header of R's `write.table`.
    if delimiter is None:
        likely = "\t" if ".tsv" in name.lower() else ","
        delimiter = _best_delimiter(head, start, whole, likely, options)
    records = _records(head, start, whole, delimiter, options.quoting)
    if not records:
        return None
    if max(len(record.cells) for record in records) > limits.FIELDS_PER_ROW:
        raise DataError(
            f"{name} has more fields in a row than the limit of {limits.FIELDS_PER_ROW:,}. "
            "Join related ones into one field, and split it with `separators=`."
        )
    table = _without_title(records, name, options)
    names, has_header = _names(table, name, options)
    rows = table[has_header:]
    names = _fit_trailing_delimiter(names, rows)
    decimal = options.decimal or _decimal_mark(rows, delimiter)
    if has_header:
        names = _fit_row_names(names, rows, name, options)
        return Dialect(delimiter, names, decimal), table[0].end
    if not options.blank_rows or len(table) < len(records):
        return Dialect(delimiter, names, decimal), table[0].start
    # Blank rows may come before the first record. An empty one is known by the break above it.
    if len(names) == 1 and not options.skip_rows and head[top] in b"\r\n":
        raise DataError(
            f'{name}, line 1 is empty. Write "" if it is a missing value, or pass `skip_rows=1`.'
        )
    return Dialect(delimiter, names, decimal), top


def as_text(value: bytes) -> str:
    """Decodes UTF-8, or failing that Windows-1252."""
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value.decode("cp1252", errors="replace")


def _records(head: bytes, start: int, whole: bool, delimiter: str, quoting: bool) -> list[_Record]:
    data = buffers.read_only(head)
    classes, marks = csv_kernels.grammar(delimiter, quoting)
    slots = np.arange(min(head.count(delimiter.encode()), limits.FIELDS_PER_ROW) + 1)
    spans = np.empty((len(slots), 2), np.int32)
    records: list[_Record] = []
    while len(records) < _SAMPLE_RECORDS:
        start = csv_kernels.next_record(data, start, classes, csv_kernels.NO_BLANK_ROWS)
        end, fields = csv_kernels.split_record(data, start, classes, marks, slots, spans)
        if start == len(head) or (end == len(head) and not whole and fields <= len(slots)):
            break
        cells = [
            as_text(head[low:high] if low >= 0 else head[~low:high].replace(b'""', b'"')).strip()
            for low, high in spans[: max(fields, 0)].tolist()
        ]
        records.append(_Record(start, end, cells))
        start = end
    return records


def _usual_width(records: Sequence[_Record]) -> int:
    widths = collections.Counter(len(record.cells) for record in records)
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _best_delimiter(head: bytes, start: int, whole: bool, likely: str, options: FileOptions) -> str:
    present = [
        mark
        for mark in _DELIMITERS
        if mark == likely or (mark.encode() in head and mark not in options.separators)
    ]
    if len(present) == 1 or len(options.names or "..") == 1:
        return likely

    def merit(delimiter: str) -> tuple:
        """Ranks a mark by whether it is possible, and then by how well it splits the lines."""
        records = _records(head, start, whole, delimiter, options.quoting)
        width = _usual_width(records)
        if width < 2:
            return (0, 0, 0, delimiter == likely)
        expected = len(options.names or ())
        widths = [len(record.cells) for record in records]
        fits = not expected or {width, max(widths)} & {expected, expected - len(options.labels)}
        # A header holds no numbers, so a mark that yields some there is less likely.
        first = next(record for record in records if len(record.cells) > 1)
        headed = bool(expected) or not any(_is_number(cell) for cell in first.cells)
        regular = widths.count(width) / len(records)
        # Rows that lack their last fields are irregular, but the mark is still in each of them.
        possible = 2 if regular == 1 or headed else int(min(widths) > 1)
        return (possible if fits else 0, regular, headed, width)

    best = max(present, key=merit)
    return best if merit(best)[0] else likely


def _is_number(cell: str) -> bool:
    return re.fullmatch(r"[+-]?\d+([.,]\d*)?", cell) is not None


def _without_title(records: list[_Record], name: str, options: FileOptions) -> list[_Record]:
    """Drops leading lines that are much narrower than the table."""
    width = _usual_width(records)

    def is_title(cells: list[str]) -> bool:
        if options.names:
            lone = len(cells) == 1 < width and not _is_number(cells[0])
            return lone and not options.allow_short_rows
        filled = sum(map(bool, cells))
        return bool(cells and cells[0]) and (
            filled == 1 < width or 2 * filled <= width or cells[0].startswith("# ")
        )

    count = next((i for i, record in enumerate(records) if not is_title(record.cells)), 0)
    if (
        count
        and not options.names
        and _is_header(records[count - 1].cells, records[count:], options)
    ):
        count -= 1
    if count and options.names:
        warnings.warn(
            f"{name}: took {records[0].cells[0][:60]!r} and {count - 1} more lines for a title, "
            "not for rows. Pass `skip_rows=` to say so.",
            stacklevel=2,
        )
    elif count:
        _logger.info("%s: passing over %d lines above the header.", name, count)
    return records[count:]


def _is_header(cells: list[str], below: list[_Record], options: FileOptions) -> bool:
    """Whether a line that starts with `# ` is the header, and not a comment above the header."""
    rows = [record.cells for record in below if len(record.cells) == len(cells)]
    if not (cells[0].startswith("# ") and rows and rows[0] is below[0].cells):
        return False
    labels = set(map(fold, options.labels))
    if labels & set(map(fold, rows[0])):
        return False
    if labels & set(map(fold, cells)) or not rows[1:]:
        return True
    columns = list(zip(*rows, strict=True))
    numeric = [own for own in columns if any(map(_is_number, own[1:]))]
    if numeric:
        return 2 * sum(_is_number(own[0]) or not own[0] for own in numeric) > len(numeric)
    return any(own[0] and own[0] in own[1:] for own in columns)


def _names(records: list[_Record], name: str, options: FileOptions) -> tuple[tuple[str, ...], bool]:
    """Returns the names of the fields, and whether the first record is a header."""
    first = records[0].cells
    if options.names is None:
        if not first:
            raise DataError(f"{name}: a quote in the header is never closed.")
        return tuple(first), True
    given = {fold(key): key for key in options.names}
    if first and len(set(map(fold, first)) & set(given)) == len(first):
        return tuple(given[fold(cell)] for cell in first), True
    unlabelled = tuple(key for key in options.names if key not in options.labels)
    widths = {len(record.cells) for record in records}
    if not options.allow_short_rows:
        return unlabelled if widths == {len(unlabelled)} else options.names, False
    shifts = unlabelled != options.names[: len(unlabelled)]
    if options.blank_rows and shifts and max(widths) <= len(unlabelled):
        raise DataError(
            f"{name}: its first rows may lack the label, or their last fields. Give it a header, "
            "or pass the `names=` of the fields that it has and no `label`."
        )
    return options.names, False


def _fit_row_names(
    names: tuple[str, ...], rows: Sequence[_Record], name: str, options: FileOptions
) -> tuple[str, ...]:
    """Allows for a first field that tells the rows apart and has no name, as R writes it."""
    if {len(row.cells) for row in rows} != {len(names) + 1}:
        return names
    if len({row.cells[0] for row in rows}) < len(rows):
        return names
    _logger.warning("%s: the header is one name short, so the first field names the rows.", name)
    return options.names if options.names and options.names[1:] == names else ("", *names)


def _fit_trailing_delimiter(names: tuple[str, ...], rows: Sequence[_Record]) -> tuple[str, ...]:
    """Allows for a delimiter that ends every row but not the header, or the reverse."""
    widths = {len(row.cells) for row in rows}
    if widths == {len(names) + 1} and not any(row.cells[-1] for row in rows):
        return (*names, "")
    if widths == {len(names) - 1} and not names[-1]:
        return names[:-1]
    return names


def _decimal_mark(rows: Sequence[_Record], delimiter: str) -> str | None:
    """Returns the mark that the numbers show beyond doubt, which `1,234` and `1.234` do not."""
    cells = {cell for row in rows for cell in row.cells if "," in cell or "." in cell}
    cells = {cell.strip(f"%{CURRENCIES}() \N{NO-BREAK SPACE}") for cell in cells}
    clear = [cell for cell in cells if not _GROUPED.fullmatch(cell)]
    marks = [mark for mark, pattern in _DECIMALS.items() if any(map(pattern.fullmatch, clear))]
    if len(marks) != 1 or marks[0] == delimiter:
        return None
    return marks[0]
