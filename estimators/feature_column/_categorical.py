"""Columns that turn one field's words or integers into ids."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

from estimators.errors import ConfigError
from estimators.feature_column import _checks as check
from estimators.feature_column._base import CategoricalColumn, column

_ID_TYPES = ("string", "int64")


@column
class HashedColumn(CategoricalColumn):
    kind = "hash_bucket"
    key: str
    hash_bucket_size: int
    dtype: str = "string"

    @property
    def num_buckets(self) -> int:
        return self.hash_bucket_size


@column
class IdentityColumn(CategoricalColumn):
    kind = "identity"
    key: str
    number_buckets: int
    default_value: int | None = None
    modulo: bool = False
    dtype: str = "int64"

    @property
    def num_buckets(self) -> int:
        return self.number_buckets


@column
class VocabularyListColumn(CategoricalColumn):
    kind = "vocabulary_list"
    key: str
    vocabulary_list: tuple[Any, ...] = dataclasses.field(repr=False)
    dtype: str = "string"
    default_value: int = -1
    num_oov_buckets: int = 0

    @property
    def num_buckets(self) -> int:
        return len(self.vocabulary_list) + self.num_oov_buckets


@column
class VocabularyFileColumn(CategoricalColumn):
    kind = "vocabulary_file"
    key: str
    vocabulary_file: str
    vocabulary_size: int | None = None
    dtype: str = "string"
    default_value: int = -1
    num_oov_buckets: int = 0
    file_format: str | None = None

    @property
    def num_buckets(self) -> int | None:
        return self.vocabulary_size and self.vocabulary_size + self.num_oov_buckets


@column
class LearnedVocabularyColumn(CategoricalColumn):
    """`counted_keys` are the fields whose words count: several, under a shared embedding."""

    kind = "vocabulary"
    key: str
    counted_keys: tuple[str, ...]
    max_size: int | None = None
    min_count: int = 1
    num_oov_buckets: int = 1
    dtype: str = "string"

    @property
    def num_buckets(self) -> None:
        return None


def categorical_column_with_hash_bucket(
    key: str, hash_bucket_size: int, dtype: Any = "string"
) -> HashedColumn:
    """Hashes each value to one of `hash_bucket_size` ids. An integer hashes as its digits."""
    size = check.integer(check.key(key), "hash_bucket_size", hash_bucket_size)
    return HashedColumn(key, size, check.dtype(key, dtype, _ID_TYPES))


def categorical_column_with_identity(
    key: str, num_buckets: int, default_value: int | None = None
) -> IdentityColumn:
    """Takes integers as ids. One outside the buckets becomes `default_value`, or is an error."""
    size = check.integer(check.key(key), "num_buckets", num_buckets)
    if default_value is not None:
        default_value = check.integer(key, "default_value", default_value, 0)
        if default_value >= size:
            raise check.refuse(key, "default_value", f"below {size}", default_value)
    return IdentityColumn(key, size, default_value)


def categorical_column_with_vocabulary_list(
    key: str,
    vocabulary_list: Sequence[str | int],
    dtype: Any = None,
    default_value: int = -1,
    num_oov_buckets: int = 0,
) -> VocabularyListColumn:
    """Gives each word its place in a list as its id.

    Args:
        key: The field to read.
        vocabulary_list: Words, or integers.
        dtype: The field's type. Left out, it is that of the list.
        default_value: The id of an unknown word. With -1 such a word adds nothing.
        num_oov_buckets: Hashes unknown words to this many ids after the listed ones.

    >>> categorical_column_with_vocabulary_list("size", ["S", "M"], num_oov_buckets=1).num_buckets
    3
    """
    words = check.words(check.key(key), vocabulary_list)
    listed_type = "string" if isinstance(words[0], str) else "int64"
    if dtype is not None and check.dtype(key, dtype, _ID_TYPES) != listed_type:
        raise check.refuse(key, "dtype", f"{listed_type}, as `vocabulary_list` is", dtype)
    default, buckets = check.unknown_words(key, default_value, num_oov_buckets)
    if default >= len(words):
        raise check.refuse(key, "default_value", f"below {len(words)}", default)
    return VocabularyListColumn(key, words, listed_type, default, buckets)


def categorical_column_with_vocabulary_file(
    key: str,
    vocabulary_file: str | os.PathLike[str],
    vocabulary_size: int | None = None,
    dtype: Any = "string",
    default_value: int | None = None,
    num_oov_buckets: int = 0,
    file_format: str | None = None,
) -> VocabularyFileColumn:
    """Like `categorical_column_with_vocabulary_list`, with a word on each line of a file.

    The first `vocabulary_size` words are read once, and stored with the model. With
    `file_format="tfrecord_gzip"` each word is a record.
    """
    key = check.key(key)
    if not isinstance(vocabulary_file, str | os.PathLike) or not vocabulary_file:
        raise check.refuse(key, "vocabulary_file", "a path", vocabulary_file)
    if vocabulary_size is not None:
        vocabulary_size = check.integer(key, "vocabulary_size", vocabulary_size)
    if file_format is not None:
        check.choice(key, "file_format", file_format, ("tfrecord_gzip",))
    return VocabularyFileColumn(
        key,
        os.fspath(vocabulary_file),
        vocabulary_size,
        check.dtype(key, dtype, _ID_TYPES),
        *check.unknown_words(key, default_value, num_oov_buckets),
        file_format,
    )


def categorical_column_with_vocabulary(
    key: str,
    max_size: int | None = None,
    min_count: int = 1,
    num_oov_buckets: int = 1,
    dtype: Any = "string",
) -> LearnedVocabularyColumn:
    """Learns a vocabulary from the training data, the most frequent word first.

    Args:
        key: The field to read.
        max_size: Keeps at most this many words.
        min_count: Keeps only the words that occur this often.
        num_oov_buckets: Hashes other words to this many further ids. With 0 they add nothing.
        dtype: With `"int64"`, `7`, `07` and `7.0` are the same word.
    """
    key = check.key(key)
    return LearnedVocabularyColumn(
        key,
        (key,),
        None if max_size is None else check.integer(key, "max_size", max_size),
        check.integer(key, "min_count", min_count),
        check.integer(key, "num_oov_buckets", num_oov_buckets, 0),
        check.dtype(key, dtype, _ID_TYPES),
    )


def require_categorical(value: object, wrapper: str) -> CategoricalColumn:
    if not isinstance(value, CategoricalColumn):
        got = getattr(value, "name", value)
        raise ConfigError(
            f"`{wrapper}` takes a categorical column, and {got!r:.200} is none. Use a "
            "`categorical_column_with_...`, a `bucketized_column` or a `crossed_column`."
        )
    return value
