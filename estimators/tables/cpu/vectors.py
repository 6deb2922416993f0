"""Vectors of `float32` as Numba values, and the loops over rows and tiles that are made of them.

LLVM spreads a vector of any length over the registers that the processor has. Addresses, sizes
and strides are in bytes.
"""

from typing import Any

import numba
from llvmlite import ir
from numba.extending import intrinsic, models, register_model

from estimators.tables.cpu.constants import TILE_COLUMNS
from estimators.tables.cpu.native import inlined

LINE, SQUARE = 4 * TILE_COLUMNS, 4 * TILE_COLUMNS**2
"""The bytes in a row of a tile, and in as many such rows as it has columns."""

_literal_intrinsic: Any = intrinsic(prefer_literal=True)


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
