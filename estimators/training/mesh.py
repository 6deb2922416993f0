"""Where arrays live on several devices: copied to each, or split across them by row.

A table in stripes has shape `[ceil(rows / devices), devices, ...]` and is split along its second
axis. Row `r` so lies on device `r % devices`, which spreads a vocabulary's frequent first rows.

A table with dense updates lies in runs: it is padded at its end, and split along its first axis.
With the padding cut off it is the table itself, so XLA can split any optimizer's arithmetic on it.
All of its rows move at every step, which leaves no load to spread.
"""

import functools
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from estimators.checkpoint import LazyArray, block_rows
from estimators.encoding.batch import Batch
from estimators.errors import ConfigError
from estimators.layers import rows
from estimators.layers.variables import Variable, default_rows, initial_value
from estimators.training import hosts
from estimators.training.initial_rows import InitialRows, NeedsWholeTableError
from estimators.training.placement import Placement, Split, slice_rows, write_rows

_logger = logging.getLogger(__name__)
_AXIS = "devices"
_WHOLE, _SPLIT, _STRIPED = PartitionSpec(), PartitionSpec(_AXIS), PartitionSpec(None, _AXIS)
_SPECS = {Split.WHOLE: _WHOLE, Split.STRIPES: _STRIPED, Split.RUNS: _SPLIT}
_BLOCK_PARTS = 8
"""An initializer needs several times the size of its result, so it makes a part of a block."""


