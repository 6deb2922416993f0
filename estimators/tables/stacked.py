"""Tables of one width in one array, with a batch's raw ids routed on the device.

A step then launches the same few kernels however many tables there are.
"""

import functools
import itertools
from collections.abc import Container, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from estimators.encoding.batch import NO_ROW, SINGLE, Batch, Place
from estimators.encoding.encoder import MAX_BUCKETS
from estimators.tables.base import Arrays, Kinds, Places, Route, Tables
from estimators.tables.rows import Distinct, put, take
from estimators.tables.stack import Stack
from estimators.tables.variables import Variable


class StackedTables(Tables):
    """Suits one GPU or TPU."""

    routing = "device"

    def arrange(
        self, tables: Sequence[Variable], kinds: Kinds = dict, dense: Container[str] = ()
    ) -> list[Stack]:
        kind_of = kinds()
        groups: dict[Hashable, list[list[Variable]]] = {}
        for table in tables:
            kind = (table.shape[1:], self._shards(table), kind_of.get(table.name))
            group = groups.setdefault(table.name if table.name in dense else kind, [[]])
            # Positions in a stack are `int32`, like the ids of one table.
            if group[-1] and Stack.of([*group[-1], table], self._shards(table)).rows > MAX_BUCKETS:
                group.append([])
            group[-1].append(table)
        return [
            Stack.of(members, self._shards(members[0]), members[0].name in dense)
            for members in itertools.chain(*groups.values())
        ]

    def _shards(self, table: Variable) -> int:
        return 1

    def route(self, stacks: Sequence[Stack], arrays: Arrays, batch: Batch, places: Places) -> Route:
        return _DeviceRoute({s.name: self._route(s, arrays[s.name], batch, places) for s in stacks})

    def _route(self, stack: Stack, array: jax.Array, batch: Batch, places: Places) -> "StackRoute":
        return StackRoute(stack, array, batch, places)


class StackRoute:
    """A batch's ids in one stack.

    Attributes:
        positions: The ids as positions in the stack, or `NO_ROW`. Those of all single-valued
            lookups come first, as one matrix. Then each bag or sequence has its own array.
    """

    def __init__(self, stack: Stack, array: jax.Array, batch: Batch, places: Places) -> None:
        lookups = [
            (name, place)
            for name, space in zip(stack.names, stack.spaces, strict=True)
            for place in places[space]
        ]
        self.stack = stack
        self.array = array
        self._singles = [(name, place) for name, place in lookups if place.kind == SINGLE]
        self._others = [(name, place) for name, place in lookups if place.kind != SINGLE]
        self.positions = [
            self._locate(batch.positions(place), stack.starts[name]) for name, place in self._others
        ]
        if self._singles:
            columns = np.array([place.number for _, place in self._singles])
            starts = np.array([[stack.starts[name] for name, _ in self._singles]], np.int32)
            self.positions.insert(0, self._locate(batch.singles[:, columns], starts))

    def _locate(self, ids: Any, start: Any) -> jax.Array:
        return jnp.where(ids < 0, NO_ROW, self.stack.locate(ids, start))

    @functools.cached_property
    def distinct(self) -> Distinct:
        return find_distinct(self.positions, self.stack.rows)

    def look_up(self) -> list[jax.Array]:
        """Returns a row for each of `positions`."""
        return [take(self.array, positions) for positions in self.positions]

    def by_table(self, rows: Sequence[jax.Array]) -> dict[str, dict[Place, jax.Array]]:
        """Returns, for each table, the rows of each of its lookups."""
        if self._singles:
            # Neighbours that a layer joins again are adjacent slices, which XLA does not copy.
            side_by_side = jax.lax.collapse(rows[0], 1)
            rows = [*jnp.split(side_by_side, len(self._singles), axis=1), *rows[1:]]
        tables: dict[str, dict[Place, jax.Array]] = {name: {} for name in self.stack.names}
        for (name, place), own in zip([*self._singles, *self._others], rows, strict=True):
            tables[name][place] = own
        return tables

    @functools.cached_property
    def buffer(self) -> jax.Array:
        return self.gather(self.array)

    def sum_by_row(self, gradients: Sequence[jax.Array]) -> jax.Array:
        return sum_rows(self.distinct, gradients)

    def gather(self, arrays: Any) -> Any:
        return jax.tree.map(lambda array: take(array, self.distinct.ids), arrays)

    def scatter(self, arrays: Any, buffers: Any) -> Any:
        # Left to itself, XLA may read a slot within the write to a table, and so copy that slot.
        buffers = jax.lax.optimization_barrier(buffers)
        return jax.tree.map(lambda a, buffer: put(a, self.distinct.ids, buffer), arrays, buffers)


def find_distinct(positions: Sequence[jax.Array], rows: int) -> Distinct:
    flat = jnp.concatenate([own.ravel() for own in positions])
    return Distinct.among(flat, min(len(flat), rows))


def sum_rows(distinct: Distinct, rows: Sequence[jax.Array]) -> jax.Array:
    return distinct.sum(jnp.concatenate([own.reshape(-1, own.shape[-1]) for own in rows]))


class _DeviceRoute(Route):
    """The model reads a row for each id, and each stack is routed on its own."""

    def __init__(self, routes: Mapping[str, StackRoute]) -> None:
        self._routes = routes

    @functools.cached_property
    def rows(self) -> Arrays:
        return {name: route.look_up() for name, route in self._routes.items()}

    @property
    def buffers(self) -> Arrays:
        return {name: route.buffer for name, route in self._routes.items()}

    def by_table(self, rows: Arrays) -> dict[str, Any]:
        stacks = (self._routes[name].by_table(own) for name, own in rows.items())
        return {name: own for tables in stacks for name, own in tables.items()}

    def sum_by_row(self, gradients: Arrays) -> Arrays:
        return {name: self._routes[name].sum_by_row(own) for name, own in gradients.items()}

    def gather(self, arrays: Arrays) -> Arrays:
        return {name: own and self._routes[name].gather(own) for name, own in arrays.items()}

    def scatter(self, arrays: Arrays, buffers: Arrays) -> Arrays:
        return {name: self._routes[name].scatter(arrays[name], buffers[name]) for name in arrays}
