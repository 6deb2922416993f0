"""Categorical columns that are made from others: crosses, weighted bags and sequences."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

from estimators.errors import ConfigError, suggest
from estimators.feature_column import _categorical as categorical
from estimators.feature_column import _checks as check
from estimators.feature_column._base import CategoricalColumn, column

_DEFAULT_HASH_KEY = 0xDECAFCAFFE


@column
class CrossedColumn(CategoricalColumn):
    """Once learned, `raw_types` pairs each raw key with `string`, `int64` or `digits`.

    The last reads as text, of which whatever is written as an integer counts as that integer.
    """

    kind = "crossed"
    keys: tuple[str | CategoricalColumn, ...]
    hash_bucket_size: int
    hash_key: int = _DEFAULT_HASH_KEY
    sparse_keys: tuple[str, ...] = ()
    raw_types: tuple[tuple[str, str], ...] = ()

    @property
    def name(self) -> str:
        return _cross_name(self.keys)

    @property
    def num_buckets(self) -> int:
        return self.hash_bucket_size

    def hash_order(self, sparse_keys: Sequence[str] = ()) -> list[str | CategoricalColumn]:
        """Returns the keys as they are hashed: raw ones last, unless they count as sparse."""
        sparse = {*self.sparse_keys, *sparse_keys}
        return sorted(self.keys, key=lambda key: isinstance(key, str) and key not in sparse)


@column
class WeightedColumn(CategoricalColumn):
    kind = "weighted"
    categorical_column: CategoricalColumn
    weight_feature_key: str

    @property
    def name(self) -> str:
        return f"{self.categorical_column.name}_weighted_by_{self.weight_feature_key}"

    @property
    def num_buckets(self) -> int | None:
        return self.categorical_column.num_buckets


@column
class SequenceColumn(CategoricalColumn):
    kind = "sequence"
    categorical_column: CategoricalColumn

    @property
    def name(self) -> str:
        return self.categorical_column.name

    @property
    def num_buckets(self) -> int | None:
        return self.categorical_column.num_buckets

    @property
    def is_sequence(self) -> bool:
        return True


def crossed_column(
    keys: Sequence[str | CategoricalColumn],
    hash_bucket_size: int,
    hash_key: int | None = None,
    sparse_keys: Sequence[str] = (),
) -> CrossedColumn:
    """Hashes each combination of the keys' values to an id.

    Args:
        keys: Two or more categorical columns, or names of fields (raw keys).
        hash_bucket_size: The number of ids.
        hash_key: The seed of the hash.
        sparse_keys: The raw keys that a TensorFlow program fed as sparse tensors. TensorFlow
            hashes those in their declared place and other raw keys last.

    >>> crossed_column(["origin", "dest"], 1000).name
    'dest_X_origin'
    """
    if isinstance(keys, str) or not isinstance(keys, Sequence) or len(keys) < 2:
        raise ConfigError(f"A `crossed_column` needs a list of two `keys` or more: {keys!r:.200}.")
    leaves = tuple(_leaves(keys))
    name = _cross_name(leaves)
    raw = [key for key in leaves if isinstance(key, str)]
    for key in sparse_keys:
        if key not in raw:
            raise ConfigError(
                f"Column {name!r}: {key!r} in `sparse_keys` is not a raw key. {suggest(key, raw)}"
            )
    inherited = [k for key in keys if isinstance(key, CrossedColumn) for k in key.sparse_keys]
    return CrossedColumn(
        leaves,
        check.integer(name, "hash_bucket_size", hash_bucket_size),
        check.integer(name, "hash_key", hash_key or _DEFAULT_HASH_KEY),
        tuple(sorted({*sparse_keys, *inherited})),
    )


def _leaves(keys: Sequence[Any]) -> Iterator[str | CategoricalColumn]:
    for key in keys:
        if isinstance(key, CrossedColumn):
            yield from key.keys
        elif isinstance(key, WeightedColumn | SequenceColumn):
            raise ConfigError(
                f"A `crossed_column` cannot take the {key.kind} column {key.name!r}. "
                "Cross the plain categorical column."
            )
        elif isinstance(key, str):
            yield check.key(key, "keys")
        else:
            yield categorical.require_categorical(key, "crossed_column")


def _cross_name(keys: Sequence[str | CategoricalColumn]) -> str:
    return "_X_".join(sorted(key if isinstance(key, str) else key.name for key in keys))


def weighted_categorical_column(
    categorical_column: CategoricalColumn, weight_feature_key: str, dtype: Any = "float32"
) -> WeightedColumn:
    """Gives each value of a bag the weight at the same place in another field."""
    inner = categorical.require_categorical(categorical_column, "weighted_categorical_column")
    if isinstance(inner, WeightedColumn | SequenceColumn):
        raise ConfigError(f"The {inner.kind} column {inner.name!r} cannot be given weights.")
    check.dtype(inner.name, dtype, ("float32", "int64"))
    return WeightedColumn(inner, check.key(weight_feature_key, "weight_feature_key"))


def sequence_categorical_column_with_hash_bucket(
    key: str, hash_bucket_size: int, dtype: Any = "string"
) -> SequenceColumn:
    """Like `categorical_column_with_hash_bucket`, with one value at each step."""
    return SequenceColumn(
        categorical.categorical_column_with_hash_bucket(key, hash_bucket_size, dtype)
    )


def sequence_categorical_column_with_identity(
    key: str, num_buckets: int, default_value: int | None = None
) -> SequenceColumn:
    """Like `categorical_column_with_identity`, with one value at each step."""
    return SequenceColumn(
        categorical.categorical_column_with_identity(key, num_buckets, default_value)
    )


def sequence_categorical_column_with_vocabulary_list(
    key: str,
    vocabulary_list: Sequence[str | int],
    dtype: Any = None,
    default_value: int = -1,
    num_oov_buckets: int = 0,
) -> SequenceColumn:
    """Like `categorical_column_with_vocabulary_list`, with one value at each step."""
    return SequenceColumn(
        categorical.categorical_column_with_vocabulary_list(
            key, vocabulary_list, dtype, default_value, num_oov_buckets
        )
    )


def sequence_categorical_column_with_vocabulary_file(
    key: str,
    vocabulary_file: str | os.PathLike[str],
    vocabulary_size: int | None = None,
    num_oov_buckets: int = 0,
    default_value: int | None = None,
    dtype: Any = "string",
) -> SequenceColumn:
    """Like `categorical_column_with_vocabulary_file`, with one value at each step."""
    return SequenceColumn(
        categorical.categorical_column_with_vocabulary_file(
            key, vocabulary_file, vocabulary_size, dtype, default_value, num_oov_buckets
        )
    )


def sequence_categorical_column_with_vocabulary(
    key: str,
    max_size: int | None = None,
    min_count: int = 1,
    num_oov_buckets: int = 1,
    dtype: Any = "string",
) -> SequenceColumn:
    """Like `categorical_column_with_vocabulary`, with one value at each step."""
    return SequenceColumn(
        categorical.categorical_column_with_vocabulary(
            key, max_size, min_count, num_oov_buckets, dtype
        )
    )
