"""Moves between Arrow arrays and NumPy buffers without copying."""

import numpy as np
import pyarrow as pa

# `DataType.to_pandas_dtype` knows these too, but needs pandas before pyarrow 26.
_NUMPY_TYPES = {
    pa.from_numpy_dtype(np.dtype(code)).id: np.dtype(code).type
    for code in ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"]
}


def wrap(values: np.ndarray) -> pa.Array:
    """Returns a flat array of numbers as Arrow. Unlike `pa.array`, it does not import pandas."""
    buffer = pa.py_buffer(np.ascontiguousarray(values))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, buffer])


def view(array: pa.Array, dtype: type | None = None) -> np.ndarray:
    """Returns the numbers of a flat array; what stands in the place of a null is arbitrary."""
    dtype = dtype or _NUMPY_TYPES[array.type.id]
    if not len(array):
        return np.empty(0, dtype)
    return np.frombuffer(array.buffers()[1], dtype, array.offset + len(array))[array.offset :]


def numbers(array: pa.Array, null: float = np.nan) -> np.ndarray:
    """Like `to_numpy`, with `null` for a null, but without importing pandas."""
    values = view(array)
    return np.where(flags(array.is_valid()), values, null) if array.null_count else values


def flags(array: pa.Array) -> np.ndarray:
    """Returns an array of booleans that has no nulls as NumPy."""
    return view(array.cast(pa.uint8()), np.bool_)


def offsets_of(array: pa.Array) -> np.ndarray:
    """Returns the `len(array) + 1` offsets of a `binary` or `list` array."""
    if not len(array):
        return np.zeros(1, np.int32)
    offsets = np.frombuffer(array.buffers()[1], np.int32, array.offset + len(array) + 1)
    return offsets[array.offset :]


def text_of(array: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Returns a `binary` array's offsets and bytes, read-only so that a kernel compiles once."""
    offsets = offsets_of(array)
    offsets.flags.writeable = False
    return offsets, read_only(array.buffers()[2] or b"")


def binary(offsets: np.ndarray, data: np.ndarray) -> pa.Array:
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.binary(), len(offsets) - 1, buffers)


def lists(offsets: np.ndarray, values: pa.Array, valid: np.ndarray | None = None) -> pa.Array:
    """Returns a `list` array, whose rows are null where they are not `valid`."""
    nulls = None if valid is None else _bitmap(valid)
    buffers = [nulls, pa.py_buffer(np.ascontiguousarray(offsets, np.int32))]
    return pa.Array.from_buffers(
        pa.list_(values.type), len(offsets) - 1, buffers, children=[values]
    )


def _bitmap(valid: np.ndarray) -> pa.Buffer:
    return pa.py_buffer(np.packbits(valid, bitorder="little"))


def without(array: pa.Array, missing: np.ndarray) -> pa.Array:
    """Returns a flat array with nulls also where `missing` is set."""
    if not missing.any():
        return array
    valid = ~missing & flags(array.is_valid()) if array.null_count else ~missing
    if array.offset:
        valid = np.concatenate([np.zeros(array.offset, bool), valid])
    buffers = [_bitmap(valid), *array.buffers()[1:]]
    return pa.Array.from_buffers(array.type, len(array), buffers, offset=array.offset)


def read_only(data: bytes | memoryview | pa.Buffer) -> np.ndarray:
    """Returns bytes as an array of one Numba type, so that a kernel compiles once."""
    array = np.frombuffer(data, np.uint8)
    array.flags.writeable = False
    return array
