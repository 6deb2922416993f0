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
from estimators.layers.lookups import Term, combine, combine_plainly
from estimators.tables.cpu.constants import BLOCK, TILE_COLUMNS, TILE_ROWS
from estimators.tables.cpu.dispatch import kernel_or_plain

_MOST_DISTINCT, _LEAST_EXAMPLES = 0.65, 256


def product(
    terms: Sequence[Term], tables: Sequence[Any], batch: Batch, kernel: jax.Array
) -> jax.Array | None:
    """Returns `combine(...) @ kernel` for terms side by side; `None` if that is no faster."""
    supported = kernel.dtype == jnp.float32 and kernel.shape[1] % BLOCK == 0
    if not (supported and batch.rows is not None and jax.default_backend() == "cpu"):
        return None
    repeating = [term for term in terms if _repeats(term, tables[term.table].shape, batch.size)]
    if 2 * sum(tables[term.table].shape[1] for term in repeating) < len(kernel):
        return None
    rest, rest_kernel = jnp.zeros((batch.size, 0), jnp.float32), kernel[:0]
    if others := [term for term in terms if term not in repeating]:
        own, arrays = _side_by_side(others, tables), [tables[term.table] for term in others]
        rest = combine(own, arrays, batch.singles, batch.bags)
        rest_kernel = _rows_of(kernel, others, tables)
    own = tuple(term._replace(table=i) for i, term in enumerate(repeating))
    arrays = [tables[term.table] for term in repeating]
    return _product(own, batch.singles, kernel, arrays, rest, rest_kernel)


def _repeats(term: Term, shape: tuple[int, ...], examples: int) -> bool:
    tiled = shape[0] % TILE_ROWS == 0 and shape[1] % TILE_COLUMNS == 0
    few = shape[0] <= _MOST_DISTINCT * examples and examples >= _LEAST_EXAMPLES
    return term.kind == SINGLE and tiled and few


def _side_by_side(terms: Sequence[Term], tables: Sequence[Any]) -> tuple[Term, ...]:
    """Returns the terms with no gaps between them, with term `i` reading table `i`."""
    offsets = np.cumsum([0, *(tables[term.table].shape[1] for term in terms)]).tolist()
    return tuple(term._replace(table=i, offset=offsets[i]) for i, term in enumerate(terms))


def _rows_of(kernel: jax.Array, terms: Sequence[Term], tables: Sequence[Any]) -> jax.Array:
    rows = np.concatenate([p.offset + np.arange(tables[p.table].shape[1]) for p in terms])
    adjacent = rows[-1] - rows[0] == len(rows) - 1
    return kernel[rows[0] : rows[-1] + 1] if adjacent else kernel[rows]


def _plan(terms: tuple[Term, ...], singles: Any) -> list[Any]:
    return [np.array(terms, np.int32), singles, jnp.max(singles, axis=0)]


def _plain(terms: tuple[Term, ...], singles: Any, kernel: jax.Array, *tables: Any) -> jax.Array:
    x = combine_plainly(_side_by_side(terms, tables), singles, None, *tables)
    return x @ _rows_of(kernel, terms, tables)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _product(
    terms: tuple[Term, ...], singles: Any, kernel: Any, tables: Any, rest: Any, rest_kernel: Any
) -> jax.Array:
    """Returns the terms times their rows of `kernel`, plus `rest @ rest_kernel`."""
    size = len(rest)
    spare = (0, -len(rest_kernel) % TILE_COLUMNS)

    def plain(_: Any, singles: Any, __: Any, kernel: jax.Array, *arrays: Any) -> list[jax.Array]:
        return [_plain(terms, singles, kernel, *arrays[:-2]) + arrays[-2][:size] @ arrays[-1]]

    tiled = jnp.pad(rest, [(0, -size % TILE_ROWS), spare]), jnp.pad(rest_kernel, [spare, (0, 0)])
    operands = [*_plan(terms, singles), kernel, *tables, *tiled]
    out = jax.ShapeDtypeStruct((size, kernel.shape[1]), jnp.float32)
    return kernel_or_plain("product", plain, operands, [out])[0]


def _forward(terms: Any, *operands: Any) -> tuple[jax.Array, Any]:
    return _product(terms, *operands), operands


def _backward(terms: Any, saved: Any, gradient: jax.Array) -> tuple[Any, ...]:
    singles, kernel, tables, rest, rest_kernel = saved

    def plain(_: Any, singles: Any, __: Any, *arrays: Any) -> Any:
        return jax.vjp(functools.partial(_plain, terms, singles), *arrays[:-1])[1](arrays[-1])

    operands = [*_plan(terms, singles), kernel, *tables, gradient]
    results = [jax.ShapeDtypeStruct(array.shape, jnp.float32) for array in (kernel, *tables)]
    by_kernel, *by_tables = kernel_or_plain("product_transposed", plain, operands, results)
    return None, by_kernel, by_tables, gradient @ rest_kernel.T, rest.T @ gradient


_product.defvjp(_forward, _backward)
