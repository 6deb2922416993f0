"""One array for each table, and row buffers whose ids the host has found."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from estimators.encoding.batch import Batch
from estimators.tables.base import Arrays, Places, Route, Tables
from estimators.tables.cpu.dispatch import kernel_or_plain
from estimators.tables.rows import put, take
from estimators.tables.stack import Stack


class HostTables(Tables):
    """Suits a CPU, where one kernel call moves the rows of all tables, and a sort is slow."""

    routing = "host"

    def route(self, stacks: Sequence[Stack], arrays: Arrays, batch: Batch, places: Places) -> Route:
        return _HostRoute(stacks, arrays, batch)


class _HostRoute(Route):
    """The model reads the row buffers, or the tables themselves if the batch has raw ids."""

    def __init__(self, stacks: Sequence[Stack], arrays: Arrays, batch: Batch) -> None:
        self._spaces = {stack.name: stack.spaces[0] for stack in stacks}
        self._tables = {stack.name: arrays[stack.name] for stack in stacks}
        self._batch = batch

    @property
    def rows(self) -> Arrays:
        return self._tables if self._batch.rows is None else self.buffers

    @functools.cached_property
    def buffers(self) -> Arrays:
        return self.gather(self._tables)

    def by_table(self, rows: Arrays) -> dict[str, Any]:
        return rows

    def sum_by_row(self, gradients: Arrays) -> Arrays:
        return gradients

    def gather(self, arrays: Arrays) -> Arrays:
        (tables, tree), spans = jax.tree.flatten(arrays), self._spans(arrays)

        def plain(_: Any, ids: jax.Array, *tables: jax.Array) -> list[jax.Array]:
            return [take(table, ids[own]) for table, own in zip(tables, spans, strict=True)]

        buffers = [
            jax.ShapeDtypeStruct((own.stop - own.start, *table.shape[1:]), table.dtype)
            for table, own in zip(tables, spans, strict=True)
        ]
        operands = [_starts(spans), self._batch.rows, *tables]
        gathered = kernel_or_plain("gather", plain, operands, buffers) if tables else []
        return jax.tree.unflatten(tree, gathered)

    def scatter(self, arrays: Arrays, buffers: Arrays) -> Arrays:
        # With a call for the tables and one for their slots, the step is 2% faster than with one.
        tables, slots = (
            self._scatter(*({n: own[part] for n, own in by.items()} for by in (arrays, buffers)))
            for part in (slice(1), slice(1, None))
        )
        return {name: tables[name] + slots[name] for name in arrays}

    def _scatter(self, arrays: Arrays, buffers: Arrays) -> Arrays:
        (tables, tree), spans = jax.tree.flatten(arrays), self._spans(arrays)
        count = len(tables)

        def plain(_: Any, ids: jax.Array, *both: jax.Array) -> list[jax.Array]:
            return [
                put(table, ids[own], buffer)
                for buffer, table, own in zip(both[:count], both[count:], spans, strict=True)
            ]

        buffers = jax.tree.map(lambda buffer, table: buffer.astype(table.dtype), buffers, arrays)
        operands = [_starts(spans), self._batch.rows, *jax.tree.leaves(buffers), *tables]
        aliases = {2 + count + i: i for i in range(count)}
        written = kernel_or_plain("scatter", plain, operands, tables, aliases) if tables else []
        return jax.tree.unflatten(tree, written)

    def _spans(self, arrays: Arrays) -> list[slice]:
        """Returns where the distinct ids of each leaf lie in the batch."""
        span = self._batch.layout.span
        return [span(self._spaces[n]) for n in sorted(arrays) for _ in jax.tree.leaves(arrays[n])]


def _starts(spans: Sequence[slice]) -> np.ndarray:
    return np.array([own.start for own in spans], np.int32)
