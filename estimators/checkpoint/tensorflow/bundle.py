"""Opens a TensorFlow checkpoint: an `.index` file that describes tensors in `.data` files."""

import dataclasses
import math
import re
import types
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from estimators.checkpoint.arrays import LazyArray, dtype_named, failing_array
from estimators.checkpoint.base import Checkpoint, damaged, unreadable
from estimators.checkpoint.tensorflow.encodings import Message, slice_key
from estimators.checkpoint.tensorflow.leveldb import read_table
from estimators.checkpoint.tensorflow.tensors import Slice, from_slices
from estimators.errors import CheckpointError

# The field numbers of BundleHeaderProto, and of BundleEntryProto.
_NUM_SHARDS, _ENDIANNESS = 1, 2
_DTYPE, _SHAPE, _SHARD, _OFFSET, _SIZE, _CHECKSUM, _SLICES = range(1, 8)

_DTYPES = {
    1: "float32",
    2: "float64",
    3: "int32",
    4: "uint8",
    5: "int16",
    6: "int8",
    7: "object",
    8: "complex64",
    9: "int64",
    10: "bool",
    14: "bfloat16",
    17: "uint16",
    18: "complex128",
    19: "float16",
    22: "uint32",
    23: "uint64",
}
_OBJECT_GRAPH = b"_CHECKPOINTABLE_OBJECT_GRAPH"
_STEP_NAMES = ("global_step", "step", "optimizer/iter", "optimizer/_iterations")
_WHOLE_AXIS = -1

ATTRIBUTE = re.compile(r"/\.ATTRIBUTES/VARIABLE_VALUE$")
"""How the name of a variable ends in an object-based checkpoint."""


def read_bundle(prefix: Path) -> Checkpoint:
    """Opens the checkpoint with that prefix, reading its index and its step."""
    file = Path(f"{prefix}.index")
    try:
        table = read_table(file.read_bytes())
        if b"" not in table:
            raise ValueError("it has no header")
        header = Message(table[b""])
        index = _Index(prefix, table, header.number(_NUM_SHARDS))
        names = [key for key in table if key[:1] not in (b"", b"\0") and key != _OBJECT_GRAPH]
        arrays = {_text(name): index.tensor(name) for name in names}
    except OSError as error:
        raise unreadable(file, error) from error
    except ValueError as error:
        raise damaged(file, str(error)) from error
    if header.number(_ENDIANNESS):
        raise CheckpointError(f"{file} is big-endian. Save it again on a little-endian machine.")
    return Checkpoint(types.MappingProxyType(arrays), {}, _step(arrays), prefix, "tensorflow")


@dataclasses.dataclass(frozen=True)
class _Index:
    prefix: Path
    table: Mapping[bytes, bytes]
    shards: int

    def tensor(self, key: bytes) -> LazyArray:
        name, entry = _text(key), Message(self.table[key])
        shape, code = _shape(name, entry), entry.number(_DTYPE)
        if code not in _DTYPES:
            problem = f"{name!r} in {self.prefix} has TensorFlow's type {code}, which is not read."
            return failing_array(shape, np.dtype(object), problem)
        slices = [self._slice(key, entry, extents) for extents in entry.messages(_SLICES)]
        slices = slices or [self._stored(name, entry, (0,) * len(shape))]
        return from_slices(name, shape, dtype_named(_DTYPES[code]), slices)

    def _slice(self, key: bytes, whole: Message, description: Message) -> Slice:
        name = _text(key)
        shape = _shape(name, whole)
        extents = [(e.number(1), e.number(2, _WHOLE_AXIS)) for e in description.messages(1)]
        encoded = self.table.get(slice_key(key, extents)) if len(extents) == len(shape) else None
        if encoded is None:
            raise ValueError(f"a slice of {name!r} is missing")
        entry = Message(encoded)
        corner = tuple(start for start, _ in extents)
        sizes = tuple(
            full if size == _WHOLE_AXIS else size
            for (_, size), full in zip(extents, shape, strict=True)
        )
        fits = all(0 <= at <= n - size for at, size, n in zip(corner, sizes, shape, strict=True))
        if not fits or _shape(name, entry) != sizes or entry.number(_DTYPE) != whole.number(_DTYPE):
            raise ValueError(f"a slice of {name!r} does not fit it")
        return self._stored(name, entry, corner)

    def _stored(self, name: str, entry: Message, corner: tuple[int, ...]) -> Slice:
        shape, dtype = _shape(name, entry), dtype_named(_DTYPES[entry.number(_DTYPE)])
        shard, offset, size = map(entry.number, (_SHARD, _OFFSET, _SIZE))
        count = math.prod(shape)
        fits = size >= count if dtype.hasobject else size == count * dtype.itemsize
        if not fits or offset < 0 or not 0 <= shard < self.shards:
            raise ValueError(f"the place or size of {name!r} is impossible")
        file = Path(f"{self.prefix}.data-{shard:05}-of-{self.shards:05}")
        checksum = entry.number(_CHECKSUM)
        return Slice(name, file, offset, size, checksum, dtype, corner or (0,), shape or (1,))


def _text(key: bytes) -> str:
    return key.decode(errors="backslashreplace")


def _shape(name: str, entry: Message) -> tuple[int, ...]:
    shape = tuple(axis.number(1) for field in entry.messages(_SHAPE) for axis in field.messages(2))
    if len(shape) > 32 or min(shape, default=0) < 0 or math.prod(filter(None, shape)) > 2**56:
        raise ValueError(f"the shape of {name!r} is impossible")
    return shape


def _step(arrays: Mapping[str, LazyArray]) -> int:
    counters = {
        ATTRIBUTE.sub("", name): array
        for name, array in arrays.items()
        if not array.shape and array.dtype.kind in "iu"
    }
    return next((int(counters[name][...]) for name in _STEP_NAMES if name in counters), 0)
