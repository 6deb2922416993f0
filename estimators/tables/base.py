"""`Tables` and `Route`: all that the rest of the library knows of how rows are stored."""

import abc
import contextlib
import functools
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from estimators.checkpoint import LazyArray, RowReader, block_rows, is_on_device, row_blocks
from estimators.data.threads import prefetch
from estimators.encoding.batch import Batch, Place
from estimators.tables.stack import Stack, Stacked
from estimators.tables.variables import Variable, initial_value

Arrays = dict[str, Any]
"""A value for each stack, by the stack's name."""

Places = Mapping[int, Sequence[Place]]
"""For each id space, where its ids lie in a batch."""

Kinds = Callable[[], Mapping[str, Hashable]]

_slice_rows = jax.jit(jax.lax.dynamic_slice_in_dim, static_argnums=2)
_write_rows = jax.jit(jax.lax.dynamic_update_slice_in_dim, static_argnums=3, donate_argnums=0)


class Route(abc.ABC):
    """Moves the rows that one batch names out of the tables and back, within one step.

    A row buffer has a row for each distinct id that the batch names in a stack, and then padding.
    """

    @property
    @abc.abstractmethod
    def rows(self) -> Arrays:
        """What the model reads of each stack. A step takes the gradient with respect to these."""

    @property
    @abc.abstractmethod
    def buffers(self) -> Arrays:
        """The row buffer of each stack."""

    @abc.abstractmethod
    def by_table(self, rows: Arrays) -> dict[str, Any]:
        """Returns `rows` as the layers take them, by the name of each table."""

    @abc.abstractmethod
    def sum_by_row(self, gradients: Arrays) -> Arrays:
        """Returns the gradients of `rows` as row buffers, with zeros as padding."""

    @abc.abstractmethod
    def gather(self, arrays: Arrays) -> Arrays:
        """Returns the row buffers of a list of arrays for each stack, such as its slots."""

    @abc.abstractmethod
    def scatter(self, arrays: Arrays, buffers: Arrays) -> Arrays:
        """Returns such lists with their row buffers written back; in place, if they are donated."""


class Tables(abc.ABC):
    """Stores a model's arrays on its devices, and routes each batch's ids to their rows.

    The methods that are not abstract are for one device.

    Attributes:
        devices: The devices in use.
        routing: Where the distinct ids of a batch are found: `"host"` or `"device"`.
    """

    routing: str

    @functools.cached_property
    def devices(self) -> Sequence[Any]:
        return jax.local_devices()[:1]

    def arrange(
        self, tables: Sequence[Variable], kinds: Kinds = dict, dense: Container[str] = ()
    ) -> list[Stack]:
        """Groups the tables into stacks. By default, each table is a stack of its own.

        Args:
            tables: In order of name.
            kinds: Returns a value for each table. Only those with equal values may share a stack.
            dense: The tables whose every row is updated at each step.
        """
        return [Stack.of([table], dense=table.name in dense) for table in tables]

    @abc.abstractmethod
    def route(self, stacks: Sequence[Stack], arrays: Arrays, batch: Batch, places: Places) -> Route:
        """Inside a step, finds a batch's rows in the stacks that `arrays` holds."""

    def put(self, tree: Any) -> Any:
        """Places small values on every device, copying those that are on the host."""
        return jax.tree.map(lambda x: x if isinstance(x, jax.Array) else jnp.array(x), tree)

    def put_batch(self, batch: Batch, *, own: bool = False) -> Batch:
        """Starts a batch's transfer. `own` says that it is only this process's share of one."""
        return batch if jax.default_backend() == "cpu" else jax.device_put(batch)

    def pin(self, tree: Any, stack: Stack | None = None) -> Any:
        """Inside a step, shards results like `stack`, or replicates them if there is none."""
        return tree

    def create(self, stack: Stack, tables: Mapping[str, Variable], key: jax.Array) -> jax.Array:
        """Returns a stack's array with initial values, which do not depend on the stacking."""
        first = tables[stack.name]
        if stack.is_plain:
            return first.create(key)
        array = jnp.zeros((stack.rows, *first.shape[1:]), jnp.float32)
        for name, start in stack.starts.items():
            table = tables[name]
            array = _fill(table.initializer, table.shape, array, start, table.own_key(key))
        return array

    def reader(self, stored: Stacked, name: str, like: Any) -> LazyArray:
        """Returns copies of an array's rows on demand. A view would defeat donation."""
        read = functools.partial(self._read, stored, name)
        take = functools.partial(self._take, stored, name) if len(self.devices) == 1 else None
        return RowReader(like.shape, np.dtype(like.dtype), read, on_device=True, take=take)

    def _take(self, stored: Stacked, name: str, ids: np.ndarray) -> np.ndarray:
        array = stored.arrays[stored.stored_name(name)]
        ids = ids + (stack.starts[name] if (stack := stored.stack_of(name)) else 0)
        if jax.default_backend() == "cpu":
            return np.asarray(array).take(ids, axis=0)
        # Each number of ids compiles, so they are padded to a power of two.
        return np.asarray(array[np.resize(ids, 1 << len(ids).bit_length())])[: len(ids)]

    def _read(self, stored: Stacked, name: str, start: int, stop: int) -> np.ndarray:
        array = stored.arrays[stored.stored_name(name)]
        if isinstance(array, jax.Array) and len(array.devices()) > 1:
            array = array.addressable_data(0)
        if not np.ndim(array) or stop - start == len(array):
            return np.array(array)
        first = start + (stack.starts[name] if (stack := stored.stack_of(name)) else 0)
        if jax.default_backend() == "cpu":
            return np.asarray(array)[first : first + stop - start].copy()
        return np.array(_slice_rows(array, first, stop - start))

    def load(self, stored: Stacked, name: str, like: Any, source: LazyArray) -> None:
        """Writes `source` into `stored` block by block, over the array that is there, if any."""
        stack, key = stored.stack_of(name), stored.stored_name(name)
        if not stack and (not like.shape or like.shape[0] <= block_rows(source)):
            stored.arrays[name] = self.put(np.asarray(source[...], like.dtype))
            return
        if key not in stored.arrays:
            shape = (stack.rows, *like.shape[1:]) if stack else like.shape
            stored.arrays[key] = self._zeros(shape, like.dtype, stack)
        self._write(stored, name, source)

    def _zeros(self, shape: tuple[int, ...], dtype: Any, stack: Stack | None) -> jax.Array:
        return jnp.zeros(shape, dtype)

    def _write(self, stored: Stacked, name: str, source: LazyArray) -> None:
        key, dtype = stored.stored_name(name), stored.arrays[stored.stored_name(name)].dtype
        first = stack.starts[name] if (stack := stored.stack_of(name)) else 0
        blocks = ((first + own.start, np.asarray(source[own], dtype)) for own in row_blocks(source))
        # A source that is on the device may read the very array that each write replaces.
        ready = blocks if is_on_device(source) else prefetch(blocks, depth=6)
        with contextlib.closing(ready):
            for start, values in ready:
                written = _write_rows(stored.arrays[key], values, start, 0)
                stored.arrays[key] = jax.block_until_ready(written)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def _fill(initializer: Any, shape: tuple[int, ...], array: Any, start: Any, key: Any) -> jax.Array:
    values = initial_value(initializer, shape, key)
    return jax.lax.dynamic_update_slice_in_dim(array, values, start, 0)
