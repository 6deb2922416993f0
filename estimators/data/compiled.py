"""Compiles kernels with Numba and caches them, and holds the helpers that they share.

Every private interface of Numba that the reading and encoding of data use is in this module. They
only save time, so if one changes, we warn and go on with plain Numba.
"""

import contextlib
import functools
import logging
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

_logger = logging.getLogger(__name__)

_DAMAGED_CACHE = (EOFError, OSError, pickle.UnpicklingError)
_CHANGED_INTERFACE = (AttributeError, ImportError, TypeError)
_NUMBA_CHANGED = (
    "This version of Numba has changed an interface that jax-estimators uses, so starting and "
    "reading data are slower. A newer jax-estimators may know it."
)
_NO_CACHE = (
    "There is no folder to keep compiled kernels in, so each run compiles them anew. Set "
    "NUMBA_CACHE_DIR to one that can be written."
)
_COMPILING = "Compiling kernels, which may take a minute. They will be cached for later runs."

_log_once = functools.cache(_logger.info)
_warn_once = functools.cache(warnings.warn)


class _Cache:
    """Wraps a kernel's cache, so that it loads sooner, and damage to it costs only a compile."""

    def __init__(self, plain: Any) -> None:
        self._plain = plain

    def __getattr__(self, name: str) -> Any:
        return getattr(self._plain, name)

    def load_overload(self, *arguments: Any) -> Any:
        try:
            loaded = self._load(*arguments)
        except _DAMAGED_CACHE:
            loaded = None
            with contextlib.suppress(OSError):
                self._plain.flush()
        if loaded is None:
            _log_once(_COMPILING)
        return loaded

    def save_overload(self, *arguments: Any) -> None:
        with contextlib.suppress(*_DAMAGED_CACHE):
            self._plain.save_overload(*arguments)

    def _load(self, *arguments: Any) -> Any:
        # Numba's own method first imports all of its compiler, and SciPy: half a second.
        try:
            from numba.core.runtime import rtsys

            signature, context = arguments
            rtsys.initialize(context)
            return self._plain._load_overload(signature, context)
        except (*_CHANGED_INTERFACE, ValueError):
            _warn_once(_NUMBA_CHANGED)
            return self._plain.load_overload(*arguments)


def cached(compiler: Any, *sources: str | Path) -> Callable[[Any], Any]:
    """Returns a decorator that compiles lazily, and caches the code until `sources` change.

    Numba watches only a function's own file, and not those of the helpers that it calls. It names
    the cache's files after the function, so a digest of `sources` goes into that name.
    """
    digest = zlib.crc32(b"".join(Path(source).read_bytes() for source in sources))

    def decorate(function: Any) -> Any:
        function.__qualname__ += f"_{digest:08x}"
        compiled = compiler(function)
        try:
            compiled.enable_caching()
            compiled._cache = _Cache(compiled._cache)
        except RuntimeError:
            _warn_once(_NO_CACHE)
        except _CHANGED_INTERFACE:
            _warn_once(_NUMBA_CHANGED)
        return compiled

    return decorate


def _if_known(**options: bool) -> dict[str, Any]:
    """Returns undocumented options of the compiler, or none if it no longer has them all."""
    with contextlib.suppress(*_CHANGED_INTERFACE):
        from numba.core.cpu import CPUTargetOptions

        if all(hasattr(CPUTargetOptions, name) for name in options):
            return options
    _warn_once(_NUMBA_CHANGED)
    return {}


# A kernel that allocates nothing need not count references, which costs more than a short field.
_NO_ALLOCATION = _if_known(_nrt=False)
_NO_C_WRAPPER = _if_known(no_cfunc_wrapper=True)
_INLINED: dict[str, Any] = _NO_ALLOCATION | _NO_C_WRAPPER | {"forceinline": True}

kernel = cached(numba.njit(nogil=True, **_INLINED), __file__)
"""Compiles a function that Python calls, and that makes no arrays."""

array_kernel = cached(numba.njit(nogil=True, **_NO_C_WRAPPER), __file__)
"""Compiles a function that Python calls, and that may make arrays."""

helper = extending.register_jitable(**_INLINED)
"""Compiles a function into the kernels that call it."""

subroutine = extending.register_jitable(forceinline=False, **_NO_ALLOCATION, **_NO_C_WRAPPER)
"""Like `helper`, for a function that is too large or too seldom called to inline."""

int64: Any = np.int64
"""Widens a number within a kernel, where the result stands for any `int`."""

_intrinsic: Any = extending.intrinsic
_BYTE, _WORD = ir.IntType(8), ir.IntType(64)
_SIXTEEN = ir.VectorType(_BYTE, 16)


def loader(bits: int) -> Any:
    """Returns `load(address)`, which reads an unaligned unsigned integer within a kernel."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = builder.load(builder.inttoptr(args[0], ir.IntType(bits).as_pointer()), align=1)
        return builder.zext(word, _WORD)

    return _intrinsic(lambda _, address: (numba.uint64(numba.int64), generate))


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
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _pointer(context, builder, signature, args, _WORD), align=1)

    return numba.void(data, numba.int64, numba.int64), generate


@_intrinsic
def _first_of_sixteen(_: Any, data: Any, index: Any, wanted: Any) -> Any:
    """Returns the index of the first of 16 bytes that is in the tuple `wanted`, or else 16."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        text = builder.load(_pointer(context, builder, signature, args, _SIXTEEN), align=1)
        found = _WORD(1 << 16)
        everywhere = ir.VectorType(ir.IntType(32), 16)(None)
        for i in range(len(wanted)):
            byte = builder.trunc(builder.extract_value(args[2], i), _BYTE)
            one = builder.insert_element(_SIXTEEN(None), byte, _WORD(0))
            same = builder.icmp_unsigned("==", text, builder.shuffle_vector(one, one, everywhere))
            found = builder.or_(found, builder.zext(builder.bitcast(same, ir.IntType(16)), _WORD))
        return builder.cttz(found, ir.IntType(1)(1))

    return numba.int64(data, numba.int64, wanted), generate


@helper
def find(data: np.ndarray, i: int, stop: int, wanted: tuple[int, ...]) -> int:
    """Returns the first index from `i` that holds one of the `wanted` bytes, or else `stop`."""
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
