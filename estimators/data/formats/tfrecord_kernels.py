"""Compiled passes over TFRecord framing, and over `tf.Example` and `tf.SequenceExample`.

A record is a 64-bit length, its checksum, the message, and its checksum. A message holds one
map from keys to features as field 1, and one from keys to lists of features as field 2.
"""

import numpy as np
from numpy import uint64

from estimators.data.compiled import copy, helper, int64, kernel, load_word, subroutine

HEADER, FOOTER = 12, 4
OK, BAD_LENGTH, TOO_LONG, CUT_OFF, BAD_CHECKSUM, MALFORMED, MIXED_KINDS = range(7)
NO_KIND, BYTES, FLOATS, INTEGERS = range(4)

_TILE_ROWS = 32
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_FIRST, _SECOND = 1 << 3 | _DELIMITED, 2 << 3 | _DELIMITED


def _crc32c_tables() -> np.ndarray:
    """Row `k` is the checksum of a byte that `k` zeros follow, so eight are taken in a step."""
    crc, tables = np.arange(256, dtype=np.uint32), []
    for _ in range(8):
        for _ in range(8):
            crc = crc >> 1 ^ (crc & 1) * np.uint32(0x82F63B78)
        tables.append(crc)
    return np.stack(tables)


_TABLES = _crc32c_tables()


@helper
def _uint32(data: np.ndarray, i: int) -> int:
    value = 0
    for k in range(4):
        value |= int64(data[uint64(i + k)]) << 8 * k
    return value


@helper
def _checksum_follows(data: np.ndarray, i: int, stop: int) -> bool:
    crc = 0xFFFFFFFF
    while i + 8 <= stop:
        word, crc = crc ^ load_word(data, i), 0
        for k in range(8):
            crc ^= _TABLES[7 - k, uint64(word >> 8 * k & 255)]
        i += 8
    for j in range(i, stop):
        crc = crc >> 8 ^ _TABLES[0, uint64((crc ^ data[uint64(j)]) & 255)]
    crc ^= 0xFFFFFFFF
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF == _uint32(data, stop)


@kernel
def record_ends(data: np.ndarray, final: bool, limit: int, ends: np.ndarray) -> tuple[int, int]:
    """Writes the end of each whole record. Returns their number, and the status of what follows."""
    found = i = 0
    while i + HEADER <= len(data):
        if not _checksum_follows(data, i, i + 8):
            return found, BAD_LENGTH
        if _uint32(data, i + 4) or _uint32(data, i) > limit:
            return found, TOO_LONG
        end = i + HEADER + _uint32(data, i) + FOOTER
        if end > len(data):
            break
        ends[found] = i = end
        found += 1
    return found, CUT_OFF if final and i < len(data) else OK


@helper
def _varint(data: np.ndarray, i: int, stop: int) -> tuple[int, int]:
    """Returns the value and its end, which is past `stop` if it is malformed."""
    value, shift = 0, 0
    while i < stop and shift < 70:
        byte = int64(data[uint64(i)])
        value |= (byte & 127) << shift
        i, shift = i + 1, shift + 7
        if byte < 128:
            return value, i
    return 0, stop + 1


@helper
def _field(data: np.ndarray, i: int, stop: int) -> tuple[int, int, int]:
    """Returns the tag, which is negative if the field is malformed, and the span of its value."""
    if i + 2 <= stop:
        tag, length = int64(data[uint64(i)]), int64(data[uint64(i + 1)])
        if tag & 0x87 == _DELIMITED and tag >= 8 and length < 128 and i + 2 + length <= stop:
            return tag, i + 2, i + 2 + length
    return _any_field(data, i, stop)


@subroutine
def _any_field(data: np.ndarray, i: int, stop: int) -> tuple[int, int, int]:
    tag, start = _varint(data, i, stop)
    wire, end = tag & 7, stop + 1
    if wire == _DELIMITED:
        length, start = _varint(data, start, stop)
        if 0 <= length <= stop:
            end = start + length
    elif wire == _VARINT:
        _, end = _varint(data, start, stop)
    elif wire == _FIXED32:
        end = start + 4
    elif wire == _FIXED64:
        end = start + 8
    return (tag, start, end) if end <= stop and tag >= 8 else (-1, stop, stop)


@kernel
def entries(data: np.ndarray, i: int, stop: int, found: np.ndarray) -> int:
    """Writes the spans of each key and value of a message, and the tag of the value's parts.

    The parts are the steps of a list, or the pieces of a value that is written more than once,
    which are merged. The tag is 0 if the value is one feature.

    Returns:
        Their number, or -1 if the message is malformed.
    """
    count = 0
    while i < stop:
        section, j, i = _field(data, i, stop)
        if section < 0:
            return -1
        if section != _FIRST and section != _SECOND:
            continue
        while j < i:
            tag, k, j = _field(data, j, i)
            entry = k
            if tag < 0:
                return -1
            if tag != _FIRST:
                continue
            key, key_end, value, value_end = 0, 0, 0, 0
            parts = _FIRST if section == _SECOND else 0
            while k < j:
                tag, start, k = _field(data, k, j)
                if tag < 0:
                    return -1
                if tag == _FIRST:
                    key, key_end = start, k
                elif tag == _SECOND and value:
                    if parts == _FIRST:
                        return -1
                    value, value_end, parts = entry, j, _SECOND
                elif tag == _SECOND:
                    value, value_end = start, k
            if key < key_end:
                found[count, 0], found[count, 1] = key, key_end
                found[count, 2], found[count, 3] = value, value_end
                found[count, 4] = parts
                count += 1
    return count


