"""Keeps a moving average of the variables in their place, while training moves ahead of it.

So all that reads the variables gets the average. A slot holds how far ahead training is.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

_WARM_UP = 8
"""Early on, the average spans about this fraction, inverted, of the steps so far."""


class AverageState(NamedTuple):
    steps_averaged: jax.Array
    lead: dict[str, jax.Array]
    inner_state: optax.OptState


def averaged(
    optimizer: optax.GradientTransformationExtraArgs, names: Collection[str], steps: int
) -> optax.GradientTransformationExtraArgs:
    """Makes the named variables of a flat dict an average over about the last `steps` steps.

    Gradients must be taken at `ahead(variables, state)`.
    """

    def init(params: Any) -> AverageState:
        lead = {name: jnp.zeros_like(params[name]) for name in names}
        return AverageState(jnp.zeros([], jnp.int32), lead, optimizer.init(params))

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        updates, inner = optimizer.update(updates, state.inner_state, ahead(params, state), **extra)
        share = jnp.maximum(1 / steps, _WARM_UP / (_WARM_UP + state.steps_averaged.astype("f")))
        gaps = {name: lead + updates[name] for name, lead in state.lead.items()}
        moves = {name: gap * share.astype(gap.dtype) for name, gap in gaps.items()}
        lead = {name: gap - moves[name] for name, gap in gaps.items()}
        return updates | moves, AverageState(
            optax.safe_increment(state.steps_averaged), lead, inner
        )

    return optax.GradientTransformationExtraArgs(init, update)


def ahead(variables: Mapping[str, Any], state: optax.OptState) -> dict[str, Any]:
    """Returns the values that training has reached, whether or not it averages them."""
    leads = state.lead if isinstance(state, AverageState) else {}
    return {**variables, **{name: variables[name] + lead for name, lead in leads.items()}}
