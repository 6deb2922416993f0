"""Gives a model its embeddings one by one, though they are looked up together."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from estimators.encoding.column import Column
from estimators.errors import ConfigError
from estimators.feature_column.dense import EmbeddingColumn
from estimators.layers.inputs import input_layer


def partition(columns: Iterable[Column]) -> tuple[list[EmbeddingColumn], list[Column]]:
    """Returns the embedding columns, and the others."""
    listed = list(dict.fromkeys(columns))
    embeddings = [column for column in listed if isinstance(column, EmbeddingColumn)]
    return embeddings, [column for column in listed if column not in embeddings]


def common_dimension(embeddings: Sequence[EmbeddingColumn]) -> int:
    by_dimension = {column.dimension: column.name for column in embeddings}
    if len(by_dimension) != 1:
        found = ", ".join(f"{name!r} has {size}" for size, name in by_dimension.items())
        raise ConfigError(
            "This model takes dot products of embeddings, so `feature_columns` needs embedding "
            f"columns that all have one `dimension`, but {found or 'it has none'}."
        )
    return embeddings[0].dimension


def stacked(features: Any, embeddings: Sequence[EmbeddingColumn]) -> jax.Array:
    """Returns `[batch, columns, dimension]`, in order of name."""
    dimension = common_dimension(embeddings)
    x = input_layer(features, embeddings)
    return x.reshape(x.shape[0], len(embeddings), dimension)


def by_column(x: jax.Array, embeddings: Iterable[EmbeddingColumn]) -> dict[Column, jax.Array]:
    """Cuts the last axis of an input layer's result into each column's part."""
    ordered = sorted(set(embeddings), key=lambda column: column.name)
    ends = list(itertools.accumulate(column.dimension for column in ordered))
    return dict(zip(ordered, jnp.split(x, ends[:-1], axis=-1), strict=True))
