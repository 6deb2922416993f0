"""Tunes how the process uses memory on Linux, and does nothing elsewhere."""

import contextlib
import ctypes
import sys
import threading
from typing import Any

import jax
import pyarrow as pa

_HUGE_PAGE = 2 << 20
_PREFER, _COLLAPSE = 14, 25  # MADV_HUGEPAGE acts over minutes; MADV_COLLAPSE needs Linux 6.1.


def reuse() -> None:
    """Has glibc keep a step's temporary memory for the next, in place of faulting it in anew.

    It keeps up to twice the size of the largest block that it has unmapped, if that is under 32 MB.
    """
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc.malloc.restype = ctypes.c_void_p
        libc.free(ctypes.c_void_p(libc.malloc(ctypes.c_size_t(15 << 20))))


def trim() -> None:
    """Has glibc and Arrow give up what compiling, reading and saving have freed: 100 MB or more.

    They keep a heap for each thread, so what one has freed is of no use to the next.
    """
    if sys.platform == "linux":
        pa.default_memory_pool().release_unused()
        with contextlib.suppress(AttributeError):  # Another C library.
            ctypes.CDLL(None).malloc_trim(0)


def use_huge_pages(tree: Any) -> None:
    """Moves the large arrays that are on one CPU device to huge pages, in the background.

    Much of the time that a random row of a table takes goes into finding its page.
    """
    if sys.platform != "linux" or jax.default_backend() != "cpu":
        return
    spans = [
        # Waiting raises a lack of memory as an error, where asking for the address would abort.
        (array.block_until_ready().unsafe_buffer_pointer(), array.nbytes)
        for array in jax.tree.leaves(tree)
        if getattr(array, "size", 0) >= _HUGE_PAGE // 2
        and not isinstance(array, jax.core.Tracer)
        and len(array.devices()) == 1
    ]
    if spans:
        threading.Thread(target=_advise, args=[spans], name="estimators-pages", daemon=True).start()


def _advise(spans: list[tuple[int, int]]) -> None:
    """The advice changes no contents, so it does no harm if an array is gone by now."""
    madvise = ctypes.CDLL(None).madvise
    for start, size in spans:
        low, high = -(-start // _HUGE_PAGE) * _HUGE_PAGE, (start + size) // _HUGE_PAGE * _HUGE_PAGE
        for advice in (_PREFER, _COLLAPSE):
            madvise(ctypes.c_void_p(low), ctypes.c_size_t(max(high - low, 0)), advice)
