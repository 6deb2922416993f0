"""Runs an iterator ahead of its consumer, on a thread of its own."""

import contextlib
import queue
import threading
from collections.abc import Callable, Generator
from typing import Any, TypeVar

_T = TypeVar("_T")
_END = object()
_PATIENCE_SECONDS = 0.1


def prefetch(
    items: Generator[_T, None, None],
    depth: int = 4,
    give_up: Callable[[], bool] = bool,
    burst: int = 1,
) -> Generator[_T, None, None]:
    """Yields `items`, which are made `depth` ahead, and a `burst` at a time.

    Bursts pay where the consumer needs every core: each interruption stalls all of them, and the
    thread that interrupts finds its caches cold.

    The items' error is raised in its turn. While it waits for an item it asks `give_up` now and
    then, and ends if that says so.
    """
    ready: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
    room, closed = threading.Semaphore(depth + burst - 1), threading.Event()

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

    thread = threading.Thread(target=produce, name="estimators-input", daemon=True)
    thread.start()
    taken = 0
    try:
        while True:
            try:
                item, error = ready.get(timeout=_PATIENCE_SECONDS)
            except queue.Empty:
                if give_up():
                    return
                continue
            if error is not None:
                raise error
            if item is _END:
                return
            taken += 1
            if taken % burst == 0:
                room.release(burst)
            yield item
    finally:
        closed.set()
        room.release()
        # The user's own iterator may be stuck, and must not hold up a stop.
        thread.join(timeout=5)
