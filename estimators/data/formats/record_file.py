"""The base of CSV and TFRecord files, which one quick scan for the ends of records indexes."""

import abc
import array
import functools
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import numpy as np

from estimators.data import buffers, limits
from estimators.data.arguments import FileOptions
from estimators.data.compiled import PADDING
from estimators.data.formats.streams import Stream
from estimators.data.formats.temp_store import TempStore
from estimators.data.fragments import Fragment, Keys, Load, Span
from estimators.data.text import BadValue
from estimators.errors import DataError

HEAD_BYTES = 1 << 17
CHUNK_BYTES = 1 << 20
TOO_LONG = (
    f"the row is longer than the limit of {limits.RECORD_BYTES >> 20} MB. "
    "Look for a quote that is never closed."
)


def join_chunks(chunks: Sequence[bytes], between: bytes) -> np.ndarray:
    """Returns chunks as one padded array for the kernels, whose offsets are `int32`."""
    if sum(map(len, chunks)) >= 2**31 - CHUNK_BYTES:
        raise BadValue(0, "the next rows are far longer than the first. Lower `batch_size`.")
    return buffers.read_only(between.join([*chunks, bytes(PADDING)]))


class RecordFile(Fragment):
    """A file whose records begin at the byte `start`. It is not scanned until that is needed."""

    def __init__(self, stream: Stream, options: FileOptions, store: TempStore, start: int) -> None:
        self.name = stream.name
        self.options = options
        self._stream = stream
        self._store = store
        self._start = start
        self._counts: np.ndarray | None = None
        # Each chunk's offset and size: in the file if that is seekable, and else in the store.
        self._places: np.ndarray | None = None
        self._lock = threading.Lock()

    @abc.abstractmethod
    def _record_ends(self, data: bytes, final: bool) -> tuple[np.ndarray, str | None]:
        """Returns the end of each whole record, and what is wrong after them."""

    def _measure(self, head: bytes, whole: bool) -> None:
        """Sets `row_bytes` from the first bytes of the stream."""
        ends, _ = self._record_ends(head[self._start :], whole)
        self.row_bytes = ends[-1] / len(ends) if len(ends) else len(head)
        self._known_rows = len(ends) if whole else None

    def estimated_rows(self) -> int:
        if self._known_rows is not None:
            return self._known_rows
        return round(self._stream.estimated_size(HEAD_BYTES) / self.row_bytes)

    def counts(self, *, shuffling: bool = False) -> np.ndarray:
        with self._lock:
            if shuffling and self._places is None and not self._stream.seekable:
                places = (self._store.put(load()) for _, load in self._scan())
                self._places = np.fromiter(places, (np.int64, 2))
            if self._counts is None:
                self._counts = np.fromiter((rows for rows, _ in self._scan()), np.int64)
            return self._counts

    def locate(self, number: int, keys: Keys) -> Load:
        if self._places is None:
            self.counts(shuffling=True)
        assert self._places is not None
        read = self._stream.read if self._stream.seekable else self._store.get
        return Span(read, *self._places[number].tolist())

    def walk(self, keys: Keys, together: int) -> Iterator[tuple[int, Load]]:
        return self._scan() if self._places is None else super().walk(keys, together)

    def _scan(self) -> Iterator[tuple[int, Load]]:
        """Yields each chunk's row count and `Load`, and keeps the index if it gets to the end."""
        counts = array.array("q")
        sizes = array.array("q")
        for rows, span, problem in self._find_chunks():
            if problem:
                raise DataError(f"{self.where(sum(counts))}: {problem}")
            counts.append(rows)
            sizes.append(span.size)
            yield rows, span
        self._counts = np.array(counts)
        self._known_rows = sum(counts)
        if self._stream.seekable:
            self._places = np.stack([self._start + np.cumsum(sizes) - sizes, sizes], axis=1)

    def _find_chunks(self) -> Iterator[tuple[int, Span, str | None]]:
        """Yields each chunk's row count and bytes. Damage comes last, with the unread rest."""
        rest = b""
        skip = self._start
        for block, final, damage in self._stream.blocks(4 * CHUNK_BYTES):
            data = rest + block[skip:]
            skip = max(0, skip - len(block))
            ends, problem = self._record_ends(data, final)
            read = functools.partial(_view, data)
            start, ends = yield from self._group(read, 0, ends, final or bool(problem or damage))
            rest = data[start:]
            if len(rest) > limits.RECORD_BYTES + CHUNK_BYTES:
                start, _ = yield from self._group(read, start, ends, final=True)
                problem = TOO_LONG
            if problem or damage:
                yield 0, Span(read, start, len(data) - start), damage or problem
                return

    def _group(
        self, read: Callable[[int, int], Any], start: int, ends: np.ndarray, final: bool
    ) -> Generator[tuple[int, Span, None], None, tuple[int, np.ndarray]]:
        """Yields records as chunks, which end at `chunk_rows` or once they reach `CHUNK_BYTES`.

        Returns:
            The start and the ends of the records that are left, unless these are the `final` ones.
        """
        most = self.chunk_rows
        while len(ends):
            rows = most
            if len(ends) < most or ends[most - 1] - start > CHUNK_BYTES:
                rows = min(most, int(ends.searchsorted(start + CHUNK_BYTES)) + 1)
            if rows > len(ends) and not final:
                break
            rows = min(rows, len(ends))
            span = Span(read, start, int(ends[rows - 1]) - start)
            yield rows, span, None
            start += span.size
            ends = ends[rows:]
        return start, ends


def _view(data: bytes, start: int, size: int) -> memoryview:
    return memoryview(data)[start : start + size]
