"""Loops over table rows that XLA calls on the CPU, where its own scatter is several times slower.

Each is a handler of XLA's foreign function interface. It works on raw addresses, so that Numba
compiles it with no C compiler at hand. Every operand has 4-byte elements, and the first is a plan
of `int32`. `rows.py` and `lookups.py` hold the same operations in plain JAX.
"""

import functools
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from estimators.encoding.batch import BAG, DENSE
from estimators.feature_column._kinds import COMBINERS

_SUM, _SQRTN = COMBINERS.index("sum"), COMBINERS.index("sqrtn")
_API_VERSION = (0, 3)
_AHEAD = 12
_I8, _I32, _I64, _F32 = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.FloatType()
_helper = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
_handler = numba.cfunc(numba.int64(numba.int64), cache=True, error_model="numpy")


def _instruction(signature: Any, emit: Callable[..., Any]) -> Any:
    """Returns a Numba function of three arguments, with the code that `emit` builds."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return emit(builder, *arguments) or context.get_dummy_value()

    return intrinsic(lambda _, a, b, c: (signature, generate))


def _at(builder: Any, address: Any, kind: Any) -> Any:
    return builder.inttoptr(address, kind.as_pointer())


def _emit_read(kind: Any, builder: Any, address: Any, index: Any, _: Any) -> Any:
    value = builder.load(builder.gep(_at(builder, address, kind), [index]))
    return value if kind is _I64 else builder.sext(value, _I64)


def _emit_write(builder: Any, address: Any, index: Any, value: Any) -> None:
    builder.store(builder.trunc(value, _I32), builder.gep(_at(builder, address, _I32), [index]))


def _emit_prefetch(builder: Any, address: Any, *_: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [_I8.as_pointer(), _I32, _I32, _I32])
    prefetch = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=kind)
    builder.call(prefetch, [_at(builder, address, _I8), _I32(0), _I32(3), _I32(1)])


def _vector_instruction(lanes: int, operation: str) -> Any:
    """Returns `f(target, source, factor)`, which copies, adds or clears `lanes` floats."""
    kind = ir.VectorType(_F32, lanes)

    def emit(builder: Any, target: Any, source: Any, factor: Any) -> None:
        target = _at(builder, target, kind)
        value = kind(None)
        if operation != "clear":
            value = builder.load(_at(builder, source, kind), align=4)
        if operation == "add":
            factors = kind(None)
            for lane in range(lanes):
                factors = builder.insert_element(factors, factor, _I32(lane))
            value = builder.fadd(builder.load(target, align=4), builder.fmul(value, factors))
        builder.store(value, target, align=4)

    return _instruction(numba.void(numba.int64, numba.int64, numba.float32), emit)


def _row_operation(operation: str) -> Any:
    eight, one = _vector_instruction(8, operation), _vector_instruction(1, operation)

    def apply(target: int, source: int, size: int, factor: float = 1.0) -> None:
        done = 0
        while done + 32 <= size:
            eight(target + done, source + done, factor)
            done += 32
        while done < size:
            one(target + done, source + done, factor)
            done += 4

    # Numba cannot tell closures apart by name, and would link one in place of another.
    apply.__name__ = apply.__qualname__ = f"_{operation}_row"
    return _helper(apply)


_reads = numba.int64(numba.int64, numba.int64, numba.int64)
_writes = numba.void(numba.int64, numba.int64, numba.int64)
_read32 = _instruction(_reads, functools.partial(_emit_read, _I32))
_read64 = _instruction(_reads, functools.partial(_emit_read, _I64))
_write32, _prefetch = _instruction(_writes, _emit_write), _instruction(_writes, _emit_prefetch)
_copy, _add, _clear = map(_row_operation, ("copy", "add", "clear"))


@_helper
def _int(address: int, index: int) -> int:
    return _read32(address, index, 0)


@_helper
def _word(address: int, index: int) -> int:
    return _read64(address, index, 0)


@_helper
def _answers_handshake(frame: int) -> bool:
    """XLA first calls a handler to ask which version of `c_api.h` it follows."""
    extension = _word(frame, 1)
    if extension == 0 or _int(extension, 2) != 1:
        return False
    metadata = _word(extension, 3)
    for index, value in enumerate((24, 0, 0, 0, _API_VERSION[0], _API_VERSION[1], 0)):
        _write32(metadata, 2 + index, value)
    return True


@_helper
def _describe(buffer: int) -> tuple[int, int, int]:
    """Returns a buffer's address, its number of rows, and the bytes in a row."""
    dimensions, size = _word(buffer, 5), 4
    for axis in range(1, _word(buffer, 4)):
        size *= _word(dimensions, axis)
    return _word(buffer, 3), _word(dimensions, 0), size


@_helper
def _operand(frame: int, index: int) -> tuple[int, int, int]:
    return _describe(_word(_word(frame, 9), index))


