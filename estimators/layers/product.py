"""The product of an input layer and a kernel, with less arithmetic where ids repeat.

A row that many examples name need be multiplied by the kernel only once, and in the gradient their
terms can be added up first. On a click log that halves the work of a network's largest layer.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from estimators.encoding.batch import SINGLE, Batch
from estimators.layers.lookups import Part, combine, combine_plainly
from estimators.tables.cpu.constants import BLOCK, TILE_COLUMNS, TILE_ROWS
from estimators.tables.cpu.dispatch import kernel_or_plain

_MOST_DISTINCT, _LEAST_EXAMPLES = 0.65, 256


def product(
    parts: Sequence[Part], tables: Sequence[Any], batch: Batch, kernel: jax.Array
) -> jax.Array | None:
    """Returns `combine(...) @ kernel` for parts side by side; `None` if that is no faster."""
    suits = kernel.dtype == jnp.float32 and kernel.shape[1] % BLOCK == 0
    if not (suits and batch.rows is not None and jax.default_backend() == "cpu"):
        return None
    repeating = [part for part in parts if _repeats(part, tables[part.table].shape, batch.size)]
    if 2 * sum(tables[part.table].shape[1] for part in repeating) < len(kernel):
        return None
    rest, rest_kernel = jnp.zeros((batch.size, 0), jnp.float32), kernel[:0]
    if others := [part for part in parts if part not in repeating]:
        own, arrays = _side_by_side(others, tables), [tables[part.table] for part in others]
        rest = combine(own, arrays, batch.singles, batch.bags)
        rest_kernel = _rows_of(kernel, others, tables)
    own = tuple(part._replace(table=i) for i, part in enumerate(repeating))
    arrays = [tables[part.table] for part in repeating]
    return _product(own, batch.singles, kernel, arrays, rest, rest_kernel)


def _repeats(part: Part, shape: tuple[int, ...], examples: int) -> bool:
    tiled = shape[0] % TILE_ROWS == 0 and shape[1] % TILE_COLUMNS == 0
    few = shape[0] <= _MOST_DISTINCT * examples and examples >= _LEAST_EXAMPLES
    return part.kind == SINGLE and tiled and few


def _side_by_side(parts: Sequence[Part], tables: Sequence[Any]) -> tuple[Part, ...]:
    """Returns the parts with no gaps between them, each over the table of its own number."""
    offsets = np.cumsum([0, *(tables[part.table].shape[1] for part in parts)]).tolist()
    return tuple(part._replace(table=i, offset=offsets[i]) for i, part in enumerate(parts))


def _rows_of(kernel: jax.Array, parts: Sequence[Part], tables: Sequence[Any]) -> jax.Array:
    rows = np.concatenate([p.offset + np.arange(tables[p.table].shape[1]) for p in parts])
    adjacent = rows[-1] - rows[0] == len(rows) - 1
    return kernel[rows[0] : rows[-1] + 1] if adjacent else kernel[rows]


def _plan(parts: tuple[Part, ...], singles: Any) -> list[Any]:
    return [np.array(parts, np.int32), singles, jnp.max(singles, axis=0)]


def _plain(parts: tuple[Part, ...], singles: Any, kernel: jax.Array, *tables: Any) -> jax.Array:
    x = combine_plainly(_side_by_side(parts, tables), singles, None, *tables)
    return x @ _rows_of(kernel, parts, tables)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _product(
    parts: tuple[Part, ...], singles: Any, kernel: Any, tables: Any, rest: Any, rest_kernel: Any
) -> jax.Array:
    """Returns the parts times their rows of `kernel`, plus `rest @ rest_kernel`."""
    size, spare = len(rest), (0, -len(rest_kernel) % TILE_COLUMNS)

    def plain(_: Any, singles: Any, __: Any, kernel: jax.Array, *arrays: Any) -> list[jax.Array]:
        return [_plain(parts, singles, kernel, *arrays[:-2]) + arrays[-2][:size] @ arrays[-1]]

    tiled = jnp.pad(rest, [(0, -size % TILE_ROWS), spare]), jnp.pad(rest_kernel, [spare, (0, 0)])
    operands = [*_plan(parts, singles), kernel, *tables, *tiled]
    out = jax.ShapeDtypeStruct((size, kernel.shape[1]), jnp.float32)
    return kernel_or_plain("product", plain, operands, [out])[0]


def _forward(parts: Any, *operands: Any) -> tuple[jax.Array, Any]:
    return _product(parts, *operands), operands


def _backward(parts: Any, saved: Any, gradient: jax.Array) -> tuple[Any, ...]:
    singles, kernel, tables, rest, rest_kernel = saved

    def plain(_: Any, singles: Any, __: Any, *arrays: Any) -> Any:
        return jax.vjp(functools.partial(_plain, parts, singles), *arrays[:-1])[1](arrays[-1])

    operands = [*_plan(parts, singles), kernel, *tables, gradient]
    results = [jax.ShapeDtypeStruct(array.shape, jnp.float32) for array in (kernel, *tables)]
    by_kernel, *by_tables = kernel_or_plain("product_transposed", plain, operands, results)
    return None, by_kernel, by_tables, gradient @ rest_kernel.T, rest.T @ gradient


_product.defvjp(_forward, _backward)
