"""CPU kernels for `lookups @ kernel` that multiply each distinct row once, not once an example.

The operands are `(parts, singles, largest position of each lookup, kernel, *tables)`, where part
`i` is single-valued and has table `i`. Tables have a multiple of `TILE_COLUMNS` columns and of
`TILE_ROWS` rows, and the kernel a multiple of `BLOCK` columns. Sizes and strides are in bytes.
"""

from typing import Any

from estimators.tables.cpu.constants import BLOCK, TILE_COLUMNS, TILE_ROWS
from estimators.tables.cpu.ffi import count_operands, operand, result
from estimators.tables.cpu.native import (
    allocate,
    helper,
    int_at,
    prefetch,
    release,
    set_word,
    word_at,
)
from estimators.tables.cpu.vectors import (
    LINE,
    SQUARE,
    add,
    clear_row,
    load,
    multiply_tile,
    store,
    zeros,
)

_BLOCK, _TABLES = 4 * BLOCK, 4
_ROWS_IN_CACHE = 6144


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
def forward(frame: int, block: int) -> None:
    """Fills one block of the columns of the result, `[batch, units]`.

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
def backward(frame: int, part: int) -> None:
    """From the result's gradient, which follows the tables, fills those of one part.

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
