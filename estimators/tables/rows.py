"""Reads and writes rows of an array by position, in plain JAX."""

from typing import Any

import jax
import jax.numpy as jnp

from estimators.encoding.batch import Layout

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
