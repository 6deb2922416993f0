"""Linear models."""

from collections.abc import Iterable, Sequence
from typing import Any

from estimators import models
from estimators.canned._shared import checked_columns, checked_head, classifier_head
from estimators.checkpoint import WarmStartSource
from estimators.estimator import Estimator, Path
from estimators.feature_column import Column
from estimators.heads import Head, RegressionHead
from estimators.step.definition import resolve_optimizer
from estimators.step.run_config import RunConfig

_TENSORFLOW_RATE = 0.2


class LinearEstimator(Estimator):
    """A linear model over columns of any kind, under any head. `options` go to `Estimator`."""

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
        params = {
            "feature_columns": columns,
            "head": checked_head(head),
            "sparse_combiner": sparse_combiner,
        }
        super().__init__(
            models.linear_model_fn,
            feature_columns=columns,
            params=params,
            optimizer=resolve_optimizer(optimizer, _TENSORFLOW_RATE),
            model_dir=model_dir,
            config=config,
            warm_start_from=warm_start_from,
            **options,
        )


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
        head = classifier_head(n_classes, weight_column, label_vocabulary, loss_reduction)
        super().__init__(
            head,
            feature_columns,
            model_dir,
            optimizer,
            config,
            sparse_combiner,
            warm_start_from,
            **options,
        )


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
        head = RegressionHead(
            label_dimension, weight_column, loss_reduction, label_normalizer=label_normalizer
        )
        super().__init__(
            head,
            feature_columns,
            model_dir,
            optimizer,
            config,
            sparse_combiner,
            warm_start_from,
            **options,
        )
