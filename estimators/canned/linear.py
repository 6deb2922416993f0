"""Linear models."""

from collections.abc import Iterable, Sequence
from typing import Any

from estimators import models
from estimators.canned.base import CannedEstimator, checked_columns, with_head
from estimators.checkpoint import WarmStartSource
from estimators.estimator import Path
from estimators.feature_column import Column
from estimators.heads import Head
from estimators.registry import register
from estimators.step.definition import resolve_optimizer
from estimators.step.run_config import RunConfig

_TENSORFLOW_RATE = 0.2


@register("model")
class LinearEstimator(CannedEstimator):
    """A linear model over columns of any kind, under any head. `options` go to `Estimator`."""

    model_fn = staticmethod(models.linear_model_fn)

    def __init__(
        self,
        head: Head,
        feature_columns: Iterable[Column],
        model_dir: Path | None = None,
        optimizer: Any = None,
        config: RunConfig | None = None,
        sparse_combiner: str = "sum",
        warm_start_from: WarmStartSource | None = None,
        **options: Any,
    ) -> None:
        columns = checked_columns(feature_columns)
        params = {"feature_columns": columns, "sparse_combiner": sparse_combiner}
        optimizer = resolve_optimizer(optimizer, _TENSORFLOW_RATE)
        options["warm_start_from"] = warm_start_from
        super().__init__(head, params, model_dir, optimizer, config, **options)


@register("model")
class LinearClassifier(LinearEstimator):
    """A `LinearEstimator` for classes: labels from 0, or words of `label_vocabulary`."""

    def __init__(
        self,
        feature_columns: Iterable[Column],
        model_dir: Path | None = None,
        n_classes: int = 2,
        weight_column: str | Column | None = None,
        label_vocabulary: Sequence[str] | None = None,
        optimizer: Any = None,
        config: RunConfig | None = None,
        warm_start_from: WarmStartSource | None = None,
        loss_reduction: str = "sum_over_batch_size",
        sparse_combiner: str = "sum",
        **options: Any,
    ) -> None:
        super().__init__(**with_head(locals()))


@register("model")
class LinearRegressor(LinearEstimator):
    """A `LinearEstimator` for numbers, trained on their squared error."""

    def __init__(
        self,
        feature_columns: Iterable[Column],
        model_dir: Path | None = None,
        label_dimension: int = 1,
        weight_column: str | Column | None = None,
        optimizer: Any = None,
        config: RunConfig | None = None,
        warm_start_from: WarmStartSource | None = None,
        loss_reduction: str = "sum_over_batch_size",
        sparse_combiner: str = "sum",
        *,
        label_normalizer: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**with_head(locals()))
