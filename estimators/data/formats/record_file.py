"""A file that is a sequence of records, indexed by one quick scan for their boundaries."""

import abc
import array
import threading
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from estimators.data import buffers, limits
from estimators.data.compiled import PADDING
from estimators.data.formats.streams import BrokenStream, Stream
from estimators.data.fragments import (
    FileOptions,
    Fragment,
    Keys,
    Load,
    Span,
    TempStore,
    loaded,
    walk_forward,
)
from estimators.data.text import BadValue
from estimators.errors import DataError

HEAD_BYTES = 1 << 17
CHUNK_BYTES = 1 << 20
TOO_LONG = (
    f"the row is longer than the limit of {limits.RECORD_BYTES >> 20} MB. "
    "Look for a quote that is never closed."
)


def join_chunks(chunks: Sequence[bytes], between: bytes) -> np.ndarray:
    """Returns chunks as the kernels take them, whose offsets are `int32`."""
    if sum(map(len, chunks)) >= 2**31 - CHUNK_BYTES:
        raise BadValue(
            0, "the rows from here on are far longer than the first. Lower `batch_size`."
        )
    return buffers.read_only(between.join([*chunks, bytes(PADDING)]))


class RecordFile(Fragment):
    """The base of CSV and TFRecord files. Records begin at the byte `start` of the stream."""

    def __init__(
        self, stream: Stream, settings: FileOptions, store: TempStore, start: int = 0
    ) -> None:
        super().__init__(settings)
        self.name = stream.name
        self._stream, self._store, self._start = stream, store, start
        self._counts: np.ndarray | None = None
        self._places: np.ndarray | None = None
        self._lock = threading.Lock()

    @abc.abstractmethod
    def _cut(self, data: bytes, final: bool, chunk_rows: int) -> tuple[np.ndarray, str | None]:
        """Returns the end and row count of each whole chunk, and what is wrong after them."""

    def _measure(self, head: bytes, whole: bool) -> None:
        """Sets `row_bytes` from the first bytes of the stream."""
        chunks, _ = self._cut(head[self._start :], whole, 1)
        self.row_bytes = chunks[-1, 0] / len(chunks) if len(chunks) else len(head)
        self._known_rows = len(chunks) if whole else None

    def estimated_rows(self) -> int:
        if self._counts is not None:
            return int(self._counts.sum())
        if self._known_rows is not None:
            return self._known_rows
        head, _ = self._stream.head(HEAD_BYTES)
        return round(self._stream.estimated_size(head) / self.row_bytes)

    def counts(self, *, shuffling: bool = False) -> np.ndarray:
        with self._lock:
            if shuffling and self._places is None and not self._stream.seekable:
                places = array.array("q")
                for _, load in self._scan():
                    places.extend(self._store.put(load()))
                self._places = np.array(places).reshape(-1, 2)
            if self._counts is None:
                for _ in self._scan():
                    pass
        assert self._counts is not None
        return self._counts

    def locate(self, number: int, keys: Keys) -> Load:
        if self._places is None:
            self.counts(shuffling=True)
        assert self._places is not None
        read = self._stream.read if self._stream.seekable else self._store.get
        return Span(read, *self._places[number].tolist())

    def walk(self, keys: Keys, together: int) -> Iterator[tuple[int, Callable[[], Load]]]:
        if self._places is not None:
            return super().walk(keys, together)
        if self._counts is not None:
            return walk_forward(self._counts, (load() for _, load in self._scan()))
        return ((rows, loaded(load)) for rows, load in self._scan())

    def _scan(self) -> Iterator[tuple[int, Load]]:
        """Yields each chunk's size and `Load`, and keeps the index if it gets to the end."""
        counts, sizes = array.array("q"), array.array("q")
        for rows, size, load, problem in self._find_chunks():
            if problem:
                raise DataError(f"{self.where(sum(counts))}: {problem}")
            counts.append(rows)
            sizes.append(size)
            yield rows, load
        if self._stream.seekable:
            self._places = np.stack([self._start + np.cumsum(sizes) - sizes, sizes], axis=1)
        self._counts = np.array(counts)

    def _find_chunks(self) -> Iterator[tuple[int, int, Load, str | None]]:
        """Yields each chunk's rows, bytes and `Load`, or at last what is wrong with the file."""
        return ((rows, len(own), loaded(own), problem) for rows, own, problem in self._chunks())

    def _chunks(self) -> Iterator[tuple[int, memoryview, str | None]]:
        """Yields chunks, and last, if the file is damaged, the unread rest and the problem."""
        rest, skip = b"", self._start
        for reads, final, damage in self._gathered():
            data = b"".join([rest, *reads])
            data, skip = data[skip:], max(0, skip - len(data))
            chunks, problem = self._cut(data, final, self.chunk_rows)
            start = 0
            for end, rows in chunks.tolist():
                yield rows, memoryview(data)[start:end], None
                start = end
            rest = data[start:]
            if len(rest) > limits.RECORD_BYTES + CHUNK_BYTES:
                problem = TOO_LONG
            if problem or damage:
                records, _ = self._cut(rest, False, 1)
                end = records[-1, 0] if len(records) else 0
                yield len(records), memoryview(rest)[:end], None
                yield 0, memoryview(rest)[end:], damage or problem
                return

    def _gathered(self) -> Iterator[tuple[list[bytes], bool, str | None]]:
        """Yields a few megabytes at a time, whether they are the last, and any damage."""
        reads, size = [], 0
        try:
            for data in self._stream.iter_bytes():
                reads.append(data)
                size += len(data)
                if size >= 4 * CHUNK_BYTES:
                    yield reads, False, None
                    reads, size = [], 0
        except BrokenStream as broken:
            yield reads, False, broken.problem
        else:
            yield reads, True, None
