"""Feed-forward networks."""

from collections.abc import Iterable, Sequence
from typing import Any

from estimators import models
from estimators.canned._shared import checked_columns, checked_head, classifier_head, network
from estimators.checkpoint import WarmStartSource
from estimators.estimator import Estimator, Path
from estimators.feature_column import Column
from estimators.heads import Head, RegressionHead
from estimators.models.parts import Activation
from estimators.step.run_config import RunConfig


class DNNEstimator(Estimator):
    """A feed-forward network over dense columns, under any head. `options` go to `Estimator`."""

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
        columns = checked_columns(feature_columns)
        layers = network(hidden_units, activation_fn, dropout, batch_norm)
        super().__init__(
            models.dnn_model_fn,
            feature_columns=columns,
            params={"feature_columns": columns, "head": checked_head(head), **layers},
            optimizer=optimizer,
            model_dir=model_dir,
            config=config,
            warm_start_from=warm_start_from,
            **options,
        )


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
        head = classifier_head(n_classes, weight_column, label_vocabulary, loss_reduction)
        super().__init__(
            head,
            hidden_units,
            feature_columns,
            model_dir,
            optimizer,
            activation_fn,
            dropout,
            config,
            warm_start_from,
            batch_norm,
            **options,
        )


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
        head = RegressionHead(
            label_dimension, weight_column, loss_reduction, label_normalizer=label_normalizer
        )
        super().__init__(
            head,
            hidden_units,
            feature_columns,
            model_dir,
            optimizer,
            activation_fn,
            dropout,
            config,
            warm_start_from,
            batch_norm,
            **options,
        )
