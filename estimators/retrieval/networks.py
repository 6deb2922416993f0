"""The `model_fn`s of two towers and of SASRec, and the sampled softmax that trains both.

With `params["tower"]`, either runs only its `"query"` or its `"item"` tower, and gives a `vector`.
"""

import math
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from estimators import models
from estimators.canned.ensemble import Dropout
from estimators.heads import EstimatorSpec, ModeKeys
from estimators.layers.inputs import input_layer, sequence_input_layer
from estimators.retrieval.batches import Labels
from estimators.tables.rows import pad_rows

Params = Mapping[str, Any]
VECTOR = "vector"
_NEVER = -1e9


def two_tower_model_fn(features: Any, labels: Any, mode: ModeKeys, params: Params) -> EstimatorSpec:
    """Yi et al., 2019, "Sampling-Bias-Corrected Neural Modeling for Large Corpus Item
    Recommendations"."""

    def tower(name: str) -> jax.Array:
        x = input_layer(features, params[f"{name}_columns"])
        x = _dropout(x, mode, params, f"{name}/dropout")
        x = models.hidden_layers(x, mode, params, name)
        return _output(models.dense(x, params["dimension"], f"{name}/output"), name, params)

    if "tower" in params:
        return EstimatorSpec(mode, {VECTOR: tower(params["tower"])})
    queries = tower("query")
    items = tower("item")
    if mode == ModeKeys.PREDICT:
        score = (queries * items).sum(axis=1)
        return EstimatorSpec(mode, {"score": score, "query_vector": queries, "item_vector": items})
    rows = Labels(**labels)
    size = len(items) - params["negatives"]
    loss = sampled_softmax(queries[:size], items, rows, rows.position[:size] >= 0)
    return EstimatorSpec(mode, loss=loss)


def sasrec_model_fn(features: Any, labels: Any, mode: ModeKeys, params: Params) -> EstimatorSpec:
    """Kang and McAuley, 2018, "Self-Attentive Sequential Recommendation".

    In training a row is one event, and in prediction it is a whole history. Attention learns a
    bias for each distance, in place of a vector for each position, so that histories can lie end
    to end.
    """
    if params.get("tower") == "item":
        items = input_layer(features, params["item_columns"])
        return EstimatorSpec(mode, {VECTOR: _output(items, "item", params)})
    x, lengths = sequence_input_layer(features, params["query_columns"])
    if mode == ModeKeys.PREDICT:
        steps = jax.core.min_dim(x.shape[1], params["max_length"])
        places = lengths[:, None] - steps + jnp.arange(steps)[None]
        latest = jnp.take_along_axis(x, places.clip(0)[..., None], axis=1)
        latest = jnp.where(places[..., None] >= 0, latest, 0)
        position = jnp.minimum(places, jnp.arange(steps)[None])
        return EstimatorSpec(mode, {VECTOR: _transformer(latest, position, mode, params)[:, -1]})

    rows = Labels(**labels)
    items = x[:, 0]
    size = len(items) - params["negatives"]
    steps = min(params["max_length"], size)
    padded = math.ceil(size / steps) * steps
    x = pad_rows(items[:size], padded).reshape(-1, steps, items.shape[1])
    position = pad_rows(rows.position[:size], padded).reshape(-1, steps)
    outputs = _transformer(x, position, mode, params).reshape(padded, -1)
    queries = jnp.roll(outputs[:size], 1, axis=0)
    loss = sampled_softmax(queries, _output(items, "item", params), rows, rows.position[:size] > 0)
    return EstimatorSpec(mode, loss=loss)


def sampled_softmax(
    queries: jax.Array, items: jax.Array, rows: Labels, counted: jax.Array
) -> jax.Array:
    """Returns the mean loss of telling each query's item from mixed negatives.

    Those are the uniform ones, and at most as many of the batch's own items. Each logit is lowered
    by the log of how often its item is expected among them, or else popular items would be
    punished for being drawn often (Yang et al., 2020, "Mixed Negative Sampling for Learning
    Two-tower Neural Networks in Recommendations").

    Args:
        queries: `[size, width]`.
        items: The item of each query, followed by the uniform negatives.
        rows: What is known of each of `items`.
        counted: Whether each query is one to learn from.
    """
    size = len(queries)
    uniform = len(items) - size
    in_batch = slice(0, size, math.ceil(size / uniform))

    def of_negatives(own: jax.Array) -> jax.Array:
        return jnp.concatenate([own[in_batch], own[size:]])

    expected = counted[in_batch].sum() * rows.share + uniform * rows.mean_share
    logits = queries @ of_negatives(items).T - jnp.log(of_negatives(expected))[None]
    # A query's own item counts once however often it is drawn, so its chance to be drawn matters.
    positives = (queries * items[:size]).sum(axis=1) - jnp.log(-jnp.expm1(-expected[:size]))

    # An item is no negative if it is the query's own, or if it is here because its user chose it.
    drawn = of_negatives(jnp.pad(counted, (0, uniform), constant_values=True))
    chosen_by = of_negatives(jnp.pad(rows.user[:size], (0, uniform), constant_values=-1))
    hits = rows.item[:size, None] == of_negatives(rows.item)[None]
    hits |= rows.user[:size, None] == chosen_by[None]
    logits = jnp.where(drawn[None] & ~hits, logits, _NEVER)
    losses = jax.nn.softplus(jax.nn.logsumexp(logits, axis=1) - positives)
    return jnp.where(counted, losses, 0).sum() / counted.sum()


