"""Feed-forward networks."""

from collections.abc import Iterable, Sequence
from typing import Any

from estimators import models
from estimators.canned.base import CannedEstimator, checked_columns, with_head, with_params
from estimators.checkpoint import WarmStartSource
from estimators.estimator import Path
from estimators.feature_column import Column
from estimators.heads import Head
from estimators.models.parts import Activation
from estimators.registry import register
from estimators.step.run_config import RunConfig


@register("model")
class DNNEstimator(CannedEstimator):
    """A feed-forward network over dense columns, under any head. `options` go to `Estimator`."""

    model_fn = staticmethod(models.dnn_model_fn)

    def __init__(
        self,
        head: Head,
        hidden_units: Sequence[int],
        feature_columns: Iterable[Column],
        model_dir: Path | None = None,
        optimizer: Any = None,
        activation_fn: Activation = "relu",
        dropout: float | None = None,
        config: RunConfig | None = None,
        warm_start_from: WarmStartSource | None = None,
        batch_norm: bool = False,
        **options: Any,
    ) -> None:
        feature_columns = checked_columns(feature_columns)
        super().__init__(**with_params(locals()))


@register("model")
class DNNClassifier(DNNEstimator):
    """A `DNNEstimator` for classes: labels from 0, or words of `label_vocabulary`."""

    def __init__(
        self,
        hidden_units: Sequence[int],
        feature_columns: Iterable[Column],
        model_dir: Path | None = None,
        n_classes: int = 2,
        weight_column: str | Column | None = None,
        label_vocabulary: Sequence[str] | None = None,
        optimizer: Any = None,
        activation_fn: Activation = "relu",
        dropout: float | None = None,
        config: RunConfig | None = None,
        warm_start_from: WarmStartSource | None = None,
        loss_reduction: str = "sum_over_batch_size",
        batch_norm: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(**with_head(locals()))


@register("model")
class DNNRegressor(DNNEstimator):
    """A `DNNEstimator` for numbers, trained on their squared error."""

    def __init__(
        self,
        hidden_units: Sequence[int],
        feature_columns: Iterable[Column],
        model_dir: Path | None = None,
        label_dimension: int = 1,
        weight_column: str | Column | None = None,
        optimizer: Any = None,
        activation_fn: Activation = "relu",
        dropout: float | None = None,
        config: RunConfig | None = None,
        warm_start_from: WarmStartSource | None = None,
        loss_reduction: str = "sum_over_batch_size",
        batch_norm: bool = False,
        *,
        label_normalizer: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**with_head(locals()))
