"""The CPU kernels that XLA calls, where its own scatter is several times slower.

They work on raw addresses, so that Numba compiles them with no C compiler at hand. Every operand
has 4-byte elements, and the first is an `int32` table that says what to do. XLA's threads share a
job in pieces. No two pieces write to one place, so the result does not depend on the threads.
`tables.py`, `layers/lookups.py` and `layers/product.py` have the same in plain JAX.
"""

import functools
from pathlib import Path
from typing import Any

import llvmlite.binding
import numba
import numpy as np
from numba.core.ccallback import CFunc

from estimators.data.compiled import cached
from estimators.encoding.batch import BAG, DENSE
from estimators.encoding.column import COMBINERS
from estimators.tables.cpu import ffi
from estimators.tables.cpu.constants import BLOCK, KERNELS, TILE_COLUMNS, TILE_ROWS
from estimators.tables.cpu.ffi import count_operands, operand, result
from estimators.tables.cpu.native import (
    LINE,
    SQUARE,
    add,
    add_row,
    add_times,
    address_of,
    allocate,
    clear_row,
    copy_row,
    helper,
    inlined,
    int_at,
    load,
    multiply_tile,
    prefetch,
    release,
    set_word,
    store,
    word_at,
    zeros,
)

_GATHER, _SCATTER, _COMBINE, _COMBINE_TRANSPOSED, _PRODUCT, _ = range(len(KERNELS))
_SUM, _SQRTN = COMBINERS.index("sum"), COMBINERS.index("sqrtn")
_ROWS_AHEAD = 24
_EXAMPLES_IN_PIECE = 32
_BLOCK, _TABLES = 4 * BLOCK, 4
_ROWS_IN_CACHE = 6144
_ROWS_FOR_A_THREAD = 2048

_c_callback = cached(
    lambda function: CFunc(function, ((numba.int64,), numba.int64), {}, {"error_model": "numpy"}),
    *sorted(Path(__file__).parent.glob("*.py")),
)
"""Compiles a function of one address, for C to call."""

# Cached code cannot hold an address, so a handler finds its worker by name.
_row_worker, _product_worker = address_of("estimators_rows"), address_of("estimators_products")


@inlined
def _move(
    ids: int, table: int, rows: int, buffer: int, capacity: int, size: int, gather: bool
) -> None:
    for i in range(capacity):
        ahead = min(int_at(ids, min(i + _ROWS_AHEAD, capacity - 1)), rows - 1)
        for line in range(0, size, 64):
            prefetch(table + ahead * size + line)
        place, row = buffer + i * size, table + int_at(ids, i) * size
        if 0 <= int_at(ids, i) < rows:
            copy_row(place if gather else row, row if gather else place, size)
        elif gather:
            clear_row(place, size)


@helper
def _move_rows(frame: int, index: int, gather: bool) -> None:
    """Gathers or scatters the rows of one table, whose ids begin at `starts[index]`.

    To gather is `(starts, ids, *tables) -> buffers`. To scatter is
    `(starts, ids, *buffers, *tables) -> tables`, whose results alias the tables.
    """
    ids = operand(frame, 1)[0] + 4 * int_at(operand(frame, 0)[0], index)
    source, target = operand(frame, 2 + index), result(frame, index)
    (table, rows, size), (buffer, capacity, _) = (source, target) if gather else (target, source)
    if size == 64:  # LLVM makes far shorter loops for a size that it knows.
        _move(ids, table, rows, buffer, capacity, 64, gather)
    else:
        _move(ids, table, rows, buffer, capacity, size, gather)


@helper
def _first_place(examples: int, capacity: int, example: int) -> int:
    low, high = 0, capacity
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if int_at(examples, middle) < example else (low, middle)
    return low


@inlined
def _combine_line(bag: Any, table: Any, own: int, factor: float, backward: bool) -> None:
    """Combines 16 columns of a bag's rows, and keeps the example's own in registers."""
    (positions, count), (first, rows, size) = bag, table
    total = add_times(zeros(16), load(own, 16), factor) if backward else zeros(16)
    for i in range(count):
        if 0 <= int_at(positions, i) < rows:
            row = first + int_at(positions, i) * size
            if backward:
                store(row, add(load(row, 16), total))
            else:
                total = add(total, load(row, 16))
    if not backward:
        store(own, add_times(load(own, 16), total, factor))


