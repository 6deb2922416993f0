"""The `model_fn`s of the ready-made estimators. Each takes its settings from `params`."""

from estimators.models.attention import din_model_fn
from estimators.models.classic import (
    baseline_model_fn,
    dnn_linear_combined_model_fn,
    dnn_model_fn,
    linear_model_fn,
)
from estimators.models.experts import mmoe_model_fn
from estimators.models.interactions import dcn_model_fn, deepfm_model_fn, dlrm_model_fn

__all__ = [
    "baseline_model_fn",
    "dcn_model_fn",
    "deepfm_model_fn",
    "din_model_fn",
    "dlrm_model_fn",
    "dnn_linear_combined_model_fn",
    "dnn_model_fn",
    "linear_model_fn",
    "mmoe_model_fn",
]
