"""Where arrays live on several devices: copied to each, or striped across them.

A striped table has shape `[ceil(rows / devices), devices, ...]` and is split along its second
axis. Row `r` so lies on device `r % devices`, which spreads a vocabulary's frequent first rows.
"""

import functools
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
from estimators.training.placement import Placement, slice_rows, write_rows

_AXIS = "devices"
_WHOLE, _SPLIT, _STRIPED = PartitionSpec(), PartitionSpec(_AXIS), PartitionSpec(None, _AXIS)


class MeshPlacement(Placement):
    """Batches split over several devices, large tables striped, and all else copied to each."""

    def __init__(self, devices: Sequence[Any], min_sharded_rows: int) -> None:
        self.devices, self._min_rows = len(devices), min_sharded_rows
        self._mesh = Mesh(np.array(devices), (_AXIS,))
        self._whole, self._split, self._striped = (
            NamedSharding(self._mesh, spec) for spec in (_WHOLE, _SPLIT, _STRIPED)
        )
        self._slice_stripes = jax.jit(slice_rows, static_argnums=2, out_shardings=self._whole)
        striping = functools.partial(jax.jit, static_argnums=(0, 1), out_shardings=self._striped)
        self._zeros, self._create = striping(jnp.zeros), striping(self._initial_stripes)

    def stripes(self, rows: int) -> bool:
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

    def _shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (math.ceil(shape[0] / self.devices), self.devices, *shape[1:])

    def create(self, variable: Variable, key: jax.Array, striped: bool) -> jax.Array:
        if not striped:
            return super().create(variable, key, striped)
        key = jax.random.fold_in(key, np.uint32(variable.seed()))
        return self._create(variable.initializer, variable.shape, self.put(key))

    def _initial_stripes(self, initializer: Any, whole: Any, key: jax.Array) -> Any:
        shape = self._shape(whole)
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
        return jax.shard_map(local, mesh=self._mesh, in_specs=_SPLIT, out_specs=_STRIPED)(table)

    def create_slots(
        self, init: Callable[[Any], Any], variables: Any, striped: Any, striped_slots: Any
    ) -> Any:
        # An optimizer that works row by row can start each device's rows on their own.
        def local(variables: Any) -> Any:
            slots = init(jax.tree.map(lambda x, s: x[:, 0] if s else x, variables, striped))
            return jax.tree.map(lambda x, s: x[:, None] if s else x, slots, striped_slots)

        return jax.jit(self._per_device(local, (striped,), striped_slots))(variables)

    def _per_device(self, function: Any, arguments: Any, results: Any) -> Any:
        in_specs, out_specs = jax.tree.map(
            lambda s: _STRIPED if s else _WHOLE, (arguments, results)
        )
        return jax.shard_map(
            function, mesh=self._mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )

    def _local_rows(self, ids: jax.Array, batch: Batch, space: int, striped: bool) -> jax.Array:
        ids = ids[rows.span(batch.layout, space)]
        own = ids % self.devices == jax.lax.axis_index(_AXIS)
        return jnp.where(own, ids // self.devices, -1) if striped else ids

    def gather(
        self, tables: Sequence[Any], spaces: Sequence[int], striped: Sequence[bool], batch: Batch
    ) -> list[jax.Array]:
        def local(ids: jax.Array, tables: Sequence[Any]) -> list[jax.Array]:
            buffers = [
                rows.take(table, self._local_rows(ids, batch, space, is_striped))
                for table, space, is_striped in zip(tables, spaces, striped, strict=True)
            ]
            parts = [buffer[:, 0] for buffer, s in zip(buffers, striped, strict=True) if s]
            summed = iter(jax.lax.psum(parts, _AXIS))
            return [next(summed) if s else b for b, s in zip(buffers, striped, strict=True)]

        if not tables:
            return []
        return self._per_device(local, (False, list(striped)), False)(batch.rows, list(tables))

    def scatter(
        self,
        tables: Sequence[Any],
        buffers: Sequence[Any],
        spaces: Sequence[int],
        striped: Sequence[bool],
        batch: Batch,
    ) -> list[jax.Array]:
        def local(ids: jax.Array, tables: Sequence[Any], buffers: Sequence[Any]) -> list[Any]:
            return [
                rows.put(table, self._local_rows(ids, batch, space, s), b[:, None] if s else b)
                for table, b, space, s in zip(tables, buffers, spaces, striped, strict=True)
            ]

        if not tables:
            return []
        scatter = self._per_device(local, (False, list(striped), False), list(striped))
        return scatter(batch.rows, list(tables), list(buffers))

    def _read(self, array: jax.Array, like: Any, start: int, stop: int) -> np.ndarray:
        if array.ndim == like.ndim:
            return super()._read(array.addressable_data(0), like, start, stop)
        first, last = start // self.devices, math.ceil(stop / self.devices)
        stripes = self._slice_stripes(array, first, last - first).addressable_data(0)
        skipped = start - first * self.devices
        return np.array(stripes).reshape(-1, *like.shape[1:])[skipped : skipped + stop - start]

    def load(self, source: LazyArray, like: jax.ShapeDtypeStruct, striped: bool) -> jax.Array:
        if not striped:
            return self.put(np.asarray(source[...], like.dtype))
        array = self._zeros(self._shape(like.shape), like.dtype)
        size = math.ceil(block_rows(source) / self.devices) * self.devices
        for start in range(0, like.shape[0], size):
            values = np.asarray(source[start : start + size], like.dtype)
            padding = [(0, -len(values) % self.devices)] + [(0, 0)] * (values.ndim - 1)
            stripes = np.pad(values, padding).reshape(self._shape(values.shape))
            array = write_rows(array, _distribute(stripes, self._striped), start // self.devices)
            jax.block_until_ready(array)
        return array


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


def _distribute(value: Any, sharding: NamedSharding) -> jax.Array:
    """Places a value that every process has, with no traffic between them."""
    if isinstance(value, jax.Array) and value.sharding == sharding:
        return value
    if jnp.issubdtype(getattr(value, "dtype", np.float32), jax.dtypes.prng_key):
        data = _distribute(jax.random.key_data(value), sharding)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(value))
    value = np.asarray(value)
    return jax.make_array_from_callback(value.shape, sharding, lambda index: value[index].copy())