@helper
def _combine_part(frame: int, part: int, out: Any, first: int, last: int, backward: bool) -> None:
    """Adds a part's rows into some examples' rows of `out`, or going backward, those into them."""
    plan = operand(frame, 0)[0] + 20 * part
    kind = int_at(plan, 0)
    place = int_at(plan, 1)
    index = int_at(plan, 2)
    combiner = int_at(plan, 4)
    table, rows, size = result(frame, index) if backward else operand(frame, 3 + index)
    columns, stride = out[0] + 4 * int_at(plan, 3), out[2]
    if kind != BAG:
        singles, _, step = operand(frame, 1)
        for example in range(first, last):
            position = example if kind == DENSE else int_at(singles + example * step, place)
            if 0 <= position < rows:
                row, own = table + position * size, columns + example * stride
                add_row(row if backward else own, own if backward else row, size, 1.0)
        return
    bags, _, step = operand(frame, 2)
    positions, capacity = bags + place * step, step // 8
    examples = positions + 4 * capacity
    start = _first_place(examples, capacity, first)
    for example in range(first, last):
        stop, own = start, columns + example * stride
        while stop < capacity and int_at(examples, stop) == example:
            stop += 1
        count = 1 if combiner == _SUM else max(stop - start, 1)
        factor = 1 / (np.sqrt(count) if combiner == _SQRTN else count)
        bag, lines = (positions + 4 * start, stop - start), size & -64
        for line in range(0, lines, 64):
            _combine_line(bag, (table + line, rows, size), own + line, factor, backward)
        for i in range(start, stop if lines < size else start):
            if 0 <= int_at(positions, i) < rows:
                row, rest = table + int_at(positions, i) * size + lines, own + lines
                add_row(row if backward else rest, rest if backward else row, size - lines, factor)
        start = stop


@helper
def _combine(frame: int, piece: int, backward: bool) -> None:
    """Fills some examples' rows in `(parts, singles, bags, *tables) -> out`.

    Term `i`, a `lookups.Term`, has table `i`. Going backward, it fills one table's gradient in
    `(parts, singles, bags, gradient of out) -> gradients of the tables`.
    """
    if backward:
        (table, rows, size), out = result(frame, piece), operand(frame, 3)
        clear_row(table, rows * size)
        first, last, parts = 0, out[1], range(piece, piece + 1)
    else:
        out, first = result(frame, 0), piece * _EXAMPLES_IN_PIECE
        last, parts = min(first + _EXAMPLES_IN_PIECE, out[1]), range(operand(frame, 0)[1])
        clear_row(out[0] + first * out[2], (last - first) * out[2])
    for part in parts:
        _combine_part(frame, part, out, first, last, backward)


@helper
def _describe(frame: int, part: int) -> tuple[int, int, int]:
    """Returns a part's place in `singles`, how many rows it reaches, and its rows of the kernel."""
    plan, (kernel, _, stride) = operand(frame, 0)[0] + 20 * part, operand(frame, 3)
    place = int_at(plan, 1)
    used = (int_at(operand(frame, 2)[0], place) + TILE_ROWS) // TILE_ROWS * TILE_ROWS
    used = max(min(used, operand(frame, _TABLES + part)[1]), 0)
    return place, used, kernel + int_at(plan, 3) * stride


