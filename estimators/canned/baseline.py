"""Models that ignore the features, to compare others with."""

from collections.abc import Sequence
from typing import Any

from estimators import models
from estimators.canned.base import CannedEstimator, with_head
from estimators.estimator import Path
from estimators.feature_column import Column
from estimators.heads import Head
from estimators.registry import register
from estimators.step.definition import resolve_optimizer
from estimators.step.run_config import RunConfig

_TENSORFLOW_RATE = 0.3


@register("model")
class BaselineEstimator(CannedEstimator):
    """A bias that learns the labels' average, under any head. `options` go to `Estimator`."""

    model_fn = staticmethod(models.baseline_model_fn)

    def __init__(
        self,
        head: Head,
        model_dir: Path | None = None,
        optimizer: Any = None,
        config: RunConfig | None = None,
        **options: Any,
    ) -> None:
        optimizer = resolve_optimizer(optimizer, _TENSORFLOW_RATE)
        super().__init__(head, {}, model_dir, optimizer, config, **options)


@register("model")
class BaselineClassifier(BaselineEstimator):
    """A `BaselineEstimator` for classes: labels from 0, or words of `label_vocabulary`."""

    def __init__(
        self,
        model_dir: Path | None = None,
        n_classes: int = 2,
        weight_column: str | Column | None = None,
        label_vocabulary: Sequence[str] | None = None,
        optimizer: Any = None,
        config: RunConfig | None = None,
        loss_reduction: str = "sum_over_batch_size",
        **options: Any,
    ) -> None:
        super().__init__(**with_head(locals()))


@register("model")
class BaselineRegressor(BaselineEstimator):
    """A `BaselineEstimator` for numbers, trained on their squared error."""

    def __init__(
        self,
        model_dir: Path | None = None,
        label_dimension: int = 1,
        weight_column: str | Column | None = None,
        optimizer: Any = None,
        config: RunConfig | None = None,
        loss_reduction: str = "sum_over_batch_size",
        *,
        label_normalizer: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**with_head(locals()))
