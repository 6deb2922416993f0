"""A head that predicts quantiles of a number, and so a range that it is likely to lie in."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from estimators import ConfigError, metrics
from estimators.plugins import SingleHead, register


@register("head")
@dataclasses.dataclass(frozen=True)
class QuantileHead(SingleHead):
    """One logit for each of `quantiles`, by the pinball loss. `predictions` is the middle one."""

    quantiles: Sequence[float] = (0.1, 0.5, 0.9)
    weight_column: Any = None
    name: str | None = None
    metrics: Sequence[Any] | None = None

    label_width = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        # A config gives a list, and a head must be hashable.
        object.__setattr__(self, "quantiles", tuple(sorted(self.quantiles)))
        if not self.quantiles or not 0 < self.quantiles[0] <= self.quantiles[-1] < 1:
            message = f"QuantileHead: `quantiles` must lie between 0 and 1, not {self.quantiles}."
            raise ConfigError(message, argument="quantiles")

    @property
    def logits_dimension(self) -> int:
        return len(self.quantiles)

    def predictions(self, logits: jax.Array) -> dict[str, jax.Array]:
        return {"quantiles": logits, "predictions": logits[:, len(self.quantiles) // 2, None]}

    def losses(self, labels: jax.Array, logits: jax.Array) -> jax.Array:
        errors = labels - logits
        levels = jnp.array([self.quantiles])
        return jnp.maximum(levels * errors, (levels - 1) * errors).mean(axis=1)

    def default_metrics(self, labels: jax.Array, predictions: Any, weights: Any) -> dict[str, Any]:
        found = predictions["quantiles"]
        inside = (found[:, :1] <= labels) & (labels <= found[:, -1:])
        return {"coverage": metrics.mean(inside, weights)}
