"""A network with residual connections."""

from collections.abc import Iterable, Mapping
from typing import Any

import estimators as es
import flax.linen as nn
from estimators.feature_column import Column
from estimators.plugins import CannedEstimator, register


@register("model")
class ResidualEstimator(CannedEstimator):
    """Projects dense columns to `units`, and adds to that the result of each of `blocks` layers."""

    def __init__(
        self,
        head: es.Head,
        feature_columns: Iterable[Column],
        units: int = 64,
        blocks: int = 2,
        **options: Any,
    ) -> None:
        params = {"feature_columns": list(feature_columns), "units": units, "blocks": blocks}
        super().__init__(head, params, **options)

    @staticmethod
    def model_fn(features: Any, labels: Any, mode: str, params: Mapping[str, Any]) -> Any:
        x = es.input_layer(features, params["feature_columns"])
        x = nn.Dense(params["units"], name="projection")(x)
        for block in range(params["blocks"]):
            x += nn.Dense(params["units"], name=f"block_{block}")(nn.relu(x))
        logits = nn.Dense(params["head"].logits_dimension, name="logits")(x)
        return params["head"].create_estimator_spec(features, mode, logits, labels)
