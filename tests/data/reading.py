"""Ways to read a dataset whole, and a TFRecord writer."""

import struct

import google_crc32c
import numpy as np

from estimators.data import SOLE_LABEL, Field

LABEL = Field(SOLE_LABEL, "integer", label=True)
ID = Field("id", "integer")


def read(dataset, *fields):
    """Returns the values of each field, or of the only one."""
    blocks = list(dataset.blocks(fields))
    columns = [[v for block in blocks for v in block.columns[f].to_pylist()] for f in fields]
    return columns[0] if len(fields) == 1 else columns


def prepare_ids(records):
    column = records.columns[ID]
    return {"id": np.array(getattr(column, "values", column))}


def id_batches(dataset, fields=(ID,), prepare=prepare_ids, epochs=1, **arguments):
    batches = dataset.batches(fields, prepare, epochs=epochs, **arguments)
    return [(rows["id"].tolist(), position) for rows, position in batches]


def ids(dataset, **arguments):
    return [value for batch, _ in id_batches(dataset, **arguments) for value in batch]


def varint(number):
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def delimited(number, content):
    return bytes([number << 3 | 2]) + varint(len(content)) + content


def feature(values):
    if not values:
        return b""
    if isinstance(values[0], bytes):
        return delimited(1, b"".join(delimited(1, value) for value in values))
    if isinstance(values[0], float):
        return delimited(2, delimited(1, struct.pack(f"<{len(values)}f", *values)))
    return delimited(3, delimited(1, b"".join(map(varint, values))))


def example(features, feature_lists=None):
    def entries(encoded):
        return b"".join(
            delimited(1, delimited(1, key.encode()) + delimited(2, v)) for key, v in encoded
        )

    message = delimited(1, entries((key, feature(values)) for key, values in features.items()))
    steps = (
        (key, b"".join(delimited(1, feature(step)) for step in values))
        for key, values in (feature_lists or {}).items()
    )
    return message + (delimited(2, entries(steps)) if feature_lists else b"")


def checked(content):
    crc = google_crc32c.value(content)
    return content + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def tfrecord(messages):
    return b"".join(checked(struct.pack("<Q", len(m))) + checked(m) for m in messages)
