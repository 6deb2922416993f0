"""What Numba lacks for work on raw addresses: loads, atomics and calls to C."""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.extending import intrinsic

_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_INT = numba.int64

_UNWRAPPED: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}

helper = numba.njit(error_model="numpy", **_UNWRAPPED)
inlined = numba.njit(error_model="numpy", forceinline=True, **_UNWRAPPED)


def _instruction(*arguments: Any, result: Any = numba.void) -> Callable[[Any], Any]:
    """Makes a Numba function, of up to three arguments, from the builder of its LLVM code."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
            return emit(builder, *values)

        typed = (result(*arguments), generate)
        by_count = [lambda _: typed, lambda _, a: typed, lambda _, a, b: typed]
        return intrinsic([*by_count, lambda _, a, b, c: typed][len(arguments)])

    return decorate


def _element(builder: Any, address: Any, kind: Any, index: Any = None) -> Any:
    pointer = builder.inttoptr(address, kind.as_pointer())
    return pointer if index is None else builder.gep(pointer, [index])


@_instruction(_INT, _INT, result=_INT)
def int_at(builder: Any, address: Any, index: Any) -> Any:
    return builder.sext(builder.load(_element(builder, address, _I32, index)), _I64)


@_instruction(_INT, _INT, result=_INT)
def word_at(builder: Any, address: Any, index: Any) -> Any:
    return builder.load(_element(builder, address, _I64, index))


@_instruction(_INT, _INT, _INT)
def set_word(builder: Any, address: Any, index: Any, value: Any) -> None:
    builder.store(value, _element(builder, address, _I64, index))


@_instruction(_INT, _INT, _INT, result=_INT)
def fetch_add(builder: Any, address: Any, index: Any, value: Any) -> Any:
    """Adds to a word atomically, and returns what it held."""
    return builder.atomic_rmw("add", _element(builder, address, _I64, index), value, "acq_rel")


@_instruction(_INT)
def prefetch(builder: Any, address: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [_I8.as_pointer(), _I32, _I32, _I32])
    function = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=kind)
    builder.call(function, [_element(builder, address, _I8), _I32(0), _I32(3), _I32(1)])


@_instruction(_INT, _INT, result=_INT)
def call(builder: Any, function: Any, argument: Any) -> Any:
    """Calls the C function of one word at an address."""
    return builder.call(_element(builder, function, ir.FunctionType(_I64, [_I64])), [argument])


def address_of(symbol: str) -> Any:
    """Returns a Numba function that gives the address of a C function, found when it is linked."""

    @_instruction(result=_INT)
    def address(builder: Any) -> Any:
        kind = ir.FunctionType(_I64, [_I64])
        return builder.ptrtoint(builder.module.declare_intrinsic(symbol, fnty=kind), _I64)

    return address


_malloc, _free = address_of("malloc"), address_of("free")


@helper
def allocate(size: int) -> tuple[int, int]:
    """Returns what to `release`, and the start of `size` bytes on a cache line."""
    memory = call(_malloc(), size + 64)
    return memory, (memory + 63) & ~63


@helper
def release(memory: int) -> None:
    call(_free(), memory)
