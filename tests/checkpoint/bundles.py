"""Writes TensorFlow's format, so that tests can put any content behind valid checksums."""

from pathlib import Path

import google_crc32c
import pyarrow as pa


def varint(number):
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def crc(data):
    value = google_crc32c.value(data)
    return (((value >> 15 | value << 17) + 0xA282EAD8) % 2**32).to_bytes(4, "little")


def nested(field, content):
    return bytes([field * 8 + 2]) + varint(len(content)) + content


def entry(shape, data, offset=0, dtype=1):
    axes = b"".join(nested(2, b"\x08" + varint(size)) for size in shape)
    place = b"\x20" + varint(offset) + b"\x28" + varint(len(data))
    return b"\x08" + varint(dtype) + nested(2, axes) + place + b"\x35" + crc(data)


def block(entries):
    rows = (b"\0" + varint(len(k)) + varint(len(v)) + k + v for k, v in entries.items())
    return b"".join(rows) + bytes(4) + (1).to_bytes(4, "little")


def table(content, compression=0):
    """Returns an index file whose one data block is `content`, taken as it is."""
    data = content + bytes([compression])
    data += crc(data)
    index = block({b"\xff": varint(0) + varint(len(content))}) + b"\0"
    handles = bytes(2) + varint(len(data)) + varint(len(index) - 1)
    return data + index + crc(index) + handles.ljust(40, b"\0") + bytes.fromhex("57fb808b247547db")


def snappy(content):
    return pa.compress(content, "snappy", asbytes=True)


def write(prefix, entries, data, header=b"\x08\x01"):
    Path(f"{prefix}.index").write_bytes(table(block({b"": header, **entries})))
    Path(f"{prefix}.data-00000-of-00001").write_bytes(data)
    return prefix
