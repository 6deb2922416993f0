"""Ends this process, with a message, when another process of its cluster is gone.

A collective that has lost a member may wait for ever, and cannot be interrupted. So each process
counts up in the coordinator's key-value store, and a thread watches the counts of the others.
"""

import atexit
import contextlib
import ctypes
import itertools
import os
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any, NoReturn

import jax

EXIT_STATUS = 3
_FOLDER, _ENDED = "estimators/heartbeat/", "ended"
_CHECKS_PER_TIMEOUT = 10
_COORDINATOR_GONE = "Process 0, which coordinates the cluster, no longer answers"

_calls_in_progress: list[None] = []
_exiting = threading.Lock()


@contextlib.contextmanager
def needing_others() -> Iterator[None]:
    """Marks a block that needs all processes, so that even one's normal exit is a failure."""
    _calls_in_progress.append(None)
    try:
        yield
    finally:
        _calls_in_progress.pop()


@contextlib.contextmanager
def deadline(seconds: float, message: str) -> Iterator[None]:
    """Ends the process with the message, if the block takes longer."""
    timer = threading.Timer(seconds, _exit, [message])
    with contextlib.suppress(RuntimeError):  # No thread starts while Python shuts down.
        timer.start()
    try:
        yield
    finally:
        timer.cancel()


def start(client: Any, index: int, count: int, timeout: float) -> None:
    watchdog = _Watchdog(client, index, count, timeout)
    watchdog.start()
    # Handlers run last to first, so this one comes before JAX disconnects.
    atexit.register(watchdog.leave)


class _Watchdog(threading.Thread):
    def __init__(self, client: Any, index: int, count: int, timeout: float) -> None:
        super().__init__(name="estimators-watchdog", daemon=True)
        self._client, self._index, self._timeout = client, index, timeout
        self._last_seen = {i: ("", time.monotonic()) for i in range(count) if i != index}
        self._leaving = threading.Event()
        self._abort_handler = ctypes.CFUNCTYPE(None, ctypes.c_int)(self._on_abort)
        if index and os.name == "posix":
            ctypes.CDLL(None).signal(signal.SIGABRT, self._abort_handler)

    def leave(self) -> None:
        """Waits, still watching, until every process has come to its end."""
        self._leaving.set()
        self.join()
        if self._index and os.name == "posix":
            ctypes.CDLL(None).signal(signal.SIGABRT, None)

    def run(self) -> None:
        for beat in itertools.count():
            leaving = self._leaving.is_set()
            heartbeats = self._exchange(f"{_ENDED} {beat}" if leaving else str(beat))
            if leaving and all(heartbeats.get(i, "").startswith(_ENDED) for i in self._last_seen):
                return
            for other in self._last_seen:
                self._check(other, heartbeats.get(other, ""))
            pause = min(self._timeout / _CHECKS_PER_TIMEOUT, 1)
            (time.sleep if leaving else self._leaving.wait)(pause)

    def _exchange(self, heartbeat: str) -> dict[int, str]:
        """Returns every process's heartbeat, after giving this one's."""
        # The call has no deadline of its own, and a coordinator may be frozen or cut off.
        with deadline(self._timeout, self._message(_COORDINATOR_GONE)):
            try:
                self._client.key_value_set(
                    f"{_FOLDER}{self._index}", heartbeat, allow_overwrite=True
                )
                found = self._client.key_value_dir_get(_FOLDER)
            except jax.errors.JaxRuntimeError:
                _exit(self._message(_COORDINATOR_GONE))
        return {int(key.rpartition("/")[2]): value for key, value in found}

    def _check(self, other: int, heartbeat: str) -> None:
        last, since = self._last_seen[other]
        missed = heartbeat.startswith(_ENDED) and bool(_calls_in_progress)
        if heartbeat != last and not missed:
            self._last_seen[other] = (heartbeat, time.monotonic())
        elif time.monotonic() - since >= self._timeout:
            silent = f"has been silent for {self._timeout:g} seconds"
            fate = "has ended while this one still needs it" if missed else silent
            _exit(self._message(f"Process {other} {fate}"))

    def _on_abort(self, _: int) -> None:
        """JAX aborts as soon as it loses the coordinator, before Python's handlers could run."""
        self._exchange("aborted")

    def _message(self, reason: str) -> str:
        return (
            f"{reason}, so process {self._index} stops. The other's log may say why. "
            "Start all processes again, and they resume from the last checkpoint."
        )


def _exit(message: str) -> NoReturn:
    with _exiting:
        try:
            os.write(2, f"\nError: {message}\n".encode())
        finally:
            os._exit(EXIT_STATUS)
