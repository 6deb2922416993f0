"""The values that a train step takes and returns."""

from typing import Any, NamedTuple

import jax


class TrainState(NamedTuple):
    """All that training changes.

    Attributes:
        step: How many steps have been taken.
        variables: A flat mapping, by name. Where ids are routed on the device, several tables may
            be one leaf of it, as a pytree. Indexing by name gives each of them.
        slots: The optimizer's state; `None` in a state that was opened only to predict.
        key: With the step, it decides dropout.
        rate_scale: If set, it multiplies every learning rate.
    """

    step: jax.Array
    variables: Any
    slots: Any
    key: jax.Array
    rate_scale: jax.Array | None = None


class StepInfo(NamedTuple):
    """What a train step reports: the batch's loss before the update."""

    loss: jax.Array
