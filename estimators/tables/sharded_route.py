"""Routes a batch over several devices, each of which handles the ids of its own examples."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec

from estimators.encoding.batch import NO_ROW, Batch
from estimators.tables import exchange
from estimators.tables.base import Places
from estimators.tables.distinct import Distinct
from estimators.tables.rows import pad_rows, take
from estimators.tables.stack import Stack
from estimators.tables.stacked import StackRoute, find_distinct, sum_rows

REPLICATED, SHARDED = PartitionSpec(), PartitionSpec(exchange.AXIS)


def on_each_device(
    mesh: Mesh, function: Callable[..., Any], arguments: Any = SHARDED, results: Any = SHARDED
) -> Callable[..., Any]:
    """Returns a function that runs `function` on each device's part of its arguments."""
    return jax.shard_map(
        function, mesh=mesh, in_specs=arguments, out_specs=results, check_vma=False
    )


class ShardedRoute(StackRoute):
    """A batch's ids in a stack that is split over the devices.

    Each device's part of a row buffer has the distinct ids of that device's examples. Where several
    have one id, only the first of them, its owner, has its gradient, and writes its row back.
    """

    def __init__(self, mesh: Mesh, stack: Stack, batch: Batch, places: Places) -> None:
        super().__init__(stack, batch, places)
        self._mesh, self._on_each_device = mesh, functools.partial(on_each_device, mesh)
        self._shard_rows = -(-stack.rows // mesh.size)

    def _pad_for_devices(self, arrays: Sequence[jax.Array], padding: int) -> list[jax.Array]:
        """Pads what the number of devices does not divide, such as an epoch's last batch."""
        return [pad_rows(own, len(own) + -len(own) % self._mesh.size, padding) for own in arrays]

    def _keys(self, positions: jax.Array) -> jax.Array:
        """Returns what to sort and send ids by."""
        return positions

    @functools.cached_property
    def distinct(self) -> Distinct:
        keys = self._pad_for_devices([self._keys(own) for own in self.positions], NO_ROW)
        return self._on_each_device(lambda own: find_distinct(own, self.stack.rows))(keys)

    def look_up(self, array: jax.Array) -> list[jax.Array]:
        def spread(buffer: jax.Array, distinct: Distinct, shapes: Any) -> list[jax.Array]:
            ends = list(itertools.accumulate(own.size for own in shapes))
            places = jnp.split(distinct.places(), ends[:-1])
            return [take(buffer, p.reshape(s.shape)) for p, s in zip(places, shapes, strict=True)]

        self._buffer = self.gather(array)
        rows = self._on_each_device(spread)(
            self._buffer, self.distinct, self._pad_for_devices(self.positions, 0)
        )
        return [own[: len(positions)] for own, positions in zip(rows, self.positions, strict=True)]

    def buffer(self, array: jax.Array) -> jax.Array:
        return self._buffer

    def sum_by_row(self, gradients: Sequence[jax.Array]) -> jax.Array:
        def add(distinct: Distinct, gradients: Any) -> tuple[jax.Array, jax.Array]:
            return exchange.sum_across_devices(
                distinct.ids, self._shard_rows, sum_rows(distinct, gradients)
            )

        sums, self._owned = self._on_each_device(add)(
            self.distinct, self._pad_for_devices(gradients, 0)
        )
        return sums

    def gather(self, arrays: Any) -> Any:
        return self._on_each_device(exchange.fetch)(arrays, self.distinct.ids)

    def scatter(self, arrays: Any, buffers: Any) -> Any:
        return self._on_each_device(exchange.store)(arrays, self.distinct.ids, buffers, self._owned)


class ReplicatedRoute(ShardedRoute):
    """A batch's ids in a stack of which every device has a copy.

    Gradients are summed on the device that would hold their row if the stack were sharded.
    """

    def _keys(self, positions: jax.Array) -> jax.Array:
        return _transposed(positions, self._mesh.size, self._shard_rows)

    @property
    def _positions(self) -> jax.Array:
        return _transposed(self.distinct.ids, self._shard_rows, self._mesh.size)

    def look_up(self, array: jax.Array) -> list[jax.Array]:
        return StackRoute.look_up(self, array)

    def buffer(self, array: jax.Array) -> jax.Array:
        return self.gather(array)

    def gather(self, arrays: Any) -> Any:
        return jax.tree.map(lambda array: take(array, self._positions), arrays)

    def scatter(self, arrays: Any, buffers: Any) -> Any:
        write = self._on_each_device(
            exchange.broadcast, (REPLICATED, SHARDED, SHARDED, SHARDED), REPLICATED
        )
        return write(arrays, self._positions, buffers, self._owned)


def _transposed(places: jax.Array, columns: int, rows: int) -> jax.Array:
    """Returns where places in a flat matrix of that shape lie in its transpose."""
    return jnp.where(places == NO_ROW, NO_ROW, places % columns * rows + places // columns)