def _transformer(x: jax.Array, position: jax.Array, mode: ModeKeys, params: Params) -> jax.Array:
    """Returns queries for `[rows, steps, width]`. To predict, it computes only the last step's.

    `position` says how many steps each one may look back. In training the rows are one long run,
    so that may lead into the row before.
    """
    width = x.shape[-1]
    x = _dropout(nn.LayerNorm(name="input/norm")(x), mode, params, "input/dropout")
    for i in range(params["blocks"]):
        name = f"block_{i}"
        context = nn.LayerNorm(name=f"{name}/attention/norm")(x)
        if mode == ModeKeys.PREDICT and i == params["blocks"] - 1:
            x = x[:, -1:]
            position = position[:, -1:]
        attended = _attention(context, position, mode, params, f"{name}/attention")
        x += _dropout(attended, mode, params, f"{name}/attention/dropout")
        hidden = models.dense(nn.LayerNorm(name=f"{name}/norm")(x), width, f"{name}/hidden")
        hidden = models.dense(jax.nn.relu(hidden), width, f"{name}/output")
        x += _dropout(hidden, mode, params, f"{name}/dropout")
    return _output(nn.LayerNorm(name="output/norm")(x), "query", params)


def _attention(
    x: jax.Array, position: jax.Array, mode: ModeKeys, params: Params, name: str
) -> jax.Array:
    """Returns causal self-attention for the last steps, as many as `position` has."""
    rows, steps = position.shape
    width = x.shape[-1]
    heads = params["heads"]

    def by_head(x: jax.Array, part: str) -> jax.Array:
        return models.dense(x, width, f"{name}/{part}").reshape(rows, -1, heads, width // heads)

    queries = by_head(x[:, x.shape[1] - steps :], "query")
    keys = by_head(x, "key")
    values = by_head(x, "value")
    if mode != ModeKeys.PREDICT:
        keys = jnp.concatenate([jnp.roll(keys, 1, axis=0), keys], axis=1)
        values = jnp.concatenate([jnp.roll(values, 1, axis=0), values], axis=1)
    reach = keys.shape[1]
    distance = reach - steps + jnp.arange(steps)[:, None] - jnp.arange(reach)[None]
    bias = _DistanceBias(heads, params["max_length"], name=f"{name}/distance")(distance)
    logits = jnp.einsum("rqhd,rkhd->rhqk", queries, keys) / math.sqrt(width // heads) + bias[None]
    visible = (distance[None] >= 0) & (distance[None] <= position[..., None])
    weights = jax.nn.softmax(jnp.where(visible[:, None], logits.astype(jnp.float32), _NEVER))
    attended = jnp.einsum("rhqk,rkhd->rqhd", weights.astype(x.dtype), values)
    return models.dense(attended.reshape(rows, steps, width), width, f"{name}/output")


class _DistanceBias(nn.Module):
    """What each head adds to its attention at each distance. At first it favours recent events."""

    heads: int
    length: int

    @nn.compact
    def __call__(self, distance: jax.Array) -> jax.Array:
        def falling(_: jax.Array) -> jax.Array:
            return jnp.tile(-0.5 * jnp.log1p(jnp.arange(self.length))[None], (self.heads, 1))

        return self.param("bias", falling)[:, distance.clip(0, self.length - 1)]


def _output(x: jax.Array, tower: str, params: Params) -> jax.Array:
    """Scales a tower's vectors, so that an inner product is a cosine over the temperature."""
    x = x.astype(jnp.float32)
    if params["temperature"] is None:
        return x
    x *= jax.lax.rsqrt(jnp.square(x).sum(axis=-1, keepdims=True) + 1e-12)
    return x / params["temperature"] if tower == "query" else x


def _dropout(x: jax.Array, mode: ModeKeys, params: Params, name: str) -> jax.Array:
    drops = params["dropout"] and mode == ModeKeys.TRAIN
    return Dropout(params["dropout"], name=name)(x) if drops else x
