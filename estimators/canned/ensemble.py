"""An ensemble of small networks, which is what `estimators init` trains on a table."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from estimators import models
from estimators.canned.base import CannedEstimator, checked_columns, with_params
from estimators.errors import check_count
from estimators.estimator import Path
from estimators.feature_column import Column
from estimators.heads import EstimatorSpec, Head, ModeKeys
from estimators.layers.inputs import input_layer
from estimators.registry import register
from estimators.step.run_config import RunConfig
from estimators.tables.variables import hashed_bits


def ensemble_model_fn(features: Any, labels: Any, mode: ModeKeys, params: Any) -> EstimatorSpec:
    """Several networks over one input layer. Each is trained alone, and their logits are averaged.

    It is the packed ensemble of Gorishniy et al., 2025, "TabM: Advancing Tabular Deep Learning
    with Parameter-Efficient Ensembling". Each variable has a first axis for the members.
    """
    columns, head, members = models.require(params, "feature_columns", "head", "members")
    activate = models.activation(params["activation_fn"])
    x = input_layer(features, columns)
    x = jnp.broadcast_to(x, (members, *x.shape))
    for i, units in enumerate(params["hidden_units"]):
        x = activate(_Dense(units, name=f"dnn/hiddenlayer_{i}")(x))
        if params["dropout"] and mode == ModeKeys.TRAIN:
            x = Dropout(params["dropout"], name=f"dnn/hiddenlayer_{i}/dropout")(x)
    logits = _Dense(head.logits_dimension, name="dnn/logits")(x)
    spec = head.create_estimator_spec(features, mode, logits.mean(axis=0), labels)
    if mode != ModeKeys.TRAIN:
        return spec
    losses = jax.vmap(lambda own: head.create_estimator_spec(features, mode, own, labels).loss)
    return EstimatorSpec(mode, spec.predictions, losses(logits).mean(), head=head)


class _Dense(nn.Module):
    """Applies each member's own dense layer to `[members, batch, inputs]`."""

    units: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        members, _, inputs = x.shape

        def uniform(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
            return (_bits(key, shape).astype(jnp.float32) / 2.0**31 - 1) / inputs**0.5

        kernel = self.param("kernel", uniform, (members, inputs, self.units))
        bias = self.param("bias", uniform, (members, 1, self.units))
        return x @ kernel + bias


class Dropout(nn.Module):
    """Drops a share of its input. It is for training alone."""

    rate: float

    def __call__(self, x: jax.Array) -> jax.Array:
        kept = _bits(self.make_rng(), x.shape) >= jnp.uint32(self.rate * 2**32)
        return jnp.where(kept, x / (1 - self.rate), 0)


def _bits(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """On a CPU, `jax.random` takes longer than a small layer does, and seconds to compile."""
    rows = jnp.arange(math.prod(shape[:-1]), dtype=jnp.uint32)
    return hashed_bits(key, rows, shape[-1]).reshape(shape)


@register("model")
class EnsembleEstimator(CannedEstimator):
    """Several networks that share their columns, and whose logits are averaged.

    Arguments that are not described are those of `DNNEstimator`, and `options` go to `Estimator`.

    Args:
        hidden_units: The layers of each network.
        members: How many networks there are.
    """

    model_fn = staticmethod(ensemble_model_fn)

    def __init__(
        self,
        head: Head,
        hidden_units: Sequence[int],
        feature_columns: Iterable[Column],
        *,
        members: int = 8,
        model_dir: Path | None = None,
        optimizer: Any = None,
        activation_fn: models.Activation = "relu",
        dropout: float | None = None,
        config: RunConfig | None = None,
        **options: Any,
    ) -> None:
        feature_columns = checked_columns(feature_columns)
        members = check_count("members", members)
        super().__init__(**with_params(locals()))
