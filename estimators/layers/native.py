"""What Numba lacks for work on raw addresses: loads, vectors, atomics and calls to C."""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from estimators.layers.tiles import TILE_COLUMNS, TILE_ROWS

_I8, _I32, _I64, _F32 = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.FloatType()
_INT = numba.int64

_UNWRAPPED: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}

helper = numba.njit(error_model="numpy", **_UNWRAPPED)
exported = numba.cfunc(_INT(_INT), cache=True, error_model="numpy")
"""Compiles a function of one address for C to call."""


def _instruction(*arguments: Any, result: Any = numba.void) -> Callable[[Any], Any]:
    """Makes a Numba function, of up to three arguments, from the builder of its LLVM code."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
            return emit(builder, *values) or context.get_dummy_value()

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
        return builder.ptrtoint(cgutils.get_or_insert_function(builder.module, kind, symbol), _I64)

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


def _broadcast(builder: Any, value: Any, kind: Any) -> Any:
    first = builder.insert_element(kind(None), value, _I32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_I32, kind.count)(None))


@_instruction(*[numba.types.UniTuple(_INT, 3)] * 3)
def multiply_tile(builder: Any, *triples: Any) -> None:
    """Sets a tile of C to A @ B, or adds that to it.

    It takes `(C, its row stride, whether to add)`, `(A, its row stride, its column stride)` and
    `(B, its row stride, its number of rows)`.
    """
    (c, c_row, adds), (a, a_row, a_column), (b, b_row, depth) = (
        cgutils.unpack_tuple(builder, triple) for triple in triples
    )
    kind = ir.VectorType(_F32, TILE_COLUMNS)
    fused = builder.module.declare_intrinsic(
        f"llvm.fmuladd.v{TILE_COLUMNS}f32", fnty=ir.FunctionType(kind, [kind] * 3)
    )

    def at(start: Any, index: Any, stride: Any) -> Any:
        return builder.add(start, builder.mul(index, stride))

    targets = [_element(builder, at(c, _I64(i), c_row), kind) for i in range(TILE_ROWS)]
    sums = [cgutils.alloca_once_value(builder, kind(None)) for _ in targets]
    with builder.if_then(builder.icmp_signed("!=", adds, _I64(0))):
        for total, target in zip(sums, targets, strict=True):
            builder.store(builder.load(target, align=4), total)
    with cgutils.for_range(builder, depth) as loop:
        row = builder.load(_element(builder, at(b, loop.index, b_row), kind), align=4)
        for i, total in enumerate(sums):
            factor = _element(builder, at(at(a, _I64(i), a_row), loop.index, a_column), _F32)
            factors = _broadcast(builder, builder.load(factor), kind)
            builder.store(builder.call(fused, [factors, row, builder.load(total)]), total)
    for total, target in zip(sums, targets, strict=True):
        builder.store(builder.load(total), target, align=4)


def _vector_instruction(lanes: int, operation: str) -> Any:
    kind = ir.VectorType(_F32, lanes)

    @_instruction(_INT, _INT, numba.float32)
    def emit(builder: Any, target: Any, source: Any, factor: Any) -> None:
        target, value = _element(builder, target, kind), kind(None)
        if operation != "clear":
            value = builder.load(_element(builder, source, kind), align=4)
        if operation == "add":
            factors = _broadcast(builder, factor, kind)
            value = builder.fadd(builder.load(target, align=4), builder.fmul(value, factors))
        builder.store(value, target, align=4)

    return emit


def _row_operation(operation: str) -> Any:
    """Returns `f(target, source, size, factor)`, which copies, adds or clears `size` bytes."""
    eight, one = _vector_instruction(8, operation), _vector_instruction(1, operation)

    def apply(target: int, source: int, size: int, factor: float) -> None:
        done = 0
        while done + 32 <= size:
            eight(target + done, source + done, factor)
            done += 32
        while done < size:
            one(target + done, source + done, factor)
            done += 4

    # Numba cannot tell closures apart by name, and would link one in place of another.
    apply.__name__ = apply.__qualname__ = f"{operation}_row"
    return helper(apply)


copy_row, add_row, clear_row = map(_row_operation, ("copy", "add", "clear"))
