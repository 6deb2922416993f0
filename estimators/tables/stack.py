"""Several tables in one array, and a mapping that shows them under their own names."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from estimators.tables.variables import Variable


@dataclasses.dataclass(frozen=True)
class Stack:
    """The layout of several tables in one array, which is stored under the first table's name.

    The array is cut into one shard for each device. Every shard holds an equal part of each table,
    one table after the other. Rows go to the shards round-robin, which spreads a vocabulary's
    frequent first rows over the devices.

    Attributes:
        names: The tables, or one slot of each of them.
        sizes: The number of rows of each.
        spaces: The id space of each.
        shards: The number of devices that the rows are split over.
        dense: Whether it is one table whose every row is updated at each step. Its rows stay in
            order, with padding at the end, so that XLA can split any optimizer's arithmetic.

    Example:
        >>> stack = Stack(("user", "item"), sizes=(3, 4), spaces=(0, 1), shards=2)
        >>> [stack.locate(row, stack.starts["item"]) for row in range(4)]
        [2, 6, 3, 7]
    """

    names: tuple[str, ...]
    sizes: tuple[int, ...]
    spaces: tuple[int, ...]
    shards: int = 1
    dense: bool = False

    @classmethod
    def of(cls, tables: Sequence[Variable], shards: int = 1, dense: bool = False) -> "Stack":
        names, sizes, spaces = zip(*((t.name, t.shape[0], t.space) for t in tables), strict=True)
        return cls(names, sizes, spaces, shards, dense)

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def is_plain(self) -> bool:
        """Whether the array is simply one table."""
        return len(self.names) == 1 and self.shards == 1

    @functools.cached_property
    def counts(self) -> dict[str, int]:
        """How many rows each table has in a shard."""
        return {n: -(-size // self.shards) for n, size in zip(self.names, self.sizes, strict=True)}

    @functools.cached_property
    def starts(self) -> dict[str, int]:
        """Where each table begins in a shard."""
        starts = itertools.accumulate(self.counts.values(), initial=0)
        return dict(zip(self.names, starts, strict=False))

    @functools.cached_property
    def shard_rows(self) -> int:
        return sum(self.counts.values())

    @property
    def rows(self) -> int:
        return self.shards * self.shard_rows

    def size(self, name: str) -> int:
        return self.sizes[self.names.index(name)]

    def locate(self, ids: Any, start: Any) -> Any:
        """Returns the positions in the array of some rows of the table that begins at `start`."""
        if self.dense or self.shards == 1:
            return ids + start
        return ids % self.shards * self.shard_rows + ids // self.shards + start

    def by_shard(self, array: Any, name: str) -> Any:
        """Returns `[shards, rows in each, ...]` of one table, padding included."""
        start, shards = self.starts[name], array.reshape(self.shards, -1, *array.shape[1:])
        return shards[:, start : start + self.counts[name]]

    def table(self, array: Any, name: str) -> Any:
        """Returns one table, with its rows in order."""
        shards = self.by_shard(array, name)
        in_order = shards if self.dense else shards.swapaxes(0, 1)
        return in_order.reshape(-1, *array.shape[1:])[: self.size(name)]


@jax.tree_util.register_pytree_with_keys_class
class Stacked(Mapping[str, Any]):
    """A dict of arrays by name, some of which are in stacks. As a pytree, its leaves are `arrays`.

    Attributes:
        arrays: What is stored: each stack under its name, and all else under its own.
        stacks: The stacks among them.
    """

    def __init__(self, arrays: Mapping[str, Any], stacks: Iterable[Stack] = ()) -> None:
        self.arrays = dict(arrays)
        self.stacks = tuple(stack for stack in stacks if not stack.is_plain)
        self._stack_of = {name: stack for stack in self.stacks for name in stack.names}

    @classmethod
    def of(cls, arrays: Mapping[str, Any]) -> "Stacked":
        """Returns a shallow copy of a `Stacked` or of a plain dict."""
        return cls(arrays.arrays, arrays.stacks) if isinstance(arrays, cls) else cls(arrays)

    def simplest(self) -> Any:
        """Returns a plain dict if nothing is stacked, and otherwise itself."""
        return self if self.stacks else self.arrays

    def stack_of(self, name: str) -> Stack | None:
        return self._stack_of.get(name)

    def stored_name(self, name: str) -> str:
        """Returns the key in `arrays` of the array that holds a name's rows."""
        return self._stack_of[name].name if name in self._stack_of else name

    def restacked(self, stacks: Iterable[Stack]) -> "Stacked":
        """Returns the same values in other stacks. It copies the tables unless those are equal."""
        other = Stacked({}, stacks)
        if other.stacks == self.stacks:
            return self
        for stack in other.stacks:
            first = self[stack.name]
            other.arrays[stack.name] = jnp.zeros((stack.rows, *first.shape[1:]), first.dtype)
        other.update(self)
        return other

    def __getitem__(self, name: str) -> Any:
        stack = self.stack_of(name)
        return stack.table(self.arrays[stack.name], name) if stack else self.arrays[name]

    def __setitem__(self, name: str, value: Any) -> None:
        if stack := self.stack_of(name):
            positions = stack.locate(jnp.arange(stack.size(name)), stack.starts[name])
            name, value = stack.name, jnp.asarray(self.arrays[stack.name]).at[positions].set(value)
        self.arrays[name] = value

    def update(self, other: Mapping[str, Any]) -> None:
        for name, value in other.items():
            self[name] = value

    def copy(self) -> "Stacked":
        return Stacked.of(self)

    def __or__(self, other: Mapping[str, Any]) -> "Stacked":
        (merged := self.copy()).update(other)
        return merged

    def __ror__(self, other: Mapping[str, Any]) -> dict[str, Any]:
        return {**other, **self}

    def __contains__(self, name: object) -> bool:
        return name in self._stack_of or name in self.arrays

    def __iter__(self) -> Iterator[str]:
        return iter(sorted({*self.arrays, *self._stack_of}))

    def __len__(self) -> int:
        return len({*self.arrays, *self._stack_of})

    def __repr__(self) -> str:
        return f"Stacked({list(self)})"

    def tree_flatten_with_keys(self) -> tuple[list[Any], Any]:
        names = tuple(sorted(self.arrays))
        return [(jax.tree_util.DictKey(n), self.arrays[n]) for n in names], (names, self.stacks)

    @classmethod
    def tree_unflatten(cls, static: Any, arrays: Iterable[Any]) -> "Stacked":
        names, stacks = static
        return cls(dict(zip(names, arrays, strict=True)), stacks)


@jax.jit
def all_finite(arrays: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
    """Says whether each array of a `Stacked` or a plain dict is free of NaN and infinity."""
    stored = Stacked.of(arrays)
    values = stored.arrays | {
        name: stack.by_shard(stored.arrays[stack.name], name)
        for stack in stored.stacks
        for name in stack.names
    }
    # A sum needs no temporary array, and overflows only if the values are as good as infinite.
    return {name: jnp.isfinite(value.sum()) for name, value in values.items()}
