"""Ready-made `model_fn`s. Each takes its settings from `params`."""

from estimators.models.classic import (
    baseline_model_fn,
    dnn_linear_combined_model_fn,
    dnn_model_fn,
    linear_model_fn,
)

__all__ = ["baseline_model_fn", "dnn_linear_combined_model_fn", "dnn_model_fn", "linear_model_fn"]
