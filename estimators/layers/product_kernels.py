"""CPU kernels for `lookups @ kernel` that multiply each distinct row once, not once an example.

The operands are `(parts, singles, kernel, *tables)`, where part `i` is single-valued and has table
`i`. Tables have a multiple of `TILE_COLUMNS` columns and of `TILE_ROWS` rows, and the kernel a
multiple of `BLOCK` columns. Sizes and strides are in bytes.
"""

import llvmlite.binding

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
    allocate,
    clear_row,
    copy_row,
    exported,
    helper,
    int_at,
    multiply_tile,
    release,
    set_word,
    word_at,
)
from estimators.layers.tiles import BLOCK, TILE_COLUMNS, TILE_ROWS

_LINE, _BLOCK, _ROWS_AT_ONCE = 4 * TILE_COLUMNS, 4 * BLOCK, 16


@helper
def _describe(frame: int, part: int) -> tuple[int, int, int, int]:
    """Returns a part's positions, their stride, how many rows they reach, and its kernel rows."""
    plan, (singles, batch, step) = operand(frame, 0)[0] + 20 * part, operand(frame, 1)
    positions, used = singles + 4 * int_at(plan, 1), 0
    for example in range(batch):
        used = max(used, int_at(positions + example * step, 0) + 1)
    used = min(-(-used // TILE_ROWS) * TILE_ROWS, operand(frame, 3 + part)[1])
    return positions, step, used, int_at(plan, 3) * operand(frame, 2)[2]


@helper
def _forward(frame: int, block: int) -> None:
    """Fills one block of the columns of the result, `[batch, units]`."""
    (out, batch, stride), parts, most = result(frame, 0), operand(frame, 0)[1], 0
    for part in range(parts):
        most = max(most, operand(frame, 3 + part)[1])
    memory, sums = allocate((batch + most) * _BLOCK)
    products, kernel = sums + batch * _BLOCK, operand(frame, 2)[0] + block * _BLOCK
    clear_row(sums, sums, batch * _BLOCK, 1.0)
    for part in range(parts):
        (positions, step, used, own), (table, _, size) = (
            _describe(frame, part),
            operand(frame, 3 + part),
        )
        for column in range(0, _BLOCK, _LINE):
            for row in range(0, used, TILE_ROWS):
                target = (products + row * _BLOCK + column, _BLOCK, 0)
                multiply_tile(
                    target,
                    (table + row * size, size, 4),
                    (kernel + own + column, stride, size // 4),
                )
        for example in range(batch):
            position = int_at(positions + example * step, 0)
            if 0 <= position < used:
                add_row(sums + example * _BLOCK, products + position * _BLOCK, _BLOCK, 1.0)
    for example in range(batch):
        copy_row(out + example * stride + block * _BLOCK, sums + example * _BLOCK, _BLOCK, 1.0)
    release(memory)


@helper
def _backward(frame: int, part: int) -> None:
    """From the result's gradient, which follows the tables, fills those of one part.

    The results are the gradient of each table, and then that of each one's rows of the kernel.
    """
    gradient, batch, stride = operand(frame, count_operands(frame) - 2)
    (positions, step, used, own), (table, rows, size) = (
        _describe(frame, part),
        operand(frame, 3 + part),
    )
    by_table, by_kernel = result(frame, part)[0], result(frame, operand(frame, 0)[1] + part)[0]
    width, units = size // 4, stride // 4
    memory, sums = allocate((_ROWS_AT_ONCE + width) * stride + 8 * (batch + used))
    transposed = sums + _ROWS_AT_ONCE * stride
    firsts = transposed + width * stride
    nexts, kernel = firsts + 8 * used, operand(frame, 2)[0] + own
    for i in range(width):
        for j in range(units):
            copy_row(transposed + j * size + 4 * i, kernel + i * stride + 4 * j, 4, 1.0)
    # Each row gets a linked list of its examples, which count from 1.
    clear_row(firsts, firsts, 8 * used, 1.0)
    for example in range(batch - 1, -1, -1):
        position = int_at(positions + example * step, 0)
        if 0 <= position < used:
            set_word(nexts, example, word_at(firsts, position))
            set_word(firsts, position, example + 1)
    clear_row(by_kernel, by_kernel, width * stride, 1.0)
    clear_row(by_table + used * size, by_table, (rows - used) * size, 1.0)
    for first in range(0, used, _ROWS_AT_ONCE):
        count = min(_ROWS_AT_ONCE, used - first)
        clear_row(sums, sums, count * stride, 1.0)
        for row in range(count):
            example = word_at(firsts, first + row)
            while example:
                add_row(sums + row * stride, gradient + (example - 1) * stride, stride, 1.0)
                example = word_at(nexts, example - 1)
        for row in range(0, count, TILE_ROWS):
            for column in range(0, size, _LINE):
                target = (by_table + (first + row) * size + column, size, 0)
                multiply_tile(
                    target, (sums + row * stride, stride, 4), (transposed + column, size, units)
                )
        for column in range(0, stride, _LINE):
            for i in range(0, width, TILE_ROWS):
                target = (by_kernel + i * stride + column, stride, 1)
                multiply_tile(
                    target, (table + first * size + 4 * i, 4, size), (sums + column, stride, count)
                )
    release(memory)


@exported
def _work(job: int) -> int:
    frame, backward, piece = claim(job, 0)
    while piece >= 0:
        if backward:
            _backward(frame, piece)
        else:
            _forward(frame, piece)
        frame, backward, piece = claim(job, 1)
    let_go(job)
    return 0


llvmlite.binding.add_symbol("estimators_multiply", _work.address)
_worker = address_of("estimators_multiply")


@exported
def handler(frame: int) -> int:
    """Runs the product, or if the last operand is 1, its gradient."""
    if not answers_handshake(frame):
        backward = int_at(operand(frame, count_operands(frame) - 1)[0], 0)
        pieces = operand(frame, 0)[1] if backward else operand(frame, 2)[2] // _BLOCK
        share_out(frame, _worker(), backward, pieces, pieces)
    return 0
