"""Heads. A head reads the labels, and turns a model's logits into loss, predictions and metrics."""
# ruff: noqa: F401

from estimators.heads._classification import BinaryClassHead, MultiClassHead, MultiLabelHead
from estimators.heads._head import EstimatorSpec, Head, ModeKeys
from estimators.heads._losses import sparse_softmax_cross_entropy_with_logits
from estimators.heads._multi_head import MultiHead, single_heads
from estimators.heads._ranking import RankingHead, ranking_metrics, ranks
from estimators.heads._regression import (
    LogisticRegressionHead,
    PoissonRegressionHead,
    RegressionHead,
    label_moments_key,
)
