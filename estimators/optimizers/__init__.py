"""The optimizers that optax lacks for embedding tables, as plain transformations.

The package also builds the chain that a train step runs, and proves from an optimizer's traced
update whether it can be applied to just the rows of a batch.
"""

from estimators.optimizers.adagrad import ftrl, proximal_adagrad, rowwise_adagrad
from estimators.optimizers.by_variable import per_variable, with_lr_multipliers
from estimators.optimizers.gradients import (
    add_l2,
    clip_gradients,
    dynamic_loss_scale,
    scale_gradients,
)
from estimators.optimizers.tensorflow import tensorflow_optimizer

__all__ = [
    "add_l2",
    "clip_gradients",
    "dynamic_loss_scale",
    "ftrl",
    "per_variable",
    "proximal_adagrad",
    "rowwise_adagrad",
    "scale_gradients",
    "tensorflow_optimizer",
    "with_lr_multipliers",
]
