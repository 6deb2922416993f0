"""Reads the words of a vocabulary file."""

import codecs
import gzip
import os
import struct
import zlib
from pathlib import Path
from typing import Any

from estimators.errors import ConfigError
from estimators.feature_column._kinds import VocabularyFileColumn


def read_words(path: str | os.PathLike[str], file_format: str | None = None) -> list[str]:
    """Returns a file's lines, spaces kept, or its records. Bytes that are not UTF-8 are escaped."""
    content = Path(path).read_bytes()
    if file_format == "tfrecord_gzip":
        lines = _records(gzip.decompress(content))
    else:
        if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            content = content.decode("utf-16").encode()
        lines = content.removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n").splitlines()
    return [line.decode("utf-8", "surrogateescape") for line in lines]


def read_vocabulary(column: VocabularyFileColumn) -> list[Any]:
    """Returns the column's words, after checking that each has a line of its own."""
    where = f"Column {column.key!r}: {column.vocabulary_file}"
    try:
        words = read_words(column.vocabulary_file, column.file_format)[: column.vocabulary_size]
    except (OSError, EOFError, UnicodeError, struct.error, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise ConfigError(f"{where} cannot be read: {reason}.") from None
    if len(words) < max(column.vocabulary_size or 1, column.default_value + 1):
        raise ConfigError(
            f"{where} has {len(words)} words, too few for `vocabulary_size` "
            f"{column.vocabulary_size} and `default_value` {column.default_value}."
        )
    lines: dict[Any, int] = {}
    for line, text in enumerate(words, 1):
        word = _integer(text) if column.dtype == "int64" else text
        if word in (None, ""):
            expected = "an integer" if column.dtype == "int64" else "a word"
            raise ConfigError(f"{where}, line {line}: expected {expected}, not {text!r}.")
        if lines.setdefault(word, line) != line:
            raise ConfigError(f"{where}: {text!r} is on both line {lines[word]} and line {line}.")
    return list(lines)


def _integer(text: str) -> int | None:
    try:
        return int(text) if -(2**63) <= int(text) < 2**63 else None
    except ValueError:
        return None


def _records(content: bytes) -> list[bytes]:
    """Cuts TFRecord's frames. Their checksums can be passed over, since gzip has its own."""
    records, start = [], 0
    while start < len(content):
        (length,) = struct.unpack_from("<Q", content, start)
        records.append(content[start + 12 : start + 12 + length])
        start += length + 16
    return records
