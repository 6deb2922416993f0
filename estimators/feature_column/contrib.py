"""The spellings of `tf.contrib.layers`."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

from estimators.encoding.column import CategoricalColumn
from estimators.feature_column import categorical, vocabulary
from estimators.feature_column.dense import IndicatorColumn, indicator_column
from estimators.feature_column.numeric import Normalizer, NumericColumn, numeric_column
from estimators.registry import register


@register("column")
def sparse_column_with_hash_bucket(
    column_name: str, hash_bucket_size: int, combiner: str = "sum", dtype: Any = "string"
) -> categorical.HashedColumn:
    """The older `categorical_column_with_hash_bucket`."""
    _warn_of(combiner, column_name)
    return categorical.categorical_column_with_hash_bucket(column_name, hash_bucket_size, dtype)


@register("column")
def sparse_column_with_keys(
    column_name: str,
    keys: Sequence[str | int],
    default_value: int = -1,
    combiner: str = "sum",
    dtype: Any = None,
) -> vocabulary.VocabularyListColumn:
    """The older `categorical_column_with_vocabulary_list`."""
    _warn_of(combiner, column_name)
    return vocabulary.categorical_column_with_vocabulary_list(
        column_name, keys, dtype, default_value
    )


@register("column")
def sparse_column_with_integerized_feature(
    column_name: str, bucket_size: int, combiner: str = "sum", dtype: Any = "int64"
) -> categorical.IdentityColumn:
    """The older `categorical_column_with_identity`, which takes ids modulo `bucket_size`."""
    _warn_of(combiner, column_name)
    identity = categorical.categorical_column_with_identity(column_name, bucket_size)
    return dataclasses.replace(identity, modulo=True)


@register("column")
def real_valued_column(
    column_name: str,
    dimension: int = 1,
    default_value: float | Sequence[float] | None = None,
    dtype: Any = "float32",
    normalizer: Normalizer | None = None,
) -> NumericColumn:
    """The older `numeric_column`."""
    return numeric_column(column_name, dimension, default_value, dtype, normalizer)


@register("column")
def one_hot_column(sparse_id_column: CategoricalColumn) -> IndicatorColumn:
    """The older `indicator_column`."""
    return indicator_column(sparse_id_column)


def _warn_of(combiner: str | None, name: str) -> None:
    if combiner not in ("sum", None):
        warnings.warn(
            f"Column {name!r}: `combiner` has no effect here. Give a linear model "
            f"`sparse_combiner={combiner!r}`, or an embedding `combiner={combiner!r}`.",
            stacklevel=3,
        )
