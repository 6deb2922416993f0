"""Gives batches of predictions the form that the caller asked for."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from estimators.errors import ConfigError, suggest

Predictions = dict[Any, np.ndarray]


def select(predictions: Predictions, keys: Sequence[Any] | None) -> Predictions:
    """Returns the predictions that were asked for, with a warning if the logits are NaN."""
    logits = predictions.get("logits")
    if logits is not None and np.isnan(logits).any():
        warnings.warn(
            "Some logits are NaN, so their classes mean nothing. Look for NaN or infinity among "
            "the features.",
            stacklevel=2,
        )
    for key in keys or ():
        if key not in predictions:
            raise ConfigError(f"There is no prediction {key!r}. {suggest(key, predictions)}")
    return predictions if keys is None else {key: predictions[key] for key in keys}


def with_kept(predictions: Predictions, kept: Mapping[str, np.ndarray]) -> Predictions:
    if clash := [key for key in kept if key in predictions]:
        raise ConfigError(f"The kept field {clash[0]!r} has the name of a prediction. Rename it.")
    return {**kept, **predictions}


def examples(batches: Iterator[Predictions]) -> Iterator[dict[Any, Any]]:
    for batch in batches:
        for values in zip(*batch.values(), strict=True):
            yield dict(zip(batch, values, strict=True))


def as_list(keys: Any) -> list[Any]:
    """Returns an argument that takes a key, several keys or `None` as a list."""
    return [] if keys is None else [keys] if isinstance(keys, str) else list(keys)