class MeshPlacement(Placement):
    """Batches split over several devices, large tables by row, and all else copied to each."""

    def __init__(self, devices: Sequence[Any], min_sharded_rows: int) -> None:
        self.devices, self._min_rows = len(devices), min_sharded_rows
        self._mesh = Mesh(np.array(devices), (_AXIS,))
        self._shardings = {split: NamedSharding(self._mesh, s) for split, s in _SPECS.items()}
        self._whole, self._split = self._shardings[Split.WHOLE], self._shardings[Split.RUNS]
        self._slice_stripes = jax.jit(slice_rows, static_argnums=2, out_shardings=self._whole)
        self._take = jax.jit(rows.take, out_shardings=self._whole)
        self._put = jax.jit(rows.put, donate_argnums=0, out_shardings=self._split)
        self._zeros = self._for_each_split(jnp.zeros, static_argnums=(0, 1))
        self._create = self._for_each_split(self._initial_table, static_argnums=(0, 1, 2))
        self._fill = jax.jit(self._initial_block, static_argnums=(0, 1), donate_argnums=2)

    def _for_each_split(self, function: Any, **options: Any) -> dict[Split, Any]:
        return {
            split: jax.jit(function, out_shardings=sharding, **options)
            for split, sharding in self._shardings.items()
        }

    def shards(self, rows: int) -> bool:
        return rows >= max(self._min_rows, 2)

    def put(self, tree: Any) -> Any:
        return jax.tree.map(lambda x: _distribute(x, self._whole), tree)

    def put_batch(self, batch: Batch) -> Batch:
        shared = {"bags": batch.bags, "bag_weights": batch.bag_weights, "rows": batch.rows}
        sharding = self._whole if batch.size % self.devices else self._split
        split = batch._replace(bags=None, bag_weights={}, rows=None)
        return jax.tree.map(lambda x: _distribute(x, sharding), split)._replace(**self.put(shared))

    def keep_whole(self, tree: Any) -> Any:
        return jax.lax.with_sharding_constraint(tree, self._whole)

    def pin(self, value: jax.Array, split: Split) -> jax.Array:
        if split != Split.RUNS:
            return self.keep_whole(value)
        padding = [(0, -len(value) % self.devices)] + [(0, 0)] * (value.ndim - 1)
        return jax.lax.with_sharding_constraint(jnp.pad(value, padding), self._split)

    def _shape(self, shape: tuple[int, ...], split: Split = Split.STRIPES) -> tuple[int, ...]:
        each = math.ceil(shape[0] / self.devices)
        first = (each, self.devices) if split == Split.STRIPES else (each * self.devices,)
        return (*first, *shape[1:])

    def create(self, variable: Variable, key: jax.Array, split: Split) -> jax.Array:
        if split == Split.WHOLE:
            return super().create(variable, key, split)
        key = self.put(jax.random.fold_in(key, np.uint32(variable.seed())))
        if callable(variable.initializer):
            try:
                initial = _initial_rows(variable.initializer, variable.shape, key.dtype)
                return self._create_in_blocks(initial, variable.shape, split, key)
            except NeedsWholeTableError as reason:
                _logger.warning(
                    "The initializer of %s %s, so its rows cannot be made apart, and a device may "
                    "need room for the whole table at the start. One that draws each number on "
                    "its own needs none, such as `jax.nn.initializers.truncated_normal`.",
                    variable.name,
                    reason,
                )
        return self._create[split](variable.initializer, variable.shape, split, key)

    def _create_in_blocks(
        self, initial: InitialRows, shape: tuple[int, ...], split: Split, key: jax.Array
    ) -> jax.Array:
        table = self._zeros[split](self._shape(shape, split), jnp.float32)
        each, devices = math.ceil(shape[0] / self.devices), np.arange(self.devices)[:, None]
        like: Any = jax.ShapeDtypeStruct(shape, jnp.float32)
        size = min(math.ceil(block_rows(like) / _BLOCK_PARTS), each)
        # The last block overlaps the one before it, so that all have one shape.
        for start in [*range(0, each - size, size), each - size]:
            own = np.arange(start, start + size)
            ids = own * self.devices + devices if split == Split.STRIPES else devices * each + own
            ids = np.minimum(ids.ravel(), shape[0] - 1).astype(np.uint32)
            given = [_distribute(x, self._split) for x in (ids, *(t[ids] for t in initial.tables))]
            table = jax.block_until_ready(self._fill(initial, split, table, start, key, given))
        return table

    def _initial_block(
        self, initial: InitialRows, split: Split, table: Any, start: Any, key: Any, given: Any
    ) -> jax.Array:
        def local(shard: jax.Array, start: jax.Array, key: jax.Array, given: Any) -> jax.Array:
            block = initial(key, given[0], given[1:]).reshape(-1, *shard.shape[1:])
            return jax.lax.dynamic_update_slice_in_dim(shard, block, start, 0)

        splits = (split, Split.WHOLE, Split.WHOLE, Split.RUNS)
        return self._per_device(local, splits, split)(table, start, key, given)

    def _initial_table(self, initializer: Any, whole: Any, split: Split, key: jax.Array) -> Any:
        shape = self._shape(whole, split)
        if split == Split.RUNS:
            return self.pin(initial_value(initializer, whole, key), split)
        if initializer is None:
            place = functools.partial(jax.lax.broadcasted_iota, jnp.uint32, shape[:2])
            ids = place(0) * self.devices + place(1)
            return default_rows(key, ids, shape[2])
        if not callable(initializer):
            return jnp.full(shape, initializer, jnp.float32)
        return self._deal(initial_value(initializer, whole, key))[: shape[0]]

    def _deal(self, table: jax.Array) -> jax.Array:
        """Stripes a table, of which each device has computed one run of rows."""

        def local(run: jax.Array) -> jax.Array:
            return jax.lax.all_to_all(run.reshape(self._shape(run.shape)), _AXIS, 1, 0, tiled=True)

        table = jax.lax.with_sharding_constraint(table, self._split)
        table = jnp.pad(table, ((0, -len(table) % self.devices**2), (0, 0)))
        return self._per_device(local, Split.RUNS, Split.STRIPES)(table)

    def create_slots(
        self, init: Callable[[Any], Any], variables: Any, splits: Any, slot_splits: Any
    ) -> Any:
        # An optimizer that works row by row can start the rows in the order of their devices.
        def as_table(x: jax.Array, split: Split) -> jax.Array:
            return jax.lax.collapse(x.swapaxes(0, 1), 0, 2) if split == Split.STRIPES else x

        def as_stored(x: jax.Array, split: Split) -> jax.Array:
            if split == Split.STRIPES:
                return x.reshape(self.devices, -1, *x.shape[1:]).swapaxes(0, 1)
            return self.pin(x, split)

        def initial_slots(variables: Any) -> Any:
            slots = init(jax.tree.map(as_table, variables, splits))
            return jax.tree.map(as_stored, slots, slot_splits)

        shardings = jax.tree.map(self._shardings.get, slot_splits)
        return jax.jit(initial_slots, out_shardings=shardings)(variables)

    def _per_device(self, function: Any, arguments: Any, results: Any) -> Any:
        in_specs, out_specs = jax.tree.map(_SPECS.get, (arguments, results))
        return jax.shard_map(
            function, mesh=self._mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )

    def _local_rows(self, ids: jax.Array) -> jax.Array:
        own = ids % self.devices == jax.lax.axis_index(_AXIS)
        return jnp.where(own, ids // self.devices, -1)

    def gather(
        self, tables: Sequence[Any], spaces: Sequence[int], striped: Sequence[bool], batch: Batch
    ) -> list[jax.Array]:
        def local(table: jax.Array, ids: jax.Array) -> jax.Array:
            return jax.lax.psum(rows.take(table, self._local_rows(ids))[:, 0], _AXIS)

        take = self._per_device(local, (Split.STRIPES, Split.WHOLE), Split.WHOLE)
        buffers = [
            (take if in_stripes else rows.take)(table, batch.rows[rows.span(batch.layout, space)])
            for table, space, in_stripes in zip(tables, spaces, striped, strict=True)
        ]
        return self.keep_whole(buffers)

    def scatter(
        self,
        tables: Sequence[Any],
        buffers: Sequence[Any],
        spaces: Sequence[int],
        striped: Sequence[bool],
        batch: Batch,
    ) -> list[jax.Array]:
        def local(table: jax.Array, ids: jax.Array, buffer: jax.Array) -> jax.Array:
            return rows.put(table, self._local_rows(ids), buffer[:, None])

        put = self._per_device(local, (Split.STRIPES, Split.WHOLE, Split.WHOLE), Split.STRIPES)
        whole = self._per_device(rows.put, Split.WHOLE, Split.WHOLE)
        return [
            (put if s else whole)(table, batch.rows[rows.span(batch.layout, space)], buffer)
            for table, buffer, space, s in zip(tables, buffers, spaces, striped, strict=True)
        ]

    def _read(self, array: jax.Array, like: Any, start: int, stop: int) -> np.ndarray:
        if array.is_fully_replicated:
            return super()._read(array.addressable_data(0), like, start, stop)
        if array.ndim == like.ndim:
            # XLA would gather all runs for a slice, but not to take rows by number.
            return np.array(self._take(array, np.arange(start, stop)).addressable_data(0))
        first, last = start // self.devices, math.ceil(stop / self.devices)
        stripes = self._slice_stripes(array, first, last - first).addressable_data(0)
        skipped = start - first * self.devices
        return np.array(stripes).reshape(-1, *like.shape[1:])[skipped : skipped + stop - start]

    def load(self, source: LazyArray, like: jax.ShapeDtypeStruct, split: Split) -> jax.Array:
        if split == Split.WHOLE:
            return self.put(np.asarray(source[...], like.dtype))
        array = self._zeros[split](self._shape(like.shape, split), like.dtype)
        size = math.ceil(block_rows(source) / self.devices) * self.devices
        for start in range(0, like.shape[0], size):
            values = np.asarray(source[start : start + size], like.dtype)
            array = jax.block_until_ready(self._write(array, values, start, split))
        return array

    def _write(self, array: jax.Array, values: np.ndarray, start: int, split: Split) -> jax.Array:
        if split == Split.RUNS:
            return self._put(array, *self.put((np.arange(start, start + len(values)), values)))
        padding = [(0, -len(values) % self.devices)] + [(0, 0)] * (values.ndim - 1)
        stripes = np.pad(values, padding).reshape(self._shape(values.shape))
        return write_rows(array, _distribute(stripes, array.sharding), start // self.devices)


def choose(devices: int | str, min_sharded_rows: int) -> Placement:
    """Returns the placement for `RunConfig`'s settings."""
    if devices == 1 and hosts.count() == 1:
        return Placement()
    present = jax.devices()
    count = len(present) if devices in ("all", 1) else int(devices)
    if hosts.count() > 1 and count != len(present):
        raise ConfigError(
            f"`devices` is {count}, but a cluster trains on all of its {len(present)} devices. "
            "Set it to 'all', or leave it out."
        )
    if count > len(present):
        raise ConfigError(
            f"`devices` is {count}, but JAX finds {len(present)}. Lower it, or set it to 'all'."
        )
    return Placement() if count == 1 else _on_mesh(tuple(present[:count]), min_sharded_rows)


_on_mesh = functools.cache(MeshPlacement)
"""Models on the same devices share what a placement has compiled."""

_initial_rows = functools.lru_cache(maxsize=8)(InitialRows)
"""Tables of one shape and initializer share a compiled program."""


def _distribute(value: Any, sharding: jax.sharding.Sharding) -> jax.Array:
    """Places a value that every process has, with no traffic between them."""
    if isinstance(value, jax.Array) and value.sharding == sharding:
        return value
    if jnp.issubdtype(getattr(value, "dtype", np.float32), jax.dtypes.prng_key):
        data = _distribute(jax.random.key_data(value), sharding)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(value))
    value = np.asarray(value)
    return jax.make_array_from_callback(value.shape, sharding, lambda index: value[index].copy())
