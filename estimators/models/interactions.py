"""Models that multiply features with each other."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np

from estimators.heads import EstimatorSpec, ModeKeys
from estimators.layers.inputs import input_layer, linear_model
from estimators.models.embeddings import partition, stacked
from estimators.models.parts import Params, dense, hidden_layers, require
from estimators.registry import register


@register("model")
def deepfm_model_fn(features: Any, labels: Any, mode: ModeKeys, params: Params) -> EstimatorSpec:
    """A linear model, plus the dot product of each pair of embeddings, plus a network over them.

    Guo et al., 2017, "DeepFM: A Factorization-Machine based Neural Network for CTR Prediction".
    The paper has one logit. With several, each weighs the coordinates of the products its own way.

    `params` holds those of `dnn_model_fn`, and `linear_feature_columns`.
    """
    columns, wide, head = require(params, "feature_columns", "linear_feature_columns", "head")
    (embeddings, others), units = partition(columns), head.logits_dimension
    vectors = stacked(features, embeddings)
    # The sum over all pairs, in linear time. Half precision would lose it in the subtraction.
    precise = vectors.astype(jnp.float32)
    pairs = (precise.sum(axis=1) ** 2 - (precise**2).sum(axis=1)) / 2
    if units == 1:
        logits = pairs.sum(axis=1, keepdims=True)
    else:
        logits = nn.Dense(units, use_bias=False, name="fm")(pairs)
    if wide:
        logits += linear_model(features, wide, units)
    rest = [input_layer(features, others)] if others else []
    x = jnp.concatenate([vectors.reshape(vectors.shape[0], -1), *rest], axis=1)
    logits += dense(hidden_layers(x, mode, params), units, "dnn/logits")
    return head.create_estimator_spec(features, mode, logits, labels)


@register("model")
def dcn_model_fn(features: Any, labels: Any, mode: ModeKeys, params: Params) -> EstimatorSpec:
    """Cross layers, `x = x0 * (x @ W + b) + x`, beside a network or under it.

    Wang et al., 2021, "DCN V2: Improved Deep & Cross Network and Practical Lessons for Web-scale
    Learning to Rank Systems".

    `params` holds those of `dnn_model_fn` and `cross_layers`, and may hold `rank`, which makes `W`
    the product of two thin matrices, and `stacked`, which puts the network on the cross layers.
    """
    columns, head, depth = require(params, "feature_columns", "head", "cross_layers")
    x = x0 = input_layer(features, columns)
    for i in range(depth):
        rank = params.get("rank")
        narrow = nn.Dense(rank, use_bias=False, name=f"cross_{i}/projection")(x) if rank else x
        x = x0 * dense(narrow, x0.shape[1], f"cross_{i}") + x
    if params.get("stacked"):
        x = hidden_layers(x, mode, params)
    else:
        x = jnp.concatenate([x, hidden_layers(x0, mode, params)], axis=1)
    logits = dense(x, head.logits_dimension, "logits")
    return head.create_estimator_spec(features, mode, logits, labels)


@register("model")
def dlrm_model_fn(features: Any, labels: Any, mode: ModeKeys, params: Params) -> EstimatorSpec:
    """A network over the dot products of all embeddings and a summary of the other columns.

    Naumov et al., 2019, "Deep Learning Recommendation Model for Personalization and
    Recommendation Systems".

    `params` holds those of `dnn_model_fn`, and may hold `bottom_units`: the layers that the other
    columns pass before a last one as wide as an embedding.
    """
    columns, head = require(params, "feature_columns", "head")
    embeddings, others = partition(columns)
    vectors, summary = stacked(features, embeddings), []
    if others:
        bottom = {**params, "hidden_units": [*params.get("bottom_units", ()), vectors.shape[2]]}
        summary = [hidden_layers(input_layer(features, others), mode, bottom, "bottom")]
        vectors = jnp.concatenate([summary[0][:, None], vectors], axis=1)
    first, second = np.tril_indices(vectors.shape[1], -1)
    dots = jnp.einsum("bid,bjd->bij", vectors, vectors)[:, first, second]
    x = hidden_layers(jnp.concatenate([*summary, dots], axis=1), mode, params, "top")
    logits = dense(x, head.logits_dimension, "logits")
    return head.create_estimator_spec(features, mode, logits, labels)
