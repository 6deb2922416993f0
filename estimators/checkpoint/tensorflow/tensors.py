"""Reads tensors from TensorFlow's `.data` files."""

import dataclasses
import io
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import google_crc32c
import numpy as np

from estimators.checkpoint.arrays import BLOCK_BYTES, RowReader, as_bytes
from estimators.checkpoint.base import damaged, open_range
from estimators.checkpoint.tensorflow.encodings import masked, take, varint
from estimators.errors import CheckpointError


@dataclasses.dataclass
class Slice:
    """A tensor, or a slice of one, as one run of bytes with one checksum.

    Attributes:
        corner: Its first index on each axis of the whole tensor.
        shape: Its own shape; `(1,)` for a scalar.
    """

    name: str
    file: Path
    offset: int
    size: int
    checksum: int
    dtype: np.dtype
    corner: tuple[int, ...]
    shape: tuple[int, ...]
    verified: bool = False

    def rows(self, start: int, stop: int) -> np.ndarray:
        """Returns some rows. There is one checksum for all, so the first call reads them all."""
        with self.opened() as stream:
            if self.dtype.hasobject:
                return self._strings(stream.read(self.size))[start:stop]
            whole = stop - start == self.shape[0]
            if not whole and not self.verified:
                self._verify(self._streamed_checksum(stream))
            rows = np.empty((stop - start, *self.shape[1:]), self.dtype)
            stream.seek(self.offset + start * (self.size // self.shape[0]))
            stream.readinto(as_bytes(rows).data)
        if whole:
            self._verify(google_crc32c.value(as_bytes(rows)))
        return rows

    def opened(self) -> AbstractContextManager[io.BufferedReader]:
        return open_range(self.file, self.offset, self.size, self.name)

    def _streamed_checksum(self, stream: io.BufferedReader) -> int:
        checksum = 0
        for done in range(0, self.size, BLOCK_BYTES):
            chunk = stream.read(min(BLOCK_BYTES, self.size - done))
            checksum = google_crc32c.extend(checksum, chunk)
        return checksum

    def _verify(self, checksum: int) -> None:
        if masked(checksum) != self.checksum:
            raise damaged(self.file, f"{self.name!r} does not match its checksum")
        self.verified = True

    def _strings(self, data: bytes) -> np.ndarray:
        """Parses a tensor of strings: all the lengths, a checksum of those, then all the text."""
        lengths, position = [], 0
        strings = np.empty(math.prod(self.shape), object)
        try:
            for _ in strings:
                length, position = varint(data, position)
                lengths.append(length)
            body, position = data[position:], position + 4
            for index, length in enumerate(lengths):
                strings[index], position = take(data, position, length)
        except ValueError as error:
            raise damaged(self.file, f"in {self.name!r}, {error}") from error
        fixed = b"".join(n.to_bytes(4 if n < 2**32 else 8, "little") for n in lengths)
        self._verify(google_crc32c.value(fixed + body))
        return strings.reshape(self.shape)


@dataclasses.dataclass(frozen=True, eq=False)
class Tensor(RowReader):
    """A `LazyArray` of stored slices, which need not cover it: see `from_slices`."""

    slices: Sequence[Slice] = dataclasses.field(repr=False)


def from_slices(
    name: str, shape: tuple[int, ...], dtype: np.dtype, slices: Sequence[Slice]
) -> Tensor:
    """Returns the tensor that has these slices. Reading rows that they lack is an error."""
    slices = [piece for piece in slices if 0 not in piece.shape]

    def read(start: int, stop: int) -> np.ndarray:
        spans = [
            (piece, max(start, piece.corner[0]), min(stop, piece.corner[0] + piece.shape[0]))
            for piece in slices
        ]
        spans = [(piece, low, high) for piece, low, high in spans if low < high]
        held = sum((high - low) * math.prod(piece.shape[1:]) for piece, low, high in spans)
        if held != (stop - start) * math.prod(shape[1:]) or _overlap([s[0] for s in spans]):
            raise CheckpointError(
                f"{name!r} does not hold each of the rows {start} to {stop} once. If it is "
                "the slot of one partition, `translate` joins it to the others."
            )
        if len(spans) == 1:
            piece = spans[0][0]
            return piece.rows(start - piece.corner[0], stop - piece.corner[0])
        return _join(spans, start, (stop - start, *shape[1:]), dtype)

    return Tensor(shape, dtype, read, slices)


def _overlap(slices: Sequence[Slice]) -> bool:
    low = np.array([piece.corner for piece in slices])
    high = low + np.array([piece.shape for piece in slices])
    return any(
        ((low[:index] < high[index]) & (low[index] < high[:index])).all(axis=1).any()
        for index in range(1, len(slices))
    )


def _join(
    spans: list[tuple[Slice, int, int]], start: int, shape: tuple[int, ...], dtype: np.dtype
) -> np.ndarray:
    for piece, _, _ in spans:
        # A damaged index may claim any size, so check the files before allocating.
        with piece.opened():
            pass
    rows = np.empty(shape, dtype)
    for piece, low, high in spans:
        first, *corner = piece.corner
        others = (slice(at, at + size) for at, size in zip(corner, piece.shape[1:], strict=True))
        rows[low - start : high - start, *others] = piece.rows(low - first, high - first)
    return rows
