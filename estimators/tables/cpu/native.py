"""What Numba lacks for work on raw addresses: loads, atomics, calls to C and `float32` vectors.

LLVM spreads a vector of any length over the registers that the processor has. Addresses, sizes
and strides are in bytes.
"""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.extending import intrinsic, models, register_model

from estimators.tables.cpu.constants import TILE_COLUMNS

LINE, SQUARE = 4 * TILE_COLUMNS, 4 * TILE_COLUMNS**2
"""The bytes in a row of a tile, and in as many such rows as it has columns."""

_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_INT = numba.int64

_UNWRAPPED: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}

helper = numba.njit(error_model="numpy", **_UNWRAPPED)
inlined = numba.njit(error_model="numpy", forceinline=True, **_UNWRAPPED)
_literal_intrinsic: Any = intrinsic(prefer_literal=True)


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


class _Vector(numba.types.Type):
    def __init__(self, lanes: int) -> None:
        self.llvm = ir.VectorType(ir.FloatType(), lanes)
        super().__init__(f"float32x{lanes}")


@register_model(_Vector)
class _InRegisters(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _Vector) -> None:
        super().__init__(manager, kind, kind.llvm)


@_literal_intrinsic
def zeros(_: Any, lanes: Any) -> Any:
    kind = _Vector(lanes.literal_value)
    return kind(lanes), lambda *_: kind.llvm(None)


@_literal_intrinsic
def load(_: Any, address: Any, lanes: Any) -> Any:
    kind = _Vector(lanes.literal_value)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(builder.inttoptr(values[0], kind.llvm.as_pointer()), align=4)

    return kind(numba.int64, lanes), generate


@_literal_intrinsic
def store(_: Any, address: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.store(values[1], builder.inttoptr(values[0], vector.llvm.as_pointer()), align=4)

    return numba.void(numba.int64, vector), generate


@_literal_intrinsic
def add(_: Any, first: Any, second: Any) -> Any:
    return first(first, first), lambda _, builder, __, values: builder.fadd(*values)


@_literal_intrinsic
def add_times(_: Any, total: Any, vector: Any, factor: Any) -> Any:
    """Returns `total + vector * factor`, for a number or a vector of one lane."""
    kind, index = total.llvm, ir.IntType(32)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        number = values[2]
        if isinstance(factor, _Vector):
            number = builder.extract_element(number, index(0))
        first = builder.insert_element(kind(None), number, index(0))
        factors = builder.shuffle_vector(first, first, ir.VectorType(index, kind.count)(None))
        name = f"llvm.fmuladd.v{kind.count}f32"
        fused = builder.module.declare_intrinsic(name, fnty=ir.FunctionType(kind, [kind] * 3))
        return builder.call(fused, [values[1], factors, values[0]])

    return total(total, total, factor if isinstance(factor, _Vector) else numba.float32), generate


@inlined
def clear_row(target: int, size: int) -> None:
    whole = size & -64
    for done in range(0, whole, 64):
        store(target + done, zeros(16))
    for done in range(whole, size, 4):
        store(target + done, zeros(1))


@inlined
def copy_row(target: int, source: int, size: int) -> None:
    done = 0
    while done + 64 <= size:
        store(target + done, load(source + done, 16))
        done += 64
    while done + 16 <= size:
        store(target + done, load(source + done, 4))
        done += 16
    while done < size:
        store(target + done, load(source + done, 1))
        done += 4


@inlined
def add_row(target: int, source: int, size: int, factor: float) -> None:
    done = 0
    while done + 64 <= size:
        store(target + done, add_times(load(target + done, 16), load(source + done, 16), factor))
        done += 64
    while done + 16 <= size:
        store(target + done, add_times(load(target + done, 4), load(source + done, 4), factor))
        done += 16
    while done < size:
        store(target + done, add_times(load(target + done, 1), load(source + done, 1), factor))
        done += 4


@inlined
def multiply_tile(c: Any, a: Any, b: int, squares: int, adds: bool) -> None:
    """Sets four rows of `TILE_COLUMNS` in C to A @ B, or adds that to them.

    B is the address of so many packed `squares` of `TILE_COLUMNS`, one below the other. C is an
    address and a row stride. A has those, a column stride, and its stride from square to square.
    """
    (out, out_row), (left, left_row, left_column, left_square) = c, a
    first = second = third = fourth = zeros(TILE_COLUMNS)
    if adds:
        first, second = load(out, TILE_COLUMNS), load(out + out_row, TILE_COLUMNS)
        third, fourth = load(out + 2 * out_row, TILE_COLUMNS), load(out + 3 * out_row, TILE_COLUMNS)
    for _ in range(squares):
        for k in range(TILE_COLUMNS):  # LLVM unrolls a loop whose length it knows.
            row, factor = load(b + k * LINE, TILE_COLUMNS), left + k * left_column
            first = add_times(first, row, load(factor, 1))
            second = add_times(second, row, load(factor + left_row, 1))
            third = add_times(third, row, load(factor + 2 * left_row, 1))
            fourth = add_times(fourth, row, load(factor + 3 * left_row, 1))
        left, b = left + left_square, b + SQUARE
    store(out, first)
    store(out + out_row, second)
    store(out + 2 * out_row, third)
    store(out + 3 * out_row, fourth)
