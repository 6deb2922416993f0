"""Where arrays live, on one device. `mesh.py` has what differs on several."""

import contextlib
import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from estimators.checkpoint import LazyArray, RowReader, block_rows, row_blocks
from estimators.encoding.batch import Batch
from estimators.layers import rows
from estimators.layers.variables import Variable
from estimators.training.prefetch import prefetch


class Split(enum.Enum):
    """How the rows of an array lie on the devices."""

    WHOLE = "all on each device"
    STRIPES = "dealt out in turn"
    RUNS = "one consecutive run on each device"


class Placement:
    """Everything on the default device. `MeshPlacement` overrides what differs on several."""

    devices = 1

    def shards(self, rows: int) -> bool:
        """Whether a table with so many rows is split over the devices."""
        return False

    def put(self, tree: Any) -> Any:
        """Returns small host or device values as arrays of their own, on every device."""
        return jax.tree.map(lambda x: x if isinstance(x, jax.Array) else jnp.array(x), tree)

    def put_batch(self, batch: Batch) -> Batch:
        """Starts a batch's transfer. A CPU reads NumPy's memory as it is."""
        return batch if jax.default_backend() == "cpu" else jax.device_put(batch)

    def keep_whole(self, tree: Any) -> Any:
        """Inside a step, pins values to a full copy on every device."""
        return tree

    def pin(self, value: jax.Array, split: Split) -> jax.Array:
        """Inside a step, stores a result of the optimizer: in padded runs, or else whole."""
        return value

    def create(self, variable: Variable, key: jax.Array, split: Split) -> jax.Array:
        return self.put(variable.create(key))

    def create_slots(
        self, init: Callable[[Any], Any], variables: Any, splits: Any, slot_splits: Any
    ) -> Any:
        """Returns `init(variables)`. The last two give the splits of its argument and result."""
        return jax.jit(init)(variables)

    def gather(
        self, tables: Sequence[Any], spaces: Sequence[int], striped: Sequence[bool], batch: Batch
    ) -> list[jax.Array]:
        return rows.gather(tables, spaces, batch)

    def scatter(
        self,
        tables: Sequence[Any],
        buffers: Sequence[Any],
        spaces: Sequence[int],
        striped: Sequence[bool],
        batch: Batch,
    ) -> list[jax.Array]:
        return rows.scatter(tables, buffers, spaces, batch)

    def reader(self, array: jax.Array, like: jax.ShapeDtypeStruct) -> LazyArray:
        """Returns copies of an array's rows on demand. A view would defeat donation."""
        return RowReader(
            like.shape, np.dtype(like.dtype), functools.partial(self._read, array, like)
        )

    def _read(self, array: jax.Array, like: Any, start: int, stop: int) -> np.ndarray:
        if not like.shape or stop - start == like.shape[0]:
            return np.array(array)
        if jax.default_backend() == "cpu" and self.devices == 1:
            return np.asarray(array)[start:stop].copy()
        return np.array(slice_rows(array, start, stop - start))

    def load(self, source: LazyArray, like: jax.ShapeDtypeStruct, split: Split) -> jax.Array:
        """Returns a device array with the values of `source`, which is read block by block."""
        if not like.shape or like.shape[0] <= block_rows(source):
            return self.put(np.asarray(source[...], like.dtype))
        array = self.put(jnp.zeros(like.shape, like.dtype))
        blocks = ((own.start, np.asarray(source[own], like.dtype)) for own in row_blocks(source))
        with contextlib.closing(prefetch(blocks, depth=6)) as ready:
            for start, values in ready:
                array = jax.block_until_ready(write_rows(array, values, start))
        return array


@functools.partial(jax.jit, static_argnums=2)
def slice_rows(array: jax.Array, start: Any, size: int) -> jax.Array:
    return jax.lax.dynamic_slice_in_dim(array, start, size)


@functools.partial(jax.jit, donate_argnums=0)
def write_rows(array: jax.Array, values: Any, start: Any) -> jax.Array:
    return jax.lax.dynamic_update_slice_in_dim(array, values, start, 0)
