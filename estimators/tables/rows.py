"""Finds, reads and writes the rows of an array by position, in plain JAX."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from estimators.encoding.batch import NO_ROW, Layout

jax.tree_util.register_static(Layout)


def take(table: Any, positions: Any) -> jax.Array:
    """Returns `table[positions]`, with zeros where a position is negative or past the end."""
    at = jnp.asarray(table).at[positions]
    return at.get(mode="fill", fill_value=0, wrap_negative_indices=False)


def put(table: jax.Array, positions: Any, rows: jax.Array) -> jax.Array:
    """Returns the table with `rows` at distinct `positions`, skipping those outside the table."""
    # Skipped positions are made distinct too, so that XLA can be told that no two writes collide.
    inside = (positions >= 0) & (positions < len(table))
    positions = jnp.where(inside, positions, -1 - jnp.arange(len(positions), dtype=jnp.int32))
    return table.at[positions].set(
        rows.astype(table.dtype), mode="drop", unique_indices=True, wrap_negative_indices=False
    )


def pad_rows(array: Any, size: int, value: float = 0) -> jax.Array:
    """Returns the array with `value` in further rows, up to `size` rows in all."""
    padding = [(0, size - len(array))] + [(0, 0)] * (array.ndim - 1)
    return jnp.pad(array, padding, constant_values=value)


class Distinct(NamedTuple):
    """Some ids, sorted into runs of equal ones.

    Attributes:
        ids: The distinct ids in rising order, and then `NO_ROW`.
        order: The place of each id before it was sorted.
        runs: The place in `ids` of each sorted id; past the end for `NO_ROW`.

    Example:
        >>> distinct = Distinct.among(jnp.array([7, NO_ROW, 2, 7]), capacity=2)
        >>> distinct.ids.tolist(), distinct.sum(jnp.array([1, 10, 100, 1000])).tolist()
        ([2, 7], [100, 1001])
    """

    ids: jax.Array
    order: jax.Array
    runs: jax.Array

    @classmethod
    def among(cls, ids: jax.Array, capacity: int) -> "Distinct":
        """Sorts flat ids, of which at most `capacity` can be distinct."""
        ids, order = jax.lax.sort_key_val(ids, jnp.arange(len(ids), dtype=jnp.int32))
        begins = _changes(ids) & (ids != NO_ROW)
        runs = jnp.where(ids == NO_ROW, capacity, jnp.cumsum(begins, dtype=jnp.int32) - 1)
        distinct = put(jnp.full(capacity, NO_ROW, jnp.int32), jnp.where(begins, runs, -1), ids)
        return cls(distinct, order, runs)

    def sum(self, values: jax.Array) -> jax.Array:
        """Adds up a value for each of the given ids, by distinct id."""
        in_order = values.at[self.order].get(mode="promise_in_bounds", unique_indices=True)
        return jax.ops.segment_sum(in_order, self.runs, len(self.ids), indices_are_sorted=True)

    def places(self) -> jax.Array:
        """Returns the place in `ids` of each of the given ids."""
        return put(self.runs, self.order, self.runs)

    def firsts(self) -> jax.Array:
        """Flags the first of the given ids that has each value."""
        firsts = _changes(self.runs) & (self.runs < len(self.ids))
        return put(firsts, self.order, firsts)


def _changes(values: jax.Array) -> jax.Array:
    return values != jnp.pad(values[:-1], (1, 0), constant_values=-1)
