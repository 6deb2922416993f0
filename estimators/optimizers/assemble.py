"""Builds the chain that a train step runs, around the user's optimizer."""

from collections.abc import Mapping
from typing import Any

import optax

from estimators.errors import ConfigError
from estimators.optimizers import trees
from estimators.optimizers.by_variable import frozen_variables, with_lr_multipliers
from estimators.optimizers.checks import as_transformation
from estimators.optimizers.gradients import (
    LossScaled,
    clip_gradients,
    current_scale,
    dynamic_loss_scale,
    scale_gradients,
)


def assemble(
    optimizer: optax.GradientTransformation,
    *,
    lr_multipliers: Mapping[str, optax.ScalarOrSchedule] | None = None,
    gradient_multipliers: Mapping[str, float] | None = None,
    clip_norm: float | None = None,
    loss_scaling: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Chains unscaling, gradient multipliers, clipping, `optimizer` and rate multipliers.

    A variable whose rate multiplier is the constant 0 may be absent from the variables. If
    `optimizer` comes from `dynamic_loss_scale`, its scaling moves to the outside, whatever
    `loss_scaling` says. `update` takes the extra arguments `value` (the loss) and `rate_scale`.
    """
    if isinstance(optimizer, LossScaled):
        wrap = optimizer.wrap
        optimizer = optimizer.inner
    else:
        wrap = dynamic_loss_scale if loss_scaling else as_transformation
    inner = as_transformation(optimizer)
    clipping = [] if clip_norm is None else [clip_gradients(clip_norm)]
    frozen = frozen_variables(lr_multipliers or {})

    def chain_for(variables: Any) -> optax.GradientTransformationExtraArgs:
        absent = frozen - set(trees.names(variables))
        rates, gradients = (
            {name: m for name, m in (multipliers or {}).items() if name not in absent}
            for multipliers in (lr_multipliers, gradient_multipliers)
        )
        return with_lr_multipliers(optax.chain(scale_gradients(gradients), *clipping, inner), rates)

    def init(params: Any) -> optax.OptState:
        state = chain_for(params).init(params)
        if current_scale(state) is not None:
            raise ConfigError(
                "`dynamic_loss_scale` must be the outermost part of an optimizer, but is inside "
                "another transformation. Move clipping, `MultiSteps` and the rest inside it."
            )
        return state

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        return chain_for(updates).update(updates, state, params, **extra)

    chain_for({})  # Checks the multipliers now, not at the first step.
    return wrap(optax.GradientTransformationExtraArgs(init, update))
