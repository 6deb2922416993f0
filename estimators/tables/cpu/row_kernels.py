"""Loops over table rows that XLA calls on the CPU, where its own scatter is several times slower.

`tables.py` and `layers/lookups.py` have them in plain JAX.
"""

from typing import Any

import numpy as np

from estimators.encoding.batch import BAG, DENSE
from estimators.encoding.column import (
    COMBINERS,
)
from estimators.tables.cpu.ffi import operand, result
from estimators.tables.cpu.native import helper, inlined, int_at, prefetch
from estimators.tables.cpu.vectors import (
    add,
    add_row,
    add_times,
    clear_row,
    copy_row,
    load,
    store,
    zeros,
)

_SUM, _SQRTN = COMBINERS.index("sum"), COMBINERS.index("sqrtn")
_ROWS_AHEAD = 24
EXAMPLES_IN_PIECE = 32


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
def move_rows(frame: int, index: int, gather: bool) -> None:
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
    kind, place, index, combiner = (
        int_at(plan, 0),
        int_at(plan, 1),
        int_at(plan, 2),
        int_at(plan, 4),
    )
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
def combine(frame: int, piece: int, backward: bool) -> None:
    """Fills some examples' rows in `(parts, singles, bags, *tables) -> out`.

    Term `i`, a `lookups.Term`, has table `i`. Going backward, it fills one table's gradient in
    `(parts, singles, bags, gradient of out) -> gradients of the tables`.
    """
    if backward:
        (table, rows, size), out = result(frame, piece), operand(frame, 3)
        clear_row(table, rows * size)
        first, last, parts = 0, out[1], range(piece, piece + 1)
    else:
        out, first = result(frame, 0), piece * EXAMPLES_IN_PIECE
        last, parts = min(first + EXAMPLES_IN_PIECE, out[1]), range(operand(frame, 0)[1])
        clear_row(out[0] + first * out[2], (last - first) * out[2])
    for part in parts:
        _combine_part(frame, part, out, first, last, backward)