@helper
def _multiply_rows(left: tuple[int, int, int], kernel: int, stride: int, out: Any) -> None:
    """Multiplies rows, given as an operand is, by the block of columns that starts at `kernel`.

    `out` holds the addresses of the products, and of room to pack the block in.
    """
    (table, used, size), (products, packed) = left, out
    panel = size * TILE_COLUMNS
    for k in range(size // 4):
        for i in range(_BLOCK // LINE):
            store(packed + i * panel + k * LINE, load(kernel + k * stride + i * LINE, TILE_COLUMNS))
    for row in range(0, used, TILE_ROWS):
        for i in range(_BLOCK // LINE):
            target, rows = products + row * _BLOCK + i * LINE, (table + row * size, size, 4, LINE)
            multiply_tile((target, _BLOCK), rows, packed + i * panel, size // LINE, False)


@helper
def _product(frame: int, block: int) -> None:
    """Fills one block of the columns of `lookups @ kernel`, multiplying each distinct row once.

    The operands are `(parts, singles, largest position of each lookup, kernel, *tables)`, where
    part `i` is single-valued and has table `i`. Tables have a multiple of `TILE_COLUMNS` columns
    and of `TILE_ROWS` rows, and the kernel a multiple of `BLOCK` columns.

    It starts from the product of the two matrices that follow the tables. Then it multiplies as
    many parts as the processor's cache holds, adds their products up by example, and goes on to
    the next such group.
    """
    (out, batch, stride), (singles, _, step) = result(frame, 0), operand(frame, 1)
    parts, first = operand(frame, 0)[1], block * _BLOCK
    rest, rest_kernel = operand(frame, _TABLES + parts), operand(frame, _TABLES + parts + 1)[0]
    room, widest = _ROWS_IN_CACHE, rest[2]
    for part in range(parts):
        _, rows, size = operand(frame, _TABLES + part)
        room, widest = max(room, rows + 1), max(widest, size)
    memory, sums = allocate((rest[1] + room + widest // 4) * _BLOCK + 24 * parts)
    products = sums + rest[1] * _BLOCK
    packed = products + room * _BLOCK
    group, part = packed + widest // 4 * _BLOCK, 0
    _multiply_rows(rest, rest_kernel + first, stride, (sums, packed))
    while part < parts:
        filled, end = 0, group
        while part < parts:
            place, used, kernel = _describe(frame, part)
            if filled + used >= room:
                break
            own, (table, _, size) = products + filled * _BLOCK, operand(frame, _TABLES + part)
            _multiply_rows((table, used, size), kernel + first, stride, (own, packed))
            store(own + used * _BLOCK, zeros(BLOCK))  # For an example that has no row.
            for index, word in enumerate((place, used, own)):
                set_word(end, index, word)
            part, filled, end = part + 1, filled + used + 1, end + 24
        target, target_row = (out + first, stride) if part == parts else (sums, _BLOCK)
        for example in range(batch):
            total = load(sums + example * _BLOCK, BLOCK)
            for member in range(group, end, 24):
                position = int_at(singles + example * step, word_at(member, 0)) & 0xFFFFFFFF
                row = word_at(member, 2) + min(position, word_at(member, 1)) * _BLOCK
                total = add(total, load(row, BLOCK))
            store(target + example * target_row, total)
    release(memory)


@helper
def _link_examples(frame: int, place: int, used: int, firsts: int, nexts: int) -> None:
    """Gives each square of rows a linked list of its examples.

    A link is the example, counted from 1, times `TILE_COLUMNS`, plus its row in the square.
    """
    singles, batch, step = operand(frame, 1)
    for example in range(batch, 0, -1):
        position = int_at(singles + (example - 1) * step, place)
        if 0 <= position < used:
            square = position // TILE_COLUMNS
            set_word(nexts, example, word_at(firsts, square))
            set_word(firsts, square, example * TILE_COLUMNS + position % TILE_COLUMNS)


@helper
def _sum_gradients(gradient: int, stride: int, link: int, nexts: int, sums: int) -> None:
    """Adds up the gradients of a list of examples by row, in squares side by side."""
    clear_row(sums, stride * TILE_COLUMNS)
    while link:
        example, target = link // TILE_COLUMNS, sums + link % TILE_COLUMNS * LINE
        link = word_at(nexts, example)
        own, ahead = gradient + (example - 1) * stride, (link // TILE_COLUMNS - example) * stride
        for block in range(own, own + stride, _BLOCK):
            for line in range(0, _BLOCK, LINE):
                prefetch(block + line + ahead)
                store(target, add(load(target, TILE_COLUMNS), load(block + line, TILE_COLUMNS)))
                target += SQUARE


@helper
def _clear_gaps(frame: int, part: int) -> int:
    """Returns a part's rows in the kernel's gradient, and zeroes those after it that have no part.

    The first part also zeroes those before it.
    """
    (plan, parts, _), (by_kernel, rows, stride) = operand(frame, 0), result(frame, 0)
    first = int_at(plan + 20 * part, 3)
    end = first + operand(frame, _TABLES + part)[2] // 4
    following = int_at(plan + 20 * part + 20, 3) if part + 1 < parts else rows
    clear_row(by_kernel, 0 if part else first * stride)
    clear_row(by_kernel + end * stride, (following - end) * stride)
    return by_kernel + first * stride


@helper
def _product_transposed(frame: int, part: int) -> None:
    """From the gradient of `_product`, which follows the tables, fills those of one part.

    The results are the gradients of the kernel and of each table.
    """
    gradient, batch, stride = operand(frame, count_operands(frame) - 2)
    place, used, kernel = _describe(frame, part)
    table, rows, size = operand(frame, _TABLES + part)
    by_table, by_kernel = result(frame, 1 + part)[0], _clear_gaps(frame, part)
    width, squares = size // 4, stride // LINE
    memory, sums = allocate((TILE_COLUMNS + 2 * width) * stride + SQUARE + 8 * (batch + used + 1))
    square = sums + TILE_COLUMNS * stride
    transposed = square + SQUARE
    totals = transposed + width * stride
    firsts = totals + width * stride
    nexts = firsts + 8 * used
    clear_row(totals, nexts - totals)
    _link_examples(frame, place, used, firsts, nexts)
    for i in range(width):
        target = transposed + i // TILE_COLUMNS * squares * SQUARE + i % TILE_COLUMNS * 4
        for j in range(stride // 4):
            store(target + j * LINE, load(kernel + i * stride + 4 * j, 1))
    for first in range(0, used, TILE_COLUMNS):
        count = min(TILE_COLUMNS, used - first)
        _sum_gradients(gradient, stride, word_at(firsts, first // TILE_COLUMNS), nexts, sums)
        for column in range(0, size, LINE):
            own = column // LINE * squares * SQUARE
            for row in range(0, count, TILE_ROWS):
                target, left = by_table + (first + row) * size + column, sums + row * LINE
                multiply_tile(
                    (target, size), (left, LINE, 4, SQUARE), transposed + own, squares, False
                )
            for row in range(TILE_COLUMNS):
                at = table + (first + row) * size + column
                line = load(at, TILE_COLUMNS) if row < count else zeros(TILE_COLUMNS)
                store(square + row * LINE, line)
            for j in range(0, squares * SQUARE, SQUARE):
                for i in range(0, TILE_COLUMNS, TILE_ROWS):
                    target = totals + own + j + i * LINE
                    multiply_tile((target, LINE), (square + 4 * i, 4, LINE, 0), sums + j, 1, True)
    clear_row(by_table + used * size, (rows - used) * size)
    for i in range(width):
        source = totals + i // TILE_COLUMNS * squares * SQUARE + i % TILE_COLUMNS * LINE
        for j in range(squares):
            store(by_kernel + i * stride + j * LINE, load(source + j * SQUARE, TILE_COLUMNS))
    release(memory)


@helper
def _split_job(frame: int, kind: int) -> tuple[int, int]:
    """Returns how many pieces a job has, and the most threads that would speed it up."""
    parts, rows = operand(frame, 0)[1], operand(frame, 1)[1]
    if kind in (_GATHER, _SCATTER):
        return parts, rows // _ROWS_FOR_A_THREAD
    if kind in (_COMBINE, _COMBINE_TRANSPOSED):
        _, bags, size = operand(frame, 2)
        pieces = -(-rows // _EXAMPLES_IN_PIECE) if kind == _COMBINE else parts
        return pieces, (rows * parts + bags * size // 8) // _ROWS_FOR_A_THREAD
    pieces = operand(frame, 3)[2] // (4 * BLOCK) if kind == _PRODUCT else parts
    return pieces, pieces


@functools.cache
def handler_for(products: bool) -> tuple[Any, Any]:
    """Returns the handler and its worker, for the two products or else for the other kernels.

    Each half takes seconds to compile, and most models need only the second. To Numba `products`
    is a constant, so it leaves the other half out.
    """

    def work(job: int) -> int:
        frame, kind, piece = ffi.claim(job, 0)
        while piece >= 0:
            if products:
                if kind == _PRODUCT:
                    _product(frame, piece)
                else:
                    _product_transposed(frame, piece)
            elif kind in (_GATHER, _SCATTER):
                _move_rows(frame, piece, kind == _GATHER)
            else:
                _combine(frame, piece, kind == _COMBINE_TRANSPOSED)
            frame, kind, piece = ffi.claim(job, 1)
        ffi.drop_reference(job)
        return 0

    def handle(frame: int) -> int:
        if not ffi.report_version(frame):
            kind = int_at(operand(frame, count_operands(frame) - 1)[0], 0)
            pieces, threads = _split_job(frame, kind)
            if products:
                ffi.run_in_parallel(frame, _product_worker(), kind, pieces, threads)
            else:
                ffi.run_in_parallel(frame, _row_worker(), kind, pieces, threads)
        return 0

    half = "products" if products else "rows"
    for function in (work, handle):  # Numba tells functions apart by name.
        function.__qualname__ = f"{function.__name__}_{half}"
    handler, worker = _c_callback(handle), _c_callback(work)
    worker.compile()
    llvmlite.binding.add_symbol(f"estimators_{half}", worker.address)
    handler.compile()
    return handler, worker
