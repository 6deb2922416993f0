"""Turns the use of JAX in a forked process, which would hang, into an error."""

import os

from estimators import jax_internals
from estimators.errors import ConfigError

_processes_with_runtime: set[int] = set()


def check_not_forked() -> None:
    """Raises if this process was forked from one in which JAX was already running."""
    if _processes_with_runtime - {os.getpid()}:
        raise ConfigError(
            "This process was forked from one that had already used JAX, whose threads a fork does "
            "not copy. Start workers with `multiprocessing.get_context('spawn')` and pass them the "
            "model, which can be pickled, or fork before the first use of JAX."
        )


def _before_fork() -> None:
    if not _processes_with_runtime and jax_internals.runtime_has_started():
        _processes_with_runtime.add(os.getpid())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)
