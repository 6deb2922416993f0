"""A metric for labels whose sizes differ widely."""

from typing import Any

import jax.numpy as jnp
from estimators import metrics
from estimators.plugins import register


@register("metric")
def relative_error(labels: Any, predictions: Any, weights: Any = None) -> metrics.Metric:
    """Returns the mean of `|label - prediction| / |label|`. A label below 1 counts as 1."""
    return metrics.mean(abs(labels - predictions) / jnp.maximum(abs(labels), 1), weights)
