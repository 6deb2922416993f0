"""A mixture of experts for several labels."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp

from estimators.heads import EstimatorSpec, ModeKeys, MultiHead
from estimators.layers.inputs import input_layer
from estimators.models.parts import Params, dense, hidden_layers, require
from estimators.registry import register


@register("model")
def mmoe_model_fn(features: Any, labels: Any, mode: ModeKeys, params: Params) -> EstimatorSpec:
    """Shared experts, which each head mixes by a softmax gate and passes to its own tower.

    Ma et al., 2018, "Modeling Task Relationships in Multi-task Learning with Multi-gate
    Mixture-of-Experts".

    `params` holds those of `dnn_model_fn`, whose `hidden_units` are a tower's, and `num_experts`
    and `expert_units`.
    """
    columns, head = require(params, "feature_columns", "head")
    count, units = require(params, "num_experts", "expert_units")
    x, expert = input_layer(features, columns), {**params, "hidden_units": units}
    experts = jnp.stack([hidden_layers(x, mode, expert, f"expert_{i}") for i in range(count)], 1)
    logits = []
    for task in head.heads if isinstance(head, MultiHead) else [head]:
        name = f"tasks/{task.name or 'label'}"
        gate = nn.softmax(nn.Dense(count, use_bias=False, name=f"{name}/gate")(x))
        tower = hidden_layers(jnp.einsum("be,beu->bu", gate, experts), mode, params, name)
        logits.append(dense(tower, task.logits_dimension, f"{name}/logits"))
    return head.create_estimator_spec(features, mode, jnp.concatenate(logits, axis=1), labels)
