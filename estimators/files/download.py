"""A file object over the ranges of an object in a store."""

import collections
import io
import os
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

_PIECE_BYTES = 8 << 20
_PIECES_AHEAD = 4


class Download(io.RawIOBase):
    """Reads `size` bytes through `fetch(start, stop)`.

    The first read after a seek fetches no more than it asks for. With `read_ahead`, a second read
    starts several larger requests at once, since a store takes long to answer each.
    """

    def __init__(
        self, fetch: Callable[[int, int], memoryview], size: int, *, read_ahead: bool
    ) -> None:
        self._fetch = fetch
        self._size = size
        self._read_ahead = read_ahead
        self._position = 0
        self._unread = memoryview(b"")
        self._pieces: Generator[memoryview, None, None] | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        if origin + offset < 0:
            raise OSError("cannot seek to before the start of the file")
        if origin + offset != self._position:
            self._position = origin + offset
            self._drop_pieces()
        return self._position

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        stop = min(self._position + len(target), self._size)
        if stop <= self._position:
            return 0
        if self._pieces is None:
            self._unread = self._fetch(self._position, stop)
            self._pieces = self._pieces_from(stop) if self._read_ahead else None
        elif not self._unread:
            self._unread = self._next_piece(self._pieces)
        count = min(len(target), len(self._unread))
        target[:count] = self._unread[:count]
        self._unread = self._unread[count:]
        self._position += count
        return count

    def close(self) -> None:
        self._drop_pieces()
        super().close()

    def _drop_pieces(self) -> None:
        if self._pieces is not None:
            self._pieces.close()
        self._pieces = None
        self._unread = memoryview(b"")

    def _next_piece(self, pieces: Generator[memoryview, None, None]) -> memoryview:
        try:
            return next(pieces)
        except BaseException:
            self._drop_pieces()  # The generator is spent, and another read has to start anew.
            raise

    def _pieces_from(self, first: int) -> Generator[memoryview, None, None]:
        pool = ThreadPoolExecutor(_PIECES_AHEAD, "estimators-files")
        waiting: collections.deque[Future[memoryview]] = collections.deque()
        try:
            for start in range(first, self._size, _PIECE_BYTES):
                stop = min(start + _PIECE_BYTES, self._size)
                waiting.append(pool.submit(self._fetch, start, stop))
                if len(waiting) == _PIECES_AHEAD:
                    yield waiting.popleft().result()
            while waiting:
                yield waiting.popleft().result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
