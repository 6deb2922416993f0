"""Wide and deep models."""

from collections.abc import Iterable, Sequence
from typing import Any

from estimators import models
from estimators.canned.base import CannedEstimator, checked_columns, checked_network, with_head
from estimators.checkpoint import WarmStartSource
from estimators.errors import ConfigError
from estimators.estimator import Path
from estimators.feature_column import Column
from estimators.heads import Head
from estimators.models.parts import Activation
from estimators.registry import register
from estimators.step.definition import resolve_optimizer
from estimators.step.run_config import RunConfig

_TENSORFLOW_LINEAR_RATE = 0.005
_TENSORFLOW_DNN_RATE = 0.001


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
            raise ConfigError("`dnn_feature_columns` need `dnn_hidden_units`, such as [64, 32].")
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
        wide_rate = min(_TENSORFLOW_LINEAR_RATE, max(len(wide), 1) ** -0.5)
        wide_optimizer = resolve_optimizer(linear_optimizer or both, wide_rate)
        deep_optimizer = resolve_optimizer(dnn_optimizer or both, _TENSORFLOW_DNN_RATE)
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