@_helper
def _result(frame: int, index: int) -> tuple[int, int, int]:
    return _describe(_word(_word(frame, 14), index))


@_helper
def _move_rows(ids: int, table: Any, buffer: Any, gather: bool) -> None:
    (table_at, rows, size), (buffer_at, capacity, _) = table, buffer
    for i in range(capacity):
        if i + _AHEAD < capacity and _int(ids, i + _AHEAD) < rows:
            for line in range(0, size, 64):
                _prefetch(table_at + _int(ids, i + _AHEAD) * size + line, 0, 0)
        row, place = _int(ids, i), buffer_at + i * size
        if not 0 <= row < rows:
            if gather:
                _clear(place, 0, size)
        elif gather:
            _copy(place, table_at + row * size, size)
        else:
            _copy(table_at + row * size, place, size)


@_handler
def gather(frame: int) -> int:
    """`(starts, ids, *tables) -> buffers`, where table `i` has the ids from `starts[i]` on."""
    if not _answers_handshake(frame):
        (starts, count, _), ids = _operand(frame, 0), _operand(frame, 1)[0]
        for i in range(count):
            _move_rows(ids + 4 * _int(starts, i), _operand(frame, 2 + i), _result(frame, i), True)
    return 0


@_handler
def scatter(frame: int) -> int:
    """`(starts, ids, *buffers, *tables) -> tables`, whose results alias the tables."""
    if not _answers_handshake(frame):
        (starts, count, _), ids = _operand(frame, 0), _operand(frame, 1)[0]
        for i in range(count):
            _move_rows(ids + 4 * _int(starts, i), _result(frame, i), _operand(frame, 2 + i), False)
    return 0


@_helper
def _pool_bag(bag: Any, combiner: int, table: Any, out: Any, backward: bool) -> None:
    (positions, capacity), (table_at, rows, size), (out_at, batch, stride) = bag, table, out
    examples, start = positions + 4 * capacity, 0
    while start < capacity and 0 <= _int(examples, start) < batch:
        example, stop = _int(examples, start), start + 1
        while stop < capacity and _int(examples, stop) == example:
            stop += 1
        count = np.float32(1 if combiner == _SUM else stop - start)
        factor = np.float32(1) / (np.sqrt(count) if combiner == _SQRTN else count)
        pooled = out_at + example * stride
        for i in range(start, stop):
            if 0 <= _int(positions, i) < rows:
                row = table_at + _int(positions, i) * size
                _add(row if backward else pooled, pooled if backward else row, size, factor)
        start = stop


@_helper
def _combine(frame: int, out: Any, backward: bool) -> None:
    """Adds each part's rows into `out`, or going backward, `out` into each part's rows."""
    (plan, parts, _), (singles, _, single_stride) = _operand(frame, 0), _operand(frame, 1)
    bags, _, bag_stride = _operand(frame, 2)
    out_at, batch, stride = out
    # Sixteen examples at a time keep their part of `out` in the nearest cache.
    for first in range(0, batch, 16):
        last = min(first + 16, batch)
        if not backward:
            _clear(out_at + first * stride, 0, (last - first) * stride)
        for part in range(parts):
            kind, place = _int(plan, 5 * part), _int(plan, 5 * part + 1)
            index, at = _int(plan, 5 * part + 2), out_at + 4 * _int(plan, 5 * part + 3)
            table_at, rows, size = _result(frame, index) if backward else _operand(frame, 3 + index)
            for example in range(first, first if kind == BAG else last):
                position = (
                    example if kind == DENSE else _int(singles + example * single_stride, place)
                )
                if 0 <= position < rows:
                    row, own = table_at + position * size, at + example * stride
                    _add(row if backward else own, own if backward else row, size)
    for part in range(parts):
        if _int(plan, 5 * part) == BAG:
            bag = (bags + _int(plan, 5 * part + 1) * bag_stride, bag_stride // 8)
            index, at = _int(plan, 5 * part + 2), out_at + 4 * _int(plan, 5 * part + 3)
            table = _result(frame, index) if backward else _operand(frame, 3 + index)
            _pool_bag(bag, _int(plan, 5 * part + 4), table, (at, batch, stride), backward)


@_handler
def combine(frame: int) -> int:
    """`(plan, singles, bags, *tables) -> out`.

    A row of the plan is a part's kind, its place in `singles` or `bags`, its table, its first
    column in `out`, and its combiner.
    """
    if not _answers_handshake(frame):
        _combine(frame, _result(frame, 0), False)
    return 0


@_handler
def combine_transposed(frame: int) -> int:
    """`(plan, singles, bags, gradient of out) -> gradients of the tables`."""
    if not _answers_handshake(frame):
        for index in range(_word(frame, 12)):
            address, rows, size = _result(frame, index)
            _clear(address, 0, rows * size)
        _combine(frame, _operand(frame, 3), True)
    return 0
