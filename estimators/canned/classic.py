"""The estimators of `tf.estimator`: baseline, linear, DNN, and wide and deep."""

from collections.abc import Iterable, Sequence
from typing import Any

from estimators import models
from estimators.canned.base import (
    CannedEstimator,
    checked_columns,
    checked_network,
    with_head,
    with_params,
)
from estimators.checkpoint import WarmStartSource
from estimators.errors import ConfigError
from estimators.estimator import Path
from estimators.feature_column import Column
from estimators.heads import Head
from estimators.models import Activation
from estimators.registry import register
from estimators.step.definition import resolve_optimizer
from estimators.step.run_config import RunConfig

# The learning rates that TensorFlow gives an optimizer that is named by a string.
_BASELINE_RATE = 0.3
_LINEAR_RATE = 0.2
_WIDE_RATE = 0.005
_DEEP_RATE = 0.001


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
        optimizer = resolve_optimizer(optimizer, _BASELINE_RATE)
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
        optimizer = resolve_optimizer(optimizer, _LINEAR_RATE)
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


@register("model")
class DNNLinearCombinedEstimator(CannedEstimator):
    """A linear model plus a network, under any head. `options` go to `Estimator`."""

    model_fn = staticmethod(models.dnn_linear_combined_model_fn)

    def __init__(
        self,
        head: Head,
        model_dir: Path | None = None,
        linear_feature_columns: Iterable[Column] | None = None,
        linear_optimizer: Any = None,
        dnn_feature_columns: Iterable[Column] | None = None,
        dnn_optimizer: Any = None,
        dnn_hidden_units: Sequence[int] | None = None,
        dnn_activation_fn: Activation = "relu",
        dnn_dropout: float | None = None,
        config: RunConfig | None = None,
        batch_norm: bool = False,
        linear_sparse_combiner: str = "sum",
        **options: Any,
    ) -> None:
        wide = list(linear_feature_columns or ())
        deep = list(dnn_feature_columns or ())
        wide = checked_columns(wide, "linear_feature_columns") if wide or not deep else []
        deep = checked_columns(deep, "dnn_feature_columns") if deep else []
        if deep and dnn_hidden_units is None:
            raise ConfigError(
                "`dnn_feature_columns` need `dnn_hidden_units`, such as [64, 32].",
                argument="dnn_feature_columns",
            )
        params = {
            "linear_feature_columns": wide,
            "dnn_feature_columns": deep,
            "sparse_combiner": linear_sparse_combiner,
            "hidden_units": dnn_hidden_units or (),
            "activation_fn": dnn_activation_fn,
            "dropout": dnn_dropout,
            "batch_norm": batch_norm,
        }
        both = options.pop("optimizer", None)
        wide_rate = min(_WIDE_RATE, max(len(wide), 1) ** -0.5)
        wide_optimizer = resolve_optimizer(linear_optimizer or both, wide_rate)
        deep_optimizer = resolve_optimizer(dnn_optimizer or both, _DEEP_RATE)
        if wide and deep and (linear_optimizer or dnn_optimizer or isinstance(both, str)):
            options["table_optimizers"] = {
                "linear/*": wide_optimizer,
                **(options.get("table_optimizers") or {}),
            }
        optimizer = deep_optimizer if deep else wide_optimizer
        super().__init__(head, checked_network(params), model_dir, optimizer, config, **options)


@register("model")
class DNNLinearCombinedClassifier(DNNLinearCombinedEstimator):
    """A `DNNLinearCombinedEstimator` for classes: labels from 0, or words of `label_vocabulary`."""

    def __init__(
        self,
        model_dir: Path | None = None,
        linear_feature_columns: Iterable[Column] | None = None,
        linear_optimizer: Any = None,
        dnn_feature_columns: Iterable[Column] | None = None,
        dnn_optimizer: Any = None,
        dnn_hidden_units: Sequence[int] | None = None,
        dnn_activation_fn: Activation = "relu",
        dnn_dropout: float | None = None,
        n_classes: int = 2,
        weight_column: str | Column | None = None,
        label_vocabulary: Sequence[str] | None = None,
        config: RunConfig | None = None,
        warm_start_from: WarmStartSource | None = None,
        loss_reduction: str = "sum_over_batch_size",
        batch_norm: bool = False,
        linear_sparse_combiner: str = "sum",
        **options: Any,
    ) -> None:
        super().__init__(**with_head(locals()))


@register("model")
class DNNLinearCombinedRegressor(DNNLinearCombinedEstimator):
    """A `DNNLinearCombinedEstimator` for numbers, trained on their squared error."""

    def __init__(
        self,
        model_dir: Path | None = None,
        linear_feature_columns: Iterable[Column] | None = None,
        linear_optimizer: Any = None,
        dnn_feature_columns: Iterable[Column] | None = None,
        dnn_optimizer: Any = None,
        dnn_hidden_units: Sequence[int] | None = None,
        dnn_activation_fn: Activation = "relu",
        dnn_dropout: float | None = None,
        label_dimension: int = 1,
        weight_column: str | Column | None = None,
        config: RunConfig | None = None,
        warm_start_from: WarmStartSource | None = None,
        loss_reduction: str = "sum_over_batch_size",
        batch_norm: bool = False,
        linear_sparse_combiner: str = "sum",
        *,
        label_normalizer: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**with_head(locals()))
