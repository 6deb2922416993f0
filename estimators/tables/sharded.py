"""Stacks on a mesh: large tables are split by row, and all else is copied to each device."""

import functools
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from estimators.checkpoint import DamagedCheckpointError, LazyArray, block_rows, is_on_device
from estimators.checkpoint.base import VanishedCheckpointError
from estimators.distributed import hosts
from estimators.encoding.batch import NO_ROW, Batch
from estimators.errors import CheckpointError
from estimators.tables import exchange
from estimators.tables.base import Places
from estimators.tables.exchange import REPLICATED, SHARDED, on_each_device
from estimators.tables.initial_rows import NeedsWholeTableError, initial_rows
from estimators.tables.rows import pad_rows
from estimators.tables.stack import Stack, Stacked
from estimators.tables.stacked import StackedTables, StackRoute
from estimators.tables.variables import Variable

_logger = logging.getLogger(__name__)
_BLOCK_PARTS = 8
"""An initializer needs several times the size of its result, so it makes a part of a block."""


class ShardedTables(StackedTables):
    """Suits several devices, in one process or in many. Batches are split over them too."""

    def __init__(self, devices: Sequence[Any], min_sharded_rows: int) -> None:
        self.devices = devices
        self._min_rows = min_sharded_rows
        self._mesh = mesh = Mesh(np.array(devices), (exchange.AXIS,))
        self._replicated = NamedSharding(mesh, REPLICATED)
        self._sharded = NamedSharding(mesh, SHARDED)
        self._fetch = jax.jit(on_each_device(mesh, exchange.fetch))
        self._store = jax.jit(on_each_device(mesh, exchange.store), donate_argnums=0)
        self._fill = jax.jit(self._initial_block, static_argnums=0, donate_argnums=1)

    def _shards(self, table: Variable) -> int:
        return self._mesh.size if table.shape[0] >= max(self._min_rows, 2) else 1

    def _route(self, stack: Stack, array: jax.Array, batch: Batch, places: Places) -> StackRoute:
        kind = exchange.ShardedRoute if _is_sharded(stack) else exchange.ReplicatedRoute
        return kind(self._mesh, stack, array, batch, places)

    def put(self, tree: Any) -> Any:
        return jax.tree.map(lambda x: _distribute(x, self._replicated), tree)

    def put_batch(self, batch: Batch, *, own: bool = False) -> Batch:
        place = _join_shares if own else _distribute
        by_example = self._sharded if own or batch.size % self._mesh.size == 0 else self._replicated
        by_share = NamedSharding(self._mesh, jax.P(None, None, exchange.AXIS))
        examples = batch._replace(bags=None, bag_weights={})
        return jax.tree.map(lambda x: place(x, by_example), examples)._replace(
            bags=jax.tree.map(lambda x: place(x, by_share), batch.bags),
            bag_weights=jax.tree.map(lambda x: place(x, self._sharded), batch.bag_weights),
        )

    def pin(self, tree: Any, stack: Stack | None = None) -> Any:
        if stack and _is_sharded(stack):
            tree = jax.tree.map(lambda array: pad_rows(array, stack.rows), tree)
        return jax.lax.with_sharding_constraint(tree, self._sharding(stack))

    def _sharding(self, stack: Stack | None) -> NamedSharding:
        return self._sharded if _is_sharded(stack) else self._replicated

    def _zeros(self, shape: tuple[int, ...], dtype: Any, stack: Stack | None) -> jax.Array:
        return _zeros(shape, np.dtype(dtype), self._sharding(stack))

    def create(self, stack: Stack, tables: Mapping[str, Variable], key: jax.Array) -> jax.Array:
        if not _is_sharded(stack):
            return self.put(super().create(stack, tables, key))
        shape = (stack.rows, *tables[stack.name].shape[1:])
        stored = Stacked({stack.name: self._zeros(shape, jnp.float32, stack)}, [stack])
        for table in (tables[name] for name in stack.names):
            try:
                self._create_in_blocks(stored, stack, table, self.put(table.own_key(key)))
            except NeedsWholeTableError as reason:
                _logger.warning(
                    "The initializer of %s %s, so its rows cannot be made apart, and a device "
                    "needs room for the whole table at the start. One that draws each number on "
                    "its own needs none, such as `jax.nn.initializers.truncated_normal`.",
                    table.name,
                    reason,
                )
                self._write(stored, table.name, np.asarray(table.create(key)))
        return stored.arrays[stack.name]

    def _create_in_blocks(self, stored: Stacked, stack: Stack, table: Variable, key: Any) -> None:
        initial = initial_rows(table.initializer, table.shape, key.dtype)
        each, shards = stack.counts[table.name], np.arange(stack.shards)[:, None]
        like: Any = jax.ShapeDtypeStruct(table.shape, jnp.float32)
        size = min(math.ceil(block_rows(like) / _BLOCK_PARTS), each)
        # The last block overlaps the one before it, so that all have one shape.
        for start in [*range(0, each - size, size), each - size]:
            own = np.arange(start, start + size)
            ids = shards * each + own if stack.dense else own * stack.shards + shards
            ids = np.minimum(ids.ravel(), table.shape[0] - 1).astype(np.uint32)
            given = [ids, *(vectors[ids] for vectors in getattr(initial, "tables", ()))]
            given = [_distribute(x, self._sharded) for x in given]
            array, first = stored.arrays[stack.name], stack.starts[table.name] + start
            array = self._fill(initial, array, first, key, given)
            stored.arrays[stack.name] = jax.block_until_ready(array)

    def _initial_block(self, initial: Any, array: Any, start: Any, key: Any, given: Any) -> Any:
        def fill(shard: jax.Array, start: jax.Array, key: jax.Array, given: Any) -> jax.Array:
            block = initial(key, given[0], given[1:])
            return jax.lax.dynamic_update_slice_in_dim(shard, block, start, 0)

        specs = (SHARDED, REPLICATED, REPLICATED, SHARDED)
        return on_each_device(self._mesh, fill, specs)(array, start, key, given)

    def _read(self, stored: Stacked, name: str, start: int, stop: int) -> np.ndarray:
        """Brings each block to this process alone. Others may read other rows at the same time."""
        stack = stored.stack_of(name)
        if not (stack and _is_sharded(stack)):
            return super()._read(stored, name, start, stop)
        array = stored.arrays[stack.name]
        rows, size = np.empty((stop - start, *array.shape[1:]), array.dtype), block_rows(array)
        for first in range(start, stop, size):
            positions, order = self._positions(stack, name, first, min(first + size, stop), size)
            found = self._fetch(array, _join_shares(positions, self._sharded))
            shards = sorted(found.addressable_shards, key=lambda shard: shard.index[0].start)
            wanted = positions != NO_ROW
            rows[first - start + order[wanted]] = np.concatenate([s.data for s in shards])[wanted]
        return rows

    def _write(self, stored: Stacked, name: str, source: LazyArray) -> None:
        """Has each process read its own blocks of `source`, and send the rows to their shards."""
        stack = stored.stack_of(name)
        if not (stack and _is_sharded(stack)):
            return super()._write(stored, name, source)
        array, total = stored.arrays[stack.name], source.shape[0]
        size, count = block_rows(array), hosts.count()
        for first in range(0, total, size * count):
            edges = [min(first + size * process, total) for process in range(count + 1)]
            start, stop = edges[hosts.index() : hosts.index() + 2]
            with hosts.sharing(DamagedCheckpointError, VanishedCheckpointError, CheckpointError):
                if is_on_device(source):  # Every process must then make the same reads.
                    values = source[first : edges[-1]][start - first : stop - first]
                else:
                    values = source[start:stop]
            positions, order = self._positions(stack, name, start, stop, size)
            padded = np.zeros((len(order), *array.shape[1:]), array.dtype)
            padded[: stop - start] = values
            given = (positions, padded[order], positions != NO_ROW)
            array = self._store(array, *(_join_shares(x, self._sharded) for x in given))
            stored.arrays[stack.name] = jax.block_until_ready(array)

    def _positions(
        self, stack: Stack, name: str, start: int, stop: int, most: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Divides up to `most` rows among this process's devices, to fetch or to store.

        Returns:
            Their positions as `exchange` takes them, and the row of each, counted from `start`.
        """
        devices = len(self._sharded.addressable_devices)
        each = math.ceil(min(most, max(stack.sizes)) / devices)
        positions = np.full(devices * each, NO_ROW, np.int32)
        positions[: stop - start] = stack.locate(np.arange(start, stop), stack.starts[name])
        order = positions.reshape(devices, each).argsort(axis=1, kind="stable")
        order = (order + each * np.arange(devices)[:, None]).ravel()
        return positions[order], order


def _is_sharded(stack: Stack | None) -> bool:
    return stack is not None and stack.shards > 1


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _zeros(shape: tuple[int, ...], dtype: Any, sharding: NamedSharding) -> jax.Array:
    return jax.lax.with_sharding_constraint(jnp.zeros(shape, dtype), sharding)


def _distribute(value: Any, sharding: jax.sharding.Sharding) -> jax.Array:
    """Places a value that every process has, with no traffic between them."""
    if isinstance(value, jax.Array) and value.sharding == sharding:
        return value
    if jnp.issubdtype(getattr(value, "dtype", np.float32), jax.dtypes.prng_key):
        data = _distribute(jax.random.key_data(value), sharding)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(value))
    value = np.asarray(value)
    return jax.make_array_from_callback(value.shape, sharding, lambda index: value[index].copy())


def _join_shares(share: np.ndarray, sharding: jax.sharding.Sharding) -> jax.Array:
    """Places this process's part of a value, of which each other process has its own."""
    return jax.make_array_from_process_local_data(sharding, share)
