"""The encodings that TensorFlow's files are made of. Malformed bytes raise `ValueError`."""

from collections.abc import Iterable


def varint(data: bytes, position: int) -> tuple[int, int]:
    """Returns the unsigned number at `position`, and the position after it.

    >>> varint(bytes([0xAC, 0x02]), 0)
    (300, 2)
    """
    value = 0
    for count, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << (7 * count)
        if byte < 0x80:
            return value, position + count + 1
    raise ValueError("a number has no end")


def take(data: bytes, position: int, size: int) -> tuple[bytes, int]:
    """Returns `size` bytes from `position`, and the position after them."""
    if position + size > len(data):
        raise ValueError("a field runs past the end")
    return data[position : position + size], position + size


def masked(checksum: int) -> int:
    """Returns a CRC-32C in the rotated form in which TensorFlow stores it."""
    return ((checksum >> 15 | checksum << 17) + 0xA282EAD8) & 0xFFFFFFFF


class Message:
    """A protocol buffer, by field number."""

    def __init__(self, data: bytes) -> None:
        self._numbers: dict[int, int] = {}
        self._nested: dict[int, list[bytes]] = {}
        position = 0
        while position < len(data):
            tag, position = varint(data, position)
            field, kind = divmod(tag, 8)
            if kind == 0:
                self._numbers[field], position = varint(data, position)
            elif kind == 2:
                size, position = varint(data, position)
                content, position = take(data, position, size)
                self._nested.setdefault(field, []).append(content)
            elif kind in (1, 5):
                content, position = take(data, position, 8 if kind == 1 else 4)
                self._numbers[field] = int.from_bytes(content, "little")
            else:
                raise ValueError(f"a field has the unknown encoding {kind}")

    def number(self, field: int, default: int = 0) -> int:
        """Returns a signed 64-bit field."""
        return (self._numbers.get(field, default) + 2**63) % 2**64 - 2**63

    def messages(self, field: int) -> list["Message"]:
        """Returns the messages in a field, repeated or not."""
        return [Message(content) for content in self._nested.get(field, [])]


def slice_key(name: bytes, extents: Iterable[tuple[int, int]]) -> bytes:
    """Returns the index key of a variable's slice, given its start and length on each axis."""
    numbers = [_ordered(number) for extent in extents for number in extent]
    escapes = {0x00: b"\x00\xff", 0xFF: b"\xff\x00"}
    escaped = b"".join(escapes.get(byte, bytes([byte])) for byte in name)
    rank = bytes([1, len(numbers) // 2]) if numbers else b"\x00"
    return b"\x00" + escaped + b"\x00\x01" + rank + b"".join(numbers)


def _ordered(number: int) -> bytes:
    """Encodes a signed number so that the bytes sort as the numbers do: size first, in unary."""
    size = max(number, ~number).bit_length() // 7 + 1
    return (number % 256**size ^ (2**size - 1) << (7 * size)).to_bytes(size, "big")
