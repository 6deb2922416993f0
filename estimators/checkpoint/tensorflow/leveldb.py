"""Reads an `.index` file, which is a LevelDB table. Malformed bytes raise `ValueError`."""

from collections.abc import Iterator

import google_crc32c

from estimators.checkpoint.tensorflow.encodings import masked, take, varint

_FOOTER_BYTES = 48
_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_PLAIN, _SNAPPY = 0, 1

# Neither Snappy (at most 22 times) nor shared key prefixes (16 times) expand real data more.
_MAX_EXPANSION = 32


def read_table(data: bytes) -> dict[bytes, bytes]:
    """Returns every key and value of a table, verifying the checksum of each block."""
    if len(data) < _FOOTER_BYTES or not data.endswith(_MAGIC):
        raise ValueError("it is cut short, or is not the index of a TensorFlow checkpoint")
    footer = data[-_FOOTER_BYTES:]
    _, _, position = _handle(footer, 0)
    offset, size, _ = _handle(footer, position)
    table: dict[bytes, bytes] = {}
    end = 0
    for _, handle in _entries(_block(data, offset, size)):
        offset, size, _ = _handle(handle, 0)
        if offset < end:
            raise ValueError("its blocks overlap")
        end = offset + size
        table.update(_entries(_block(data, offset, size)))
    return table


def _handle(data: bytes, position: int) -> tuple[int, int, int]:
    offset, position = varint(data, position)
    size, position = varint(data, position)
    return offset, size, position


def _block(data: bytes, offset: int, size: int) -> bytes:
    stored, position = take(data, offset, size + 1)
    checksum, _ = take(data, position, 4)
    if masked(google_crc32c.value(stored)) != int.from_bytes(checksum, "little"):
        raise ValueError("a block does not match its checksum")
    content, compression = stored[:-1], stored[-1]
    if compression not in (_PLAIN, _SNAPPY):
        raise ValueError(f"a block has the unknown compression {compression}")
    return content if compression == _PLAIN else _unsnap(content)


def _unsnap(content: bytes) -> bytes:
    import pyarrow

    size, _ = varint(content, 0)
    if size > _MAX_EXPANSION * len(content):
        raise ValueError("a compressed block claims an impossible size")
    try:
        return pyarrow.decompress(content, size, codec="snappy", asbytes=True)
    except (OSError, pyarrow.ArrowException) as error:
        raise ValueError("a block cannot be decompressed") from error


def _entries(block: bytes) -> Iterator[tuple[bytes, bytes]]:
    restarts = int.from_bytes(block[-4:], "little")
    end = len(block) - 4 * (restarts + 1)
    if end < 0:
        raise ValueError("a block is shorter than its trailer")
    block, key, position, room = block[:end], b"", 0, _MAX_EXPANSION * len(block)
    while position < end:
        shared, position = varint(block, position)
        own, size, position = _handle(block, position)
        suffix, position = take(block, position, own)
        value, position = take(block, position, size)
        room -= shared + own
        if shared > len(key) or room < 0:
            raise ValueError("a key is malformed")
        key = key[:shared] + suffix
        yield key, value
