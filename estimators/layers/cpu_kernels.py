"""Loops over table rows that XLA calls on the CPU, where its own scatter is several times slower.

They work on raw addresses, so that Numba compiles them with no C compiler at hand. Every operand
has 4-byte elements, and the first is a plan of `int32`. No two pieces of a job write to one place,
so the result does not depend on the threads. `rows.py` and `lookups.py` have these in plain JAX.
"""

from typing import Any

import llvmlite.binding
import numpy as np

from estimators.encoding.batch import BAG, DENSE
from estimators.feature_column._kinds import COMBINERS
from estimators.layers.ffi import (
    answers_handshake,
    claim,
    count_operands,
    let_go,
    operand,
    result,
    share_out,
)
from estimators.layers.native import (
    add_row,
    address_of,
    clear_row,
    copy_row,
    exported,
    helper,
    int_at,
    prefetch,
)

_GATHER, _SCATTER, _COMBINE, _TRANSPOSED = range(4)
_SUM, _SQRTN = COMBINERS.index("sum"), COMBINERS.index("sqrtn")
_ROWS_AHEAD, _EXAMPLES_IN_PIECE, _ROWS_FOR_A_THREAD = 16, 32, 2048


@helper
def _move_rows(frame: int, index: int, gather: bool) -> None:
    ids = operand(frame, 1)[0] + 4 * int_at(operand(frame, 0)[0], index)
    source, target = operand(frame, 2 + index), result(frame, index)
    (table, rows, size), (buffer, capacity, _) = (source, target) if gather else (target, source)
    for i in range(capacity):
        if i + _ROWS_AHEAD < capacity and int_at(ids, i + _ROWS_AHEAD) < rows:
            for line in range(0, size, 64):
                prefetch(table + int_at(ids, i + _ROWS_AHEAD) * size + line)
        place, row = buffer + i * size, table + int_at(ids, i) * size
        if 0 <= int_at(ids, i) < rows:
            copy_row(place if gather else row, row if gather else place, size, 1.0)
        elif gather:
            clear_row(place, place, size, 1.0)


@helper
def _first_place(examples: int, capacity: int, example: int) -> int:
    low, high = 0, capacity
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if int_at(examples, middle) < example else (low, middle)
    return low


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
        count = 1 if combiner == _SUM else stop - start
        factor = 1 / (np.sqrt(count) if combiner == _SQRTN else count)
        for i in range(start, stop):
            if 0 <= int_at(positions, i) < rows:
                row = table + int_at(positions, i) * size
                add_row(row if backward else own, own if backward else row, size, factor)
        start = stop


@exported
def _work(job: int) -> int:
    frame, kind, piece = claim(job, 0)
    while piece >= 0:
        if kind == _COMBINE:
            out, first = result(frame, 0), piece * _EXAMPLES_IN_PIECE
            last = min(first + _EXAMPLES_IN_PIECE, out[1])
            clear_row(out[0] + first * out[2], out[0], (last - first) * out[2], 1.0)
            for part in range(operand(frame, 0)[1]):
                _combine_part(frame, part, out, first, last, kind == _TRANSPOSED)
        elif kind == _TRANSPOSED:
            (table, rows, size), out = result(frame, piece), operand(frame, 3)
            clear_row(table, table, rows * size, 1.0)
            _combine_part(frame, piece, out, np.int64(0), out[1], kind == _TRANSPOSED)
        else:
            _move_rows(frame, piece, kind == _GATHER)
        frame, kind, piece = claim(job, 1)
    let_go(job)
    return 0


# Cached code cannot hold an address, so the handlers find the worker by name.
llvmlite.binding.add_symbol("estimators_work", _work.address)
_worker = address_of("estimators_work")


@exported
def handler(frame: int) -> int:
    """Runs the kernel that the last operand names, as `platforms.KERNELS` numbers them.

    gather: `(starts, ids, *tables) -> buffers`. Table `i` has the ids from `starts[i]` on.
    scatter: `(starts, ids, *buffers, *tables) -> tables`, whose results alias the tables.
    combine: `(parts, singles, bags, *tables) -> out`. Part `i`, a `lookups.Part`, has table `i`.
    combine_transposed: `(parts, singles, bags, gradient of out) -> gradients of the tables`.
    """
    if not answers_handshake(frame):
        kind = int_at(operand(frame, count_operands(frame) - 1)[0], 0)
        pieces, rows = operand(frame, 0)[1], operand(frame, 1)[1]
        if kind >= _COMBINE:
            bags = operand(frame, 2)
            pieces = -(-rows // _EXAMPLES_IN_PIECE) if kind == _COMBINE else pieces
            rows = rows * operand(frame, 0)[1] + bags[1] * bags[2] // 8
        share_out(frame, _worker(), kind, pieces, rows // _ROWS_FOR_A_THREAD)
    return 0
