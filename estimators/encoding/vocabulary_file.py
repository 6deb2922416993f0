"""Reads the words of a vocabulary file."""

import codecs
import gzip
import os
import struct
from pathlib import Path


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


def _records(content: bytes) -> list[bytes]:
    """Cuts TFRecord's frames. Their checksums can be passed over, since gzip has its own."""
    records, start = [], 0
    while start < len(content):
        (length,) = struct.unpack_from("<Q", content, start)
        records.append(content[start + 12 : start + 12 + length])
        start += length + 16
    return records
