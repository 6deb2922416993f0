"""What the CPU kernels and their callers agree on. Importing it does not import Numba."""

KERNELS = ("gather", "scatter", "combine", "combine_transposed", "product", "product_transposed")
"""The last operand of a call is an index into these, and says which kernel to run."""

TILE_ROWS, TILE_COLUMNS = 4, 16
"""The part of a matrix product that is kept in registers."""

BLOCK = 32
"""How many columns of a matrix product one thread takes at a time."""