@helper
def _bucket(data: np.ndarray, start: int, stop: int, buckets: int) -> int:
    code = 0
    for i in range(start, stop):
        code = code * 31 + data[uint64(i)]
    return (code * 0x2545F4914F6CDD1D >> 32) & (buckets - 1)


@kernel
def find_features(
    data: np.ndarray,
    keys: np.ndarray,
    key_ends: np.ndarray,
    table: np.ndarray,
    found: np.ndarray,
    spans: np.ndarray,
) -> tuple[int, int]:
    """Checks each record, and notes in `spans[row, key]` where the key's last value is.

    `table` is room for a hash table of the keys, filled with -1, and `found` is for `entries`.

    Returns:
        The number of good rows, and the status of the next.
    """
    for key in range(spans.shape[1]):
        bucket = _bucket(keys, key_ends[key], key_ends[key + 1], len(table))
        while table[bucket] >= 0:
            bucket = (bucket + 1) & (len(table) - 1)
        table[bucket] = key
    i = 0
    for row in range(len(spans)):
        stop = i + HEADER + _uint32(data, i) if i + HEADER <= len(data) else len(data)
        if stop + FOOTER > len(data) or not _checksum_follows(data, i + HEADER, stop):
            return row, BAD_CHECKSUM
        count = entries(data, i + HEADER, stop, found)
        if count < 0:
            return row, MALFORMED
        for entry in range(count):
            start, size = found[entry, 0], found[entry, 1] - found[entry, 0]
            bucket = _bucket(data, start, start + size, len(table))
            while table[uint64(bucket)] >= 0:
                key, k = table[uint64(bucket)], 0
                first = key_ends[uint64(key)]
                if key_ends[uint64(key + 1)] - first == size:
                    while k < size and data[uint64(start + k)] == keys[uint64(first + k)]:
                        k += 1
                if k == size:
                    for k in range(3):
                        spans[row, uint64(key), k] = found[entry, 2 + k]
                    break
                bucket = (bucket + 1) & (len(table) - 1)
        i = stop + FOOTER
    return len(spans), OK


@subroutine
def _other_kind_follows(data: np.ndarray, i: int, stop: int, kind: int) -> bool:
    """A feature holds one kind of list, so a later one of another kind replaces what it held."""
    while i < stop:
        tag, _, i = _field(data, i, stop)
        if tag & 7 == _DELIMITED and tag >> 3 <= INTEGERS and tag >> 3 != kind:
            return True
    return False


@helper
def _read_feature(
    data: np.ndarray, i: int, stop: int, state: np.ndarray, numbers: np.ndarray, raw: np.ndarray
) -> int:
    """Appends one `Feature`'s values to its column, and returns a status."""
    kind, count, size, first = state[0], state[1], state[2], state[3]
    while i < stop:
        list_tag, j, i = _field(data, i, stop)
        if list_tag < 0:
            return MALFORMED
        here = list_tag >> 3
        if i < stop and _other_kind_follows(data, i, stop, here):
            continue
        while list_tag & 7 == _DELIMITED and here <= INTEGERS and j < i:
            tag, k, j = _field(data, j, i)
            if tag >= 16:
                continue
            unpacked = 8 | (_FIXED32 if here == FLOATS else _VARINT)
            if tag != _FIRST and (here == BYTES or tag != unpacked):
                return MALFORMED
            if kind != here and count:
                return MIXED_KINDS
            kind = here
            while kind == INTEGERS and k < j:
                numbers[uint64(first + count)], k = _varint(data, k, j)
                count += 1
            if k > j or (kind == FLOATS and (j - k) & 3):
                return MALFORMED
            copy(data, k, j, raw, first + size)
            size += j - k
            if kind == FLOATS:
                count = size >> 2
            elif kind == BYTES:
                count += 1
                numbers[uint64(first + count)] = size
    state[0], state[1], state[2] = kind, count, size
    return OK


@kernel
def read_values(
    data: np.ndarray,
    spans: np.ndarray,
    states: np.ndarray,
    offsets: np.ndarray,
    numbers: np.ndarray,
    raw: np.ndarray,
) -> tuple[int, int, int]:
    """Reads integers to `numbers`, floats to `raw`, and bytes to `raw` with ends in `numbers`.

    `states[key]` is the kind, the number of values, the number of bytes, and where the key's
    room starts in `numbers` and in `raw`.

    Returns:
        A status, and the row and key that it is about.
    """
    # A tile's records stay in the processor's cache while each key takes its part.
    for tile in range(0, len(spans), _TILE_ROWS):
        for key in range(len(states)):
            state = states[key]
            for row in range(tile, min(tile + _TILE_ROWS, len(spans))):
                end, last = int64(spans[row, key, 0]), int64(spans[row, key, 1])
                parts = int64(spans[row, key, 2])
                while end < last:
                    if parts:
                        tag, start, end = _field(data, end, last)
                    else:
                        tag, start, end = parts, end, last
                    status = MALFORMED if tag < 0 else OK
                    if tag == parts:
                        status = _read_feature(data, start, end, state, numbers, raw)
                    if status:
                        return status, row, key
                offsets[key, row + 1] = state[1]
    return OK, 0, 0
