"""The processes of a run, and the messages between them. A single process sends none."""

import contextlib
import hashlib
import json
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from estimators import jax_internals
from estimators.checkpoint.writer import ProcessGroup
from estimators.errors import ConfigError

_LENGTH_BYTES = 8
_BARRIER_MILLISECONDS = 24 * 3600 * 1000
"""A barrier must wait for the slowest disk. The watchdog notices if a process has died."""


def count() -> int:
    return jax.process_count() if jax.distributed.is_initialized() else 1


def index() -> int:
    return jax.process_index() if jax.distributed.is_initialized() else 0


def process_group() -> ProcessGroup:
    """Returns the processes as writers of checkpoints."""
    if count() == 1:
        return ProcessGroup()
    client = jax_internals.coordinator_client()
    return ProcessGroup(
        index(), count(), lambda name: client.wait_at_barrier(name, _BARRIER_MILLISECONDS)
    )


class Channel:
    """Carries a series of messages of about one size. All processes call it, on the main thread."""

    def __init__(self) -> None:
        self._capacity = 1024

    def exchange(self, header: Any, body: bytes = b"") -> list[tuple[Any, bytes]]:
        """Returns what each process gave: JSON, and bytes."""
        messages = self._gather(json.dumps(header).encode() + b"\n" + body)
        parts = (message.partition(b"\n") for message in messages)
        return [(json.loads(header), body) for header, _, body in parts]

    def _gather(self, message: bytes) -> list[bytes]:
        from jax.experimental import multihost_utils

        framed = len(message).to_bytes(_LENGTH_BYTES, "little") + message
        while True:
            own = np.frombuffer(framed[: self._capacity].ljust(self._capacity, b"\0"), np.uint8)
            frames = np.asarray(multihost_utils.process_allgather(own))
            ends = [_LENGTH_BYTES + int.from_bytes(f[:_LENGTH_BYTES], "little") for f in frames]
            if max(ends) <= self._capacity:
                return [f[_LENGTH_BYTES:end].tobytes() for f, end in zip(frames, ends, strict=True)]
            self._capacity = 1 << (max(ends) - 1).bit_length()


def anywhere(flag: bool) -> bool:
    """Whether the flag is set in any process, so that all can act at the same step."""
    return flag if count() == 1 else any(received for received, _ in Channel().exchange(flag))


@contextlib.contextmanager
def sharing(*kinds: type[Exception]) -> Iterator[None]:
    """Raises an error of these kinds on every process, if the block raises one on any."""
    own = None
    try:
        yield
    except kinds as error:
        own = error
    if count() > 1:
        found = next((i for i, kind in enumerate(kinds) if isinstance(own, kind)), None)
        for (kind, message), _ in Channel().exchange([found, str(own)]):
            if kind is not None:
                raise kinds[kind](message) from own
    if own:
        raise own


def require_same(facts: dict[str, Any]) -> None:
    """Raises on every process, unless all of them have the same JSON under each name."""
    if count() == 1:
        return
    digests = {
        name: hashlib.sha256(json.dumps(fact, sort_keys=True).encode()).hexdigest()[:16]
        for name, fact in facts.items()
    }
    first, *others = (received for received, _ in Channel().exchange(digests))
    for other, received in enumerate(others, 1):
        for name in first:
            if received.get(name) != first[name]:
                raise ConfigError(
                    f"Processes 0 and {other} differ in {name}. All must make the same calls with "
                    "the same settings, and see the same files and `model_dir`."
                )
