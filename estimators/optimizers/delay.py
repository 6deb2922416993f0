"""Finds optimizers that move a row only at some step after the one that gave it a gradient.

Their arithmetic may well be row by row, as `rprop`'s is. But a sparse step would never make that
later move, so a row that is seldom in a batch would not learn.
"""

from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_STEPS = 12


def delayed_tables(
    tx: Any, shapes: Mapping[str, jax.ShapeDtypeStruct], tables: Collection[str]
) -> list[str]:
    """Runs the optimizer on small tables, in which row `t` has a gradient at step `t` alone.

    A table is delayed if, at some step, an earlier gradient moves its row and the new one does not.
    A row has moved if its update differs from that of the last row, which never has a gradient.
    """

    def trial() -> dict[str, jax.Array]:
        variables = {
            name: jnp.ones(
                (_STEPS + 1, *like.shape[1:]) if name in tables else like.shape, like.dtype
            )
            for name, like in shapes.items()
        }

        def step(state: Any, t: jax.Array) -> tuple[Any, dict[str, jax.Array]]:
            gradients = variables | {n: jnp.zeros_like(variables[n]).at[t].set(1) for n in tables}
            updates, state = tx.update(
                gradients, state, variables, value=1.0, take_multiplier=lambda name: 1.0
            )
            return state, {name: (updates[name] != updates[name][-1:]).any(1) for name in tables}

        return jax.lax.scan(step, tx.init(variables), jnp.arange(_STEPS))[1]

    # A compiled program gives its values even while a caller's function is being traced.
    moved = jax.device_get(jax.jit(trial).lower().compile()())
    return [name for name, by_step in moved.items() if np.any(by_step.any(1) & ~by_step.diagonal())]
