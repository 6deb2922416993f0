"""Attention over a history."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from estimators.encoding.column import Column
from estimators.errors import ConfigError
from estimators.feature_column.dense import EmbeddingColumn
from estimators.heads import EstimatorSpec, ModeKeys
from estimators.layers.inputs import input_layer, sequence_input_layer
from estimators.models.embeddings import by_column, partition
from estimators.models.parts import Params, dense, hidden_layers, require
from estimators.registry import register


@register("model")
def din_model_fn(features: Any, labels: Any, mode: ModeKeys, params: Params) -> EstimatorSpec:
    """A network over a candidate and the sum of a history, each step weighed against the candidate.

    Zhou et al., 2018, "Deep Interest Network for Click-Through Rate Prediction". As there, the
    weights need not add up to 1. A weight comes from the step, the candidate and their
    element-wise product, through `activation_fn` in place of the paper's Dice.

    `params` holds those of `dnn_model_fn`, and `candidate_columns`, `history_columns` and
    `attention_units`.
    """
    columns, head = require(params, "feature_columns", "head")
    candidates, histories = require(params, "candidate_columns", "history_columns")
    check_pairs(candidates, histories)
    embeddings, others = partition([*candidates, *columns])
    embedded = input_layer(features, embeddings)
    candidate = _in_order(embedded, embeddings, candidates)
    # Steps past a history's end are zeros, and add nothing whatever their weight.
    history = _in_order(sequence_input_layer(features, histories)[0], histories, histories)
    interest = (_weights(history, candidate, mode, params) * history).sum(axis=1)
    x = [interest, embedded, *([input_layer(features, others)] if others else [])]
    hidden = hidden_layers(jnp.concatenate(x, axis=1), mode, params)
    logits = dense(hidden, head.logits_dimension, "dnn/logits")
    return head.create_estimator_spec(features, mode, logits, labels)


def check_pairs(candidates: Sequence[Column], histories: Sequence[Column]) -> None:
    if len(candidates) != len(histories):
        raise ConfigError(
            "`candidate_columns` and `history_columns` pair up in order, but have "
            f"{len(candidates)} and {len(histories)} columns."
        )
    for candidate, history in zip(candidates, histories, strict=True):
        if not (
            isinstance(candidate, EmbeddingColumn)
            and isinstance(history, EmbeddingColumn)
            and candidate.dimension == history.dimension
            and history.is_sequence
            and not candidate.is_sequence
        ):
            raise ConfigError(
                f"The candidate {candidate.name!r} and its history {history.name!r} must be "
                "embedding columns of one `dimension`, and only the history a `sequence_...` "
                "column. `shared_embeddings` makes such a pair."
            )


def _in_order(x: jax.Array, embeddings: Sequence[Any], wanted: Sequence[Column]) -> jax.Array:
    parts = by_column(x, embeddings)
    return jnp.concatenate([parts[column] for column in wanted], axis=-1)


def _weights(history: jax.Array, candidate: jax.Array, mode: ModeKeys, params: Params) -> jax.Array:
    """Returns `[batch, steps, 1]`. It has no batch norm, which would count the padding."""
    (units,) = require(params, "attention_units")
    candidate = jnp.broadcast_to(candidate[:, None], history.shape)
    x = jnp.concatenate([history, candidate, history * candidate], axis=2)
    network = {"hidden_units": units, "activation_fn": params.get("activation_fn", "relu")}
    return dense(hidden_layers(x, mode, network, "attention"), 1, "attention/weight")
