"""Looks up a batch's rows in tables, and combines them into one matrix."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from estimators.encoding.batch import BAG, DENSE
from estimators.encoding.column import COMBINERS
from estimators.tables.cpu.dispatch import kernel_or_plain
from estimators.tables.rows import take


class Term(NamedTuple):
    """One summand of `combine`.

    Attributes:
        kind: `SINGLE` or `BAG` for a lookup; `DENSE` for a table with one row per example.
        place: The lookup's place in the batch's `singles` or `bags`.
        table: Which table it reads.
        offset: The first column of the result that it adds to.
        combiner: A place in `COMBINERS`, for a bag.
    """

    kind: int
    place: int
    table: int
    offset: int
    combiner: int = 0


def clip_rows(rows: jax.Array, max_norm: float | None) -> jax.Array:
    if max_norm is None:
        return rows
    squares = jnp.square(rows).sum(axis=-1, keepdims=True)
    return rows * (max_norm / jnp.sqrt(jnp.maximum(squares, max_norm**2)))


def by_device(function: Callable[..., Any], size: int, examples: Any, *bags: Any) -> jax.Array:
    """Returns `function(size, examples, *bags)`, which has a row for each of `size` examples.

    On several devices each has its own examples' bags, and runs the function on those.
    """
    if examples.ndim == 1:
        return function(size, examples, *bags)
    results = jax.vmap(functools.partial(function, -(-size // len(examples))))(examples, *bags)
    return jax.lax.collapse(results, 0, 2)[:size]


def pool(size: int, examples: Any, rows: jax.Array, weights: Any, combiner: str) -> jax.Array:
    """Combines `[capacity, width]` rows by example. An empty bag gives zeros."""
    total = functools.partial(
        jax.ops.segment_sum, segment_ids=examples, num_segments=size, indices_are_sorted=True
    )
    if weights is None:
        divisor = total(jnp.ones(examples.shape, rows.dtype))
    else:
        weights = weights if combiner == "sum" else jnp.maximum(weights, 0)
        rows, divisor = rows * weights[:, None], total(weights ** (2 if combiner == "sqrtn" else 1))
    if combiner == "sum":
        return total(rows)
    divisor = jnp.where(divisor > 0, divisor, 1)
    return total(rows) / (jnp.sqrt(divisor) if combiner == "sqrtn" else divisor)[:, None]


def combine(terms: Sequence[Term], tables: Sequence[Any], singles: Any, bags: Any) -> jax.Array:
    """Returns `float32[batch, width]`: the terms side by side, and summed where they coincide.

    The tables of lookups are row buffers, and so small enough to copy.
    """
    tables = [jnp.asarray(table, jnp.float32) for table in tables]
    bags = np.zeros((1, 2, 1), np.int32) if bags is None else bags
    shapes = tuple(table.shape for table in tables)
    if all(term.kind == DENSE for term in terms):
        return combine_plainly(tuple(terms), singles, bags, *tables)
    return _combine(tuple(terms), shapes, singles, bags, tables)


def combine_plainly(terms: tuple[Term, ...], singles: Any, bags: Any, *tables: Any) -> Any:
    """Computes `combine` in plain JAX."""
    found: dict[Term, jax.Array] = {}
    groups = collections.defaultdict(list)
    for term in terms:
        table = tables[term.table]
        if term.kind == DENSE:
            found[term] = table
        elif term.kind == BAG:
            positions, examples = bags[term.place]
            combiner = COMBINERS[term.combiner]
            found[term] = pool(singles.shape[0], examples, take(table, positions), None, combiner)
        else:
            groups[table.shape[1]].append(term)
    for group in groups.values():
        found.update(zip(group, _take_together(group, singles, tables), strict=True))
    by_offset = collections.defaultdict(list)
    for term in terms:
        by_offset[term.offset].append(found[term])
    return jnp.concatenate([functools.reduce(jnp.add, same) for same in by_offset.values()], 1)


def _take_together(group: list[Term], singles: Any, tables: Sequence[Any]) -> list[jax.Array]:
    """Looks up tables of one width in one gather, whose gradient is then one scatter."""
    if len(group) == 1:
        return [take(tables[group[0].table], singles[:, group[0].place])]
    own = [tables[term.table] for term in group]
    starts = np.cumsum([0, *(table.shape[0] for table in own[:-1])], dtype=np.int32)
    positions = jnp.asarray(singles)[:, np.array([term.place for term in group])]
    rows = take(jnp.concatenate(own), jnp.where(positions < 0, -1, positions + starts[None]))
    return list(jnp.unstack(rows, axis=1))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _combine(terms: tuple[Term, ...], shapes: Any, singles: Any, bags: Any, tables: Any) -> Any:
    width = max(term.offset + shapes[term.table][1] for term in terms)
    out = jax.ShapeDtypeStruct((singles.shape[0], width), jnp.float32)

    def plain(_: Any, *operands: Any) -> list[jax.Array]:
        return [combine_plainly(terms, *operands)]

    return kernel_or_plain("combine", plain, [_plan(terms), singles, bags, *tables], [out])[0]


def _forward(terms: Any, shapes: Any, singles: Any, bags: Any, tables: Any) -> tuple[Any, Any]:
    return _combine(terms, shapes, singles, bags, tables), (singles, bags)


def _backward(terms: Any, shapes: Any, positions: Any, gradient: Any) -> tuple[None, None, Any]:
    tables = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]

    def plain(_: Any, singles: Any, bags: Any, gradient: Any) -> Any:
        forward = functools.partial(combine_plainly, terms, singles, bags)
        return jax.vjp(forward, *(jnp.zeros(shape, jnp.float32) for shape in shapes))[1](gradient)

    operands = [_plan(terms), *positions, gradient]
    return None, None, kernel_or_plain("combine_transposed", plain, operands, tables)


def _plan(terms: tuple[Term, ...]) -> np.ndarray:
    return np.array(terms, np.int32)


_combine.defvjp(_forward, _backward)
