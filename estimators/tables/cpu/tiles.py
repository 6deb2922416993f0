"""The sizes in which the CPU kernels multiply matrices."""

TILE_ROWS, TILE_COLUMNS = 4, 16
"""The part of a product that is kept in registers."""

BLOCK = 32
"""How many columns of a result one thread takes at a time."""
