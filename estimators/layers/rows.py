"""Moves rows between tables and the row buffers of a batch."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from estimators.encoding.batch import Batch, Layout
from estimators.layers.platforms import kernel_or_plain

jax.tree_util.register_static(Layout)


def take(table: Any, positions: Any) -> jax.Array:
    """Returns `table[positions]`, with zeros where a position is negative or past the end."""
    at = jax.numpy.asarray(table).at[positions]
    return at.get(mode="fill", fill_value=0, wrap_negative_indices=False)


def put(table: jax.Array, positions: Any, rows: jax.Array) -> jax.Array:
    """Returns the table with `rows` at `positions`, but for those that `take` gives zeros."""
    return table.at[positions].set(
        rows.astype(table.dtype), mode="drop", wrap_negative_indices=False
    )


def span(layout: Layout, space: int) -> slice:
    """Returns where an id space's distinct ids lie in `Batch.rows`."""
    return slice(*layout.starts[space : space + 2])


def gather(tables: Sequence[jax.Array], spaces: Sequence[int], batch: Batch) -> list[jax.Array]:
    """Returns the row buffer of each table. Unused places are zero."""
    spans = [span(batch.layout, space) for space in spaces]

    def plain(_: Any, ids: jax.Array, *tables: jax.Array) -> list[jax.Array]:
        return [take(table, ids[own]) for table, own in zip(tables, spans, strict=True)]

    buffers = [
        jax.ShapeDtypeStruct((own.stop - own.start, *table.shape[1:]), table.dtype)
        for table, own in zip(tables, spans, strict=True)
    ]
    operands = [_starts(spans), batch.rows, *tables]
    return kernel_or_plain("gather", plain, operands, buffers) if tables else []


def scatter(
    tables: Sequence[jax.Array], buffers: Sequence[jax.Array], spaces: Sequence[int], batch: Batch
) -> list[jax.Array]:
    """Returns the tables with their row buffers written back; in place, if they are donated."""
    spans, count = [span(batch.layout, space) for space in spaces], len(tables)

    def plain(_: Any, ids: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
        return [
            put(table, ids[own], buffer)
            for buffer, table, own in zip(arrays[:count], arrays[count:], spans, strict=True)
        ]

    buffers = [buffer.astype(table.dtype) for buffer, table in zip(buffers, tables, strict=True)]
    operands = [_starts(spans), batch.rows, *buffers, *tables]
    shapes = [jax.ShapeDtypeStruct(table.shape, table.dtype) for table in tables]
    aliases = {2 + count + i: i for i in range(count)}
    return kernel_or_plain("scatter", plain, operands, shapes, aliases) if tables else []


def _starts(spans: Sequence[slice]) -> np.ndarray:
    return np.array([own.start for own in spans], np.int32)
