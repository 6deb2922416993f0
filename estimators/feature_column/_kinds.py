"""The column classes, for the layers above. Users get columns from the functions alone."""

from estimators.feature_column._base import KINDS, CategoricalColumn, Column
from estimators.feature_column._categorical import (
    HashedColumn,
    IdentityColumn,
    LearnedVocabularyColumn,
    VocabularyFileColumn,
    VocabularyListColumn,
)
from estimators.feature_column._composite import CrossedColumn, SequenceColumn, WeightedColumn
from estimators.feature_column._dense import (
    COMBINERS,
    EmbeddingColumn,
    IndicatorColumn,
    ids_of,
    is_sequence,
)
from estimators.feature_column._numeric import LEARNED_NORMALIZERS, BucketizedColumn, NumericColumn

__all__ = [
    "COMBINERS",
    "KINDS",
    "LEARNED_NORMALIZERS",
    "BucketizedColumn",
    "CategoricalColumn",
    "Column",
    "CrossedColumn",
    "EmbeddingColumn",
    "HashedColumn",
    "IdentityColumn",
    "IndicatorColumn",
    "LearnedVocabularyColumn",
    "NumericColumn",
    "SequenceColumn",
    "VocabularyFileColumn",
    "VocabularyListColumn",
    "WeightedColumn",
    "ids_of",
    "is_sequence",
]
