"""Puts off Ctrl-C and SIGTERM until the work so far has been saved."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yields a list that a signal is added to, and acts on that signal at the end of the block.

    It calls the application's handler if there is one, and otherwise exits. A second Ctrl-C acts
    at once.
    """
    received: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield received
        return

    def note(number: int, _: Any) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    handlers = {n: h for n, h in handlers.items() if h not in (signal.SIG_IGN, None)}
    for number in handlers:
        signal.signal(number, note)
    try:
        yield received
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    for number in dict.fromkeys(map(signal.Signals, received)):
        if not callable(handler := handlers.get(number)):
            raise SystemExit(128 + number)
        handler(number, None)
