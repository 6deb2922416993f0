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
    items: Generator[_T, None, None], depth: int = 4, give_up: Callable[[], bool] = bool
) -> Generator[_T, None, None]:
    """Yields `items`, at most `depth` of which are made ahead. Their error is raised in its turn.

    While it waits for an item it asks `give_up` now and then, and ends if that says so.
    """
    ready: queue.Queue[tuple[Any, BaseException | None]] = queue.Queue(depth)
    closed = threading.Event()

    def produce() -> None:
        error = None
        try:
            with contextlib.closing(items):
                for item in items:
                    ready.put((item, None))
                    if closed.is_set():
                        return
        except BaseException as caught:
            error = caught
        ready.put((_END, error))

    thread = threading.Thread(target=produce, name="estimators-input", daemon=True)
    thread.start()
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
            yield item
    finally:
        closed.set()
        with contextlib.suppress(queue.Empty):
            for _ in range(depth):
                ready.get_nowait()
        # The user's own iterator may be stuck, and must not hold up a stop.
        thread.join(timeout=5)
