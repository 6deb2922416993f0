"""Starts some rows of tables afresh, with their slots, at a cost that follows those rows alone."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from estimators.step.steps import Steps, TrainState
from estimators.tables.initial_rows import NeedsWholeTableError, initial_rows
from estimators.tables.variables import Variable

_LEAST_ROWS = 1024


def reset_rows(
    steps: Steps, state: TrainState, key: jax.Array, ids: Mapping[str, np.ndarray]
) -> TrainState | None:
    """Returns `state`, which is donated, with the rows at each table's `ids` as `init` makes them.

    Returns `None`, and changes nothing, unless the initializers and the optimizer of all those
    variables work row by row.
    """
    storage, tables = steps.storage, steps.structure.owned
    if not ids.keys() <= steps.structure.spaces.keys() - steps.updates.dense:
        return None
    padded = {name: _padded(own) for name, own in ids.items() if len(own)}
    try:
        fresh = {name: _initial(tables[name], key, own) for name, own in padded.items()}
    except NeedsWholeTableError:
        return None
    flat = storage.flatten(state.variables, state.slots)
    rows = {s.name: np.zeros((2, *tables[s.name].shape[1:]), np.float32) for s in storage.stacks}
    positions = {}
    for stack in storage.stacks:
        if names := [name for name in stack.names if name in fresh]:
            rows[stack.name] = _padded(np.concatenate([fresh[name] for name in names]))
            located = [stack.locate(padded[name], stack.starts[name]) for name in names]
            positions[stack] = _padded(np.concatenate(located))
    rows |= storage.initial_slots(flat | rows)
    for stack, places in positions.items():
        for name in storage.row_keys.get(stack.name, [stack.name]):
            given = steps.tables.put((places, np.asarray(rows[name])))
            sharding = flat[name].sharding if len(steps.tables.devices) > 1 else None
            flat[name] = _write(sharding, flat[name], *given)
    variables, slots = storage.unflatten(flat)
    return state._replace(variables=variables, slots=slots)


def _padded(rows: np.ndarray) -> np.ndarray:
    """Repeats rows up to a power of two, so that few shapes are compiled."""
    size = max(1 << (len(rows) - 1).bit_length(), _LEAST_ROWS)
    return np.resize(rows, (size, *rows.shape[1:]))


def _initial(table: Variable, key: jax.Array, ids: np.ndarray) -> np.ndarray:
    initial = initial_rows(table.initializer, table.shape, key.dtype)
    given = [vectors[ids] for vectors in getattr(initial, "tables", ())]
    return np.asarray(_call(initial, table.own_key(key), ids.astype(np.uint32), given))


@functools.partial(jax.jit, static_argnums=0)
def _call(function: Any, *arguments: Any) -> jax.Array:
    return function(*arguments)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _write(sharding: Any, array: jax.Array, places: jax.Array, rows: jax.Array) -> jax.Array:
    written = array.at[places].set(rows)
    return written if sharding is None else jax.lax.with_sharding_constraint(written, sharding)
