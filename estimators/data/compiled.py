"""How the readers' kernels are compiled, and the word-sized moves that they share."""

from typing import Any

import numba
import numpy as np
from numba import extending

# No kernel allocates, so none needs to count references, which would cost more than a short field.
_OPTIONS: dict[str, Any] = {"_nrt": False, "forceinline": True, "no_cfunc_wrapper": True}
kernel = numba.njit(nogil=True, cache=True, **_OPTIONS)
helper = extending.register_jitable(**_OPTIONS)
_intrinsic: Any = extending.intrinsic

int64: Any = np.int64
"""Widens a number within a kernel, where the result stands for any `int`."""


def _word_pointer(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    word = context.get_value_type(numba.int64)
    return builder.bitcast(builder.gep(data, [index]), word.as_pointer())


@_intrinsic
def load_word(_: Any, data: Any, index: Any) -> Any:
    """Returns `data[index:index + 8]` as a little-endian `int64`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_word_pointer(context, builder, signature.args[0], *args), align=1)

    return numba.int64(data, numba.int64), generate


@_intrinsic
def _store_word(_: Any, data: Any, index: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = _word_pointer(context, builder, signature.args[0], *args[:2])
        builder.store(args[2], pointer, align=1)
        return context.get_dummy_value()

    return numba.void(data, numba.int64, numba.int64), generate


PADDING = 8
"""The bytes that `copy` may read and write past the end of a value."""


@helper
def copy(data: np.ndarray, start: int, stop: int, out: np.ndarray, target: int) -> None:
    """Copies `data[start:stop]` to `out[target:]`, a word at a time."""
    while start < stop:
        _store_word(out, target, load_word(data, start))
        start, target = start + 8, target + 8
