"""CPU kernels for `lookups @ kernel` that multiply each distinct row once, not once an example.

The operands are `(parts, singles, largest position of each lookup, kernel, *tables)`, where part
`i` is single-valued and has table `i`. Tables have a multiple of `TILE_COLUMNS` columns and of
`TILE_ROWS` rows, and the kernel a multiple of `BLOCK` columns. Sizes and strides are in bytes.
"""

from estimators.layers.ffi import count_operands, operand, result
from estimators.layers.native import allocate, helper, int_at, release, set_word, word_at
from estimators.layers.tiles import BLOCK, TILE_COLUMNS, TILE_ROWS
from estimators.layers.vectors import (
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
def _multiply_rows(frame: int, part: int, block: int, products: int, packed: int) -> None:
    """Multiplies a part's rows by one block of the kernel's columns."""
    (_, used, kernel), (table, _, size) = _describe(frame, part), operand(frame, _TABLES + part)
    kernel, stride, panel = kernel + block * _BLOCK, operand(frame, 3)[2], size * TILE_COLUMNS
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

    It multiplies as many parts as the processor's cache holds, adds their products up by example,
    and goes on to the next such group.
    """
    (out, batch, stride), (singles, _, step) = result(frame, 0), operand(frame, 1)
    parts, room, widest = operand(frame, 0)[1], _ROWS_IN_CACHE, 0
    for part in range(parts):
        _, rows, size = operand(frame, _TABLES + part)
        room, widest = max(room, rows + 1), max(widest, size)
    memory, sums = allocate((batch + room + widest // 4) * _BLOCK + 24 * parts)
    products = sums + batch * _BLOCK
    packed = products + room * _BLOCK
    group, part = packed + widest // 4 * _BLOCK, 0
    while part < parts:
        begins, filled, end = part == 0, 0, group
        while part < parts:
            place, used, _ = _describe(frame, part)
            if filled + used >= room:
                break
            own = products + filled * _BLOCK
            _multiply_rows(frame, part, block, own, packed)
            store(own + used * _BLOCK, zeros(BLOCK))  # For an example that has no row.
            for index, word in enumerate((place, used, own)):
                set_word(end, index, word)
            part, filled, end = part + 1, filled + used + 1, end + 24
        target, target_row = (out + block * _BLOCK, stride) if part == parts else (sums, _BLOCK)
        for example in range(batch):
            total = zeros(BLOCK) if begins else load(sums + example * _BLOCK, BLOCK)
            for member in range(group, end, 24):
                position = int_at(singles + example * step, word_at(member, 0)) & 0xFFFFFFFF
                row = word_at(member, 2) + min(position, word_at(member, 1)) * _BLOCK
                total = add(total, load(row, BLOCK))
            store(target + example * target_row, total)
    release(memory)


@helper
def _link_examples(frame: int, place: int, used: int, firsts: int, nexts: int) -> None:
    """Gives each row a linked list of its examples, which count from 1."""
    singles, batch, step = operand(frame, 1)
    for example in range(batch - 1, -1, -1):
        position = int_at(singles + example * step, place)
        if 0 <= position < used:
            set_word(nexts, example + 1, word_at(firsts, position))
            set_word(firsts, position, example + 1)


@helper
def _sum_gradients(gradient: int, stride: int, first: int, nexts: int, sums: int) -> None:
    """Adds up the gradients of a list of examples, as one line in each of some squares."""
    for column in range(0, stride, 4 * LINE):
        other = 2 * LINE if column + 2 * LINE < stride else 0
        a = b = c = d = zeros(TILE_COLUMNS)
        example = first
        while example:
            at = gradient + (example - 1) * stride + column
            a, b = add(a, load(at, TILE_COLUMNS)), add(b, load(at + LINE, TILE_COLUMNS))
            at += other
            c, d = add(c, load(at, TILE_COLUMNS)), add(d, load(at + LINE, TILE_COLUMNS))
            example = word_at(nexts, example)
        at = sums + column * TILE_COLUMNS
        store(at, a)
        store(at + SQUARE, b)
        store(at + other * TILE_COLUMNS, c)
        store(at + other * TILE_COLUMNS + SQUARE, d)


@helper
def backward(frame: int, part: int) -> None:
    """From the result's gradient, which follows the tables, fills those of one part.

    The results are the gradient of each table, and then that of each one's rows of the kernel.
    """
    gradient, batch, stride = operand(frame, count_operands(frame) - 2)
    place, used, kernel = _describe(frame, part)
    table, rows, size = operand(frame, _TABLES + part)
    by_table, by_kernel = result(frame, part)[0], result(frame, operand(frame, 0)[1] + part)[0]
    width, squares = size // 4, stride // LINE
    memory, sums = allocate((TILE_COLUMNS + 2 * width) * stride + SQUARE + 8 * (batch + used + 17))
    square = sums + TILE_COLUMNS * stride
    transposed = square + SQUARE
    totals = transposed + width * stride
    firsts = totals + width * stride
    nexts = firsts + 8 * (used + TILE_COLUMNS)
    clear_row(totals, nexts - totals)
    _link_examples(frame, place, used, firsts, nexts)
    for i in range(width):
        target = transposed + i // TILE_COLUMNS * squares * SQUARE + i % TILE_COLUMNS * 4
        for j in range(stride // 4):
            store(target + j * LINE, load(kernel + i * stride + 4 * j, 1))
    for first in range(0, used, TILE_COLUMNS):
        count = min(TILE_COLUMNS, used - first)
        for row in range(TILE_COLUMNS):
            _sum_gradients(gradient, stride, word_at(firsts, first + row), nexts, sums + row * LINE)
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
