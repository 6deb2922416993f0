"""Architectures for ranking and recommendation.

Arguments that are not described are those of `DNNEstimator`, and `options` go to `Estimator`.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from estimators import models
from estimators.canned.base import CannedEstimator, checked_columns, with_params
from estimators.encoding.encoder import check_columns
from estimators.errors import ConfigError, check_count
from estimators.estimator import Path
from estimators.feature_column import Column, indicator_column
from estimators.heads import Head
from estimators.models import Activation, check_pairs, common_dimension, partition
from estimators.registry import register
from estimators.step.run_config import RunConfig


@register("model")
class DeepFMEstimator(CannedEstimator):
    """A factorization machine and a network over the same embeddings, of one `dimension`.

    Args:
        linear_feature_columns: Those of the first-order term. Left out, they are the ids of each
            embedding column, and the other columns.
    """

    model_fn = staticmethod(models.deepfm_model_fn)

    def __init__(
        self,
        head: Head,
        hidden_units: Sequence[int],
        feature_columns: Iterable[Column],
        *,
        linear_feature_columns: Iterable[Column] | None = None,
        model_dir: Path | None = None,
        optimizer: Any = None,
        activation_fn: Activation = "relu",
        dropout: float | None = None,
        batch_norm: bool = False,
        config: RunConfig | None = None,
        **options: Any,
    ) -> None:
        feature_columns = checked_columns(feature_columns)
        common_dimension(partition(feature_columns)[0])
        if linear_feature_columns is None:
            linear_feature_columns = _first_order(feature_columns)
        linear_feature_columns = [*check_columns(linear_feature_columns, "linear_feature_columns")]
        super().__init__(**with_params(locals()))


@register("model")
class DCNEstimator(CannedEstimator):
    """A deep and cross network, version 2.

    Args:
        cross_layers: How many. Each raises the degree of the products of features by one.
        rank: Makes each one's matrix the product of two that are this thin.
        stacked: Whether the network takes the cross layers' result, or runs beside them.
    """

    model_fn = staticmethod(models.dcn_model_fn)

    def __init__(
        self,
        head: Head,
        hidden_units: Sequence[int],
        feature_columns: Iterable[Column],
        *,
        cross_layers: int = 2,
        rank: int | None = None,
        stacked: bool = False,
        model_dir: Path | None = None,
        optimizer: Any = None,
        activation_fn: Activation = "relu",
        dropout: float | None = None,
        batch_norm: bool = False,
        config: RunConfig | None = None,
        **options: Any,
    ) -> None:
        feature_columns = checked_columns(feature_columns)
        check_count("cross_layers", cross_layers)
        if rank is not None:
            check_count("rank", rank)
        stacked = bool(stacked)
        super().__init__(**with_params(locals()))


@register("model")
class DLRMEstimator(CannedEstimator):
    """A network over the dot products of embeddings, of one `dimension`.

    Args:
        bottom_units: The layers that the other columns pass, before one of that dimension.
    """

    model_fn = staticmethod(models.dlrm_model_fn)

    def __init__(
        self,
        head: Head,
        hidden_units: Sequence[int],
        feature_columns: Iterable[Column],
        *,
        bottom_units: Sequence[int] = (),
        model_dir: Path | None = None,
        optimizer: Any = None,
        activation_fn: Activation = "relu",
        dropout: float | None = None,
        batch_norm: bool = False,
        config: RunConfig | None = None,
        **options: Any,
    ) -> None:
        feature_columns = checked_columns(feature_columns)
        common_dimension(partition(feature_columns)[0])
        if len(feature_columns) < 2:
            raise ConfigError(
                "A dot product takes two columns, but `feature_columns` has one.",
                argument="feature_columns",
            )
        super().__init__(**with_params(locals()))


@register("model")
class MMoEEstimator(CannedEstimator):
    """A multi-gate mixture of experts, for the labels of a `MultiHead`.

    Args:
        hidden_units: The layers of each head's tower.
        num_experts: How many networks the heads share.
        expert_units: The layers of each.
    """

    model_fn = staticmethod(models.mmoe_model_fn)

    def __init__(
        self,
        head: Head,
        hidden_units: Sequence[int],
        feature_columns: Iterable[Column],
        *,
        num_experts: int = 4,
        expert_units: Sequence[int] = (64,),
        model_dir: Path | None = None,
        optimizer: Any = None,
        activation_fn: Activation = "relu",
        dropout: float | None = None,
        batch_norm: bool = False,
        config: RunConfig | None = None,
        **options: Any,
    ) -> None:
        feature_columns = checked_columns(feature_columns)
        check_count("num_experts", num_experts)
        super().__init__(**with_params(locals()))


@register("model")
class DINEstimator(CannedEstimator):
    """A deep interest network, which weighs each step of a history against a candidate.

    Args:
        feature_columns: Any further dense columns.
        candidate_columns: Embedding columns that describe the candidate.
        history_columns: For each of those, in order, a sequence embedding column as wide.
        attention_units: The layers that give a step its weight.
    """

    model_fn = staticmethod(models.din_model_fn)

    def __init__(
        self,
        head: Head,
        hidden_units: Sequence[int],
        feature_columns: Iterable[Column] = (),
        *,
        candidate_columns: Iterable[Column],
        history_columns: Iterable[Column],
        attention_units: Sequence[int] = (36,),
        model_dir: Path | None = None,
        optimizer: Any = None,
        activation_fn: Activation = "relu",
        dropout: float | None = None,
        batch_norm: bool = False,
        config: RunConfig | None = None,
        **options: Any,
    ) -> None:
        feature_columns = list(check_columns(feature_columns))
        candidate_columns = checked_columns(candidate_columns, "candidate_columns")
        history_columns = checked_columns(history_columns, "history_columns")
        check_pairs(candidate_columns, history_columns)
        super().__init__(**with_params(locals()))


def _first_order(columns: Sequence[Column]) -> list[Column]:
    """Returns each embedding's ids, as an indicator if their name is taken, and the others."""
    embeddings, others = partition(columns)
    taken = {column.name: column for column in others}
    ids = [column.categorical_column for column in embeddings]
    return [*(c if taken.get(c.name, c) == c else indicator_column(c) for c in ids), *others]
