"""Hands memory that is no longer in use back to the system."""

import contextlib
import ctypes


def trim() -> None:
    """Has glibc give up what compiling, reading and saving have freed: 100 MB or more.

    It keeps a heap for each thread, so what one has freed is of no use to the next.
    """
    with contextlib.suppress(AttributeError, OSError, TypeError):  # Another C library.
        ctypes.CDLL(None).malloc_trim(0)
