"""The threads that read and encode input ahead of its consumer."""

import collections
import contextlib
import os
import queue
import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any, TypeVar

from estimators.errors import DataError

_T = TypeVar("_T")
_END = object()
_POLL_SECONDS = 0.1
_NAME = "estimators-input"
_MAX_THREADS = 64


def count() -> int:
    """Returns how many threads a pool has: one for each core that this process may use."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MAX_THREADS)


@contextlib.contextmanager
def pool() -> Iterator[Executor]:
    threads = ThreadPoolExecutor(count(), _NAME)
    try:
        yield threads
    finally:
        # The garbage collector may close a generator from one of the pool's own threads.
        own = threading.current_thread().name.startswith(f"{_NAME}_")
        threads.shutdown(wait=not own, cancel_futures=True)


def ahead(
    items: Iterator[_T], depth: int, weigh: Callable[[_T], int] | None = None
) -> Iterator[_T]:
    """Yields `items`, while staying `depth` of them ahead, or that much by their weights.

    Taking an item starts its work. A `DataError` is raised only after the items before it.
    """
    waiting: collections.deque[tuple[_T, int]] = collections.deque()
    try:
        for item in items:
            waiting.append((item, weigh(item) if weigh else 1))
            del item
            while sum(weight for _, weight in waiting) - waiting[0][1] >= depth:
                yield waiting.popleft()[0]
    except DataError:
        yield from (item for item, _ in waiting)
        raise
    while waiting:
        yield waiting.popleft()[0]


def prefetch(
    items: Generator[_T, None, None],
    depth: int = 4,
    give_up: Callable[[], bool] = bool,
) -> Generator[_T, None, None]:
    """Yields `items`, while the next and `depth` more are made.

    The items' error is raised in its turn. While it waits for an item it asks `give_up` now and
    then, and ends if that says so.
    """
    ready: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
    room = threading.Semaphore(depth)
    closed = threading.Event()

    def produce() -> None:
        error = None
        try:
            with contextlib.closing(items):
                for item in items:
                    ready.put((item, None))
                    room.acquire()
                    if closed.is_set():
                        return
        except BaseException as caught:
            error = caught
        ready.put((_END, error))

    thread = threading.Thread(target=produce, name=_NAME, daemon=True)
    thread.start()
    try:
        while True:
            try:
                item, error = ready.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                if give_up():
                    return
                continue
            if error is not None:
                raise error
            if item is _END:
                return
            room.release()
            yield item
    finally:
        closed.set()
        room.release()
        # The user's own iterator may be stuck, and must not hold up a stop.
        thread.join(timeout=5)
