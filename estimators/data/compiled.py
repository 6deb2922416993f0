"""How the host's kernels are compiled, and the word-sized moves that they share."""

import contextlib
import functools
import pickle
import warnings
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import extending
from numba.core import caching
from numba.core.runtime import rtsys


class _Cache(caching.FunctionCache):
    """A damaged or full cache costs a compile, and no more."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba's own method first imports all of its compiler, and SciPy: half a second.
        load = getattr(self, "_load_overload", super().load_overload)
        rtsys.initialize(context)
        try:
            return load(signature, context)
        except (EOFError, OSError, pickle.UnpicklingError):
            with contextlib.suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):
            super().save_overload(signature, compiled)


@functools.cache
def _warn_of_no_cache() -> None:
    warnings.warn(
        "There is no folder to keep compiled kernels in, so each run compiles them anew. Set "
        "NUMBA_CACHE_DIR to one that can be written.",
        stacklevel=2,
    )


def cached(compiler: Any, *sources: str | Path) -> Callable[[Any], Any]:
    """Has a lazy compiler of Numba's keep its code on disk, until one of these files changes.

    Numba watches a function's own file alone, and its cache outlasts an upgrade. It names the
    cache's files after the function.
    """
    digest = zlib.crc32(b"".join(Path(source).read_bytes() for source in sources))

    def decorate(function: Any) -> Any:
        function.__qualname__ += f"_{digest:08x}"
        compiled = compiler(function)
        try:
            compiled._cache = _Cache(function)
        except RuntimeError:
            _warn_of_no_cache()
        return compiled

    return decorate


# A kernel that allocates nothing need not count references, which costs more than a short field.
_OPTIONS: dict[str, Any] = {"_nrt": False, "forceinline": True, "no_cfunc_wrapper": True}
kernel = cached(numba.njit(nogil=True, **_OPTIONS), __file__)
array_kernel = cached(numba.njit(nogil=True, no_cfunc_wrapper=True), __file__)  # type: ignore[call-overload]
"""Compiles a kernel that may make arrays of its own."""

helper = extending.register_jitable(**_OPTIONS)
_intrinsic: Any = extending.intrinsic

int64: Any = np.int64
"""Widens a number within a kernel, where the result stands for any `int`."""


_WORD, _SIXTEEN = ir.IntType(64), ir.VectorType(ir.IntType(8), 16)


def _pointer(context: Any, builder: Any, signature: Any, args: Any, kind: Any) -> Any:
    """Points at a value of that kind in the array `args[0]`, at the index `args[1]`."""
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    return builder.bitcast(builder.gep(data, [args[1]]), kind.as_pointer())


@_intrinsic
def load_word(_: Any, data: Any, index: Any) -> Any:
    """Returns `data[index:index + 8]` as a little-endian `int64`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_pointer(context, builder, signature, args, _WORD), align=1)

    return numba.int64(data, numba.int64), generate


@_intrinsic
def _store_word(_: Any, data: Any, index: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[2], _pointer(context, builder, signature, args, _WORD), align=1)
        return context.get_dummy_value()

    return numba.void(data, numba.int64, numba.int64), generate


@_intrinsic
def _first_of_sixteen(_: Any, data: Any, index: Any, wanted: Any) -> Any:
    """Returns the place of the first of 16 bytes that is in the tuple `wanted`, or else 16."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        text = builder.load(_pointer(context, builder, signature, args, _SIXTEEN), align=1)
        found, everywhere = _WORD(1 << 16), ir.VectorType(ir.IntType(32), 16)(None)
        for i, kind in enumerate(wanted):
            byte = context.cast(builder, builder.extract_value(args[2], i), kind, numba.uint8)
            one = builder.insert_element(_SIXTEEN(None), byte, _WORD(0))
            same = builder.icmp_unsigned("==", text, builder.shuffle_vector(one, one, everywhere))
            found = builder.or_(found, builder.zext(builder.bitcast(same, ir.IntType(16)), _WORD))
        return builder.cttz(found, ir.IntType(1)(1))

    return numba.int64(data, numba.int64, wanted), generate


@helper
def find(data: np.ndarray, i: int, stop: int, wanted: tuple[int, ...]) -> int:
    """Returns the first place from `i` that holds one of the `wanted` bytes, or else `stop`."""
    while i < stop and i + 16 <= len(data):
        place = _first_of_sixteen(data, i, wanted)
        i += place
        if place < 16:
            return min(i, stop)
    while i < stop and int64(data[np.uint64(i)]) not in wanted:
        i += 1
    return min(i, stop)


@helper
def starts_with(data: np.ndarray, i: int, mark: np.ndarray) -> bool:
    same = 0 <= i <= len(data) - len(mark)
    for k in range(len(mark)):
        same = same and data[np.uint64(i + k)] == mark[k]
    return same


PADDING = 8
"""The bytes that `copy` may read and write past the end of a value."""


@helper
def copy(data: np.ndarray, start: int, stop: int, out: np.ndarray, target: int) -> None:
    """Copies `data[start:stop]` to `out[target:]`, a word at a time."""
    while start < stop:
        _store_word(out, target, load_word(data, start))
        start, target = start + 8, target + 8
