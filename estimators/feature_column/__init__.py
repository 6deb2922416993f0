"""Declarations of how fields become a model's input, with TensorFlow's names, ids and values."""

from estimators.feature_column._base import CategoricalColumn, Column
from estimators.feature_column._categorical import (
    categorical_column_with_hash_bucket,
    categorical_column_with_identity,
    categorical_column_with_vocabulary,
    categorical_column_with_vocabulary_file,
    categorical_column_with_vocabulary_list,
)
from estimators.feature_column._composite import (
    crossed_column,
    sequence_categorical_column_with_hash_bucket,
    sequence_categorical_column_with_identity,
    sequence_categorical_column_with_vocabulary,
    sequence_categorical_column_with_vocabulary_file,
    sequence_categorical_column_with_vocabulary_list,
    weighted_categorical_column,
)
from estimators.feature_column._contrib import (
    one_hot_column,
    real_valued_column,
    sparse_column_with_hash_bucket,
    sparse_column_with_integerized_feature,
    sparse_column_with_keys,
)
from estimators.feature_column._dense import embedding_column, indicator_column, shared_embeddings
from estimators.feature_column._numeric import (
    bucketized_column,
    numeric_column,
    sequence_numeric_column,
)
from estimators.feature_column._parse_spec import make_parse_example_spec

shared_embedding_columns = shared_embeddings

__all__ = [
    "CategoricalColumn",
    "Column",
    "bucketized_column",
    "categorical_column_with_hash_bucket",
    "categorical_column_with_identity",
    "categorical_column_with_vocabulary",
    "categorical_column_with_vocabulary_file",
    "categorical_column_with_vocabulary_list",
    "crossed_column",
    "embedding_column",
    "indicator_column",
    "make_parse_example_spec",
    "numeric_column",
    "one_hot_column",
    "real_valued_column",
    "sequence_categorical_column_with_hash_bucket",
    "sequence_categorical_column_with_identity",
    "sequence_categorical_column_with_vocabulary",
    "sequence_categorical_column_with_vocabulary_file",
    "sequence_categorical_column_with_vocabulary_list",
    "sequence_numeric_column",
    "shared_embedding_columns",
    "shared_embeddings",
    "sparse_column_with_hash_bucket",
    "sparse_column_with_integerized_feature",
    "sparse_column_with_keys",
    "weighted_categorical_column",
]
