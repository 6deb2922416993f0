"""Lets one process at a time write to a folder in an object store.

The lease is an object that only conditional writes change. Its holder keeps rewriting it, and
another process may take it once it has gone unchanged for as many seconds as it says.
"""

import contextlib
import errno
import json
import logging
import math
import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from typing import Any

from estimators.errors import CheckpointError, refusal
from estimators.files import remote
from estimators.files.client import ChangedError, RemoteError
from estimators.files.remote import RemotePath

_logger = logging.getLogger(__name__)
_VARIABLE = "ESTIMATORS_LEASE_SECONDS"
_FORMAT_VERSION = 1


@contextlib.contextmanager
def leased(folder: RemotePath, file: RemotePath | None = None) -> Iterator[None]:
    """Holds a folder's lease, which is kept in `file`, or else in the folder.

    If the lease is lost, as after a long pause, every later write to the folder raises.
    """
    lease = _Lease(file or folder / ".lease", _seconds())
    lease.take(folder)
    done = threading.Event()
    renewing = threading.Thread(target=lease.keep, args=[done], name="lease", daemon=True)
    remote.write_guards[folder] = lease.check
    renewing.start()
    try:
        folder.remove_unfinished()
        yield
    finally:
        done.set()
        renewing.join()
        remote.write_guards.pop(folder, None)
        with contextlib.suppress(OSError):  # Then it runs out by itself.
            lease.write(seconds=0)


class _Lease:
    def __init__(self, file: RemotePath, seconds: float) -> None:
        self._file = file
        self._seconds = seconds
        self._holder = f"process {os.getpid()} on {socket.gethostname()}"
        self._token = secrets.token_hex(16)
        self._lock = threading.Lock()
        self._version: Any = None
        self._written_at = 0.0

    def take(self, folder: RemotePath) -> None:
        with contextlib.suppress(FileNotFoundError):
            content, self._version = self._file.read_version()
            found = self._parse(content)
            if found["seconds"] and (left := found["seconds"] - self._age()) > 0:
                raise CheckpointError(
                    f"Another run is writing to {folder}: {found['holder']}. Wait for it to end, "
                    "or choose another folder. If it was killed, its lease runs out in "
                    f"{math.ceil(left)} seconds."
                )
        try:
            self.write(self._seconds)
        except ChangedError:
            raise CheckpointError(
                f"Another run is writing to {folder}. Wait for it to end, or choose another folder."
            ) from None

    def keep(self, done: threading.Event) -> None:
        while not done.wait(self._seconds / 6):
            try:
                self.write(self._seconds)
            except OSError as error:
                _logger.debug("The lease was not renewed: %s", error)

    def check(self) -> None:
        """Raises unless the lease will be ours for a good while."""
        # Unlike the monotonic clock, this one goes on while the machine is suspended.
        if not 0 <= time.time() - self._written_at < self._seconds / 2:
            try:
                self.write(self._seconds)
            except (ChangedError, FileNotFoundError):
                problem = "this run's lease ran out or was deleted, so another may be writing there"
                raise RemoteError(errno.ENOLCK, problem, str(self._file.parent)) from None

    def write(self, seconds: float) -> None:
        with self._lock:
            now = time.time()
            fields = {"holder": self._holder, "token": self._token, "time": now, "seconds": seconds}
            content = json.dumps({"format_version": _FORMAT_VERSION, **fields}).encode()
            try:
                self._version = self._file.write_if(content, self._version)
            except ChangedError:
                # An earlier write of ours may have arrived although it seemed to fail.
                found, version = self._file.read_version()
                if self._token.encode() not in found:
                    raise
                self._version = self._file.write_if(content, version)
            self._written_at = now

    def _age(self) -> float:
        """Returns the least age that the lease can have. Only the store's own clock is trusted."""
        clock = self._file.with_name(f"{self._file.name}-clock")
        clock.write_bytes(b"")
        rounding = 1
        return (clock.stat().st_mtime_ns - self._file.stat().st_mtime_ns) / 1e9 - rounding

    def _parse(self, content: bytes) -> dict[str, Any]:
        try:
            fields = json.loads(content)
            return {"holder": fields["holder"], "seconds": float(fields["seconds"])}
        except (ValueError, KeyError, TypeError):
            raise CheckpointError(
                f"{self._file} is not a lease that this release can read. "
                "Delete it, if no run is writing there."
            ) from None


def _seconds() -> float:
    given = os.environ.get(_VARIABLE, "60")
    with contextlib.suppress(ValueError):
        if 0 < float(given) < math.inf:
            return float(given)
    raise refusal(_VARIABLE, "a number of seconds above 0", given)
