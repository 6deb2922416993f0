"""Turns the fields of categorical columns into TensorFlow's ids."""

import functools
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from estimators.data import buffers
from estimators.data.records import Field, Kind, Records
from estimators.data.rows import Ragged
from estimators.encoding import values
from estimators.encoding.farmhash import chain_products
from estimators.encoding.numbers import normalize, number_field, read_numbers
from estimators.errors import DataError
from estimators.feature_column import _kinds as kinds

UNKNOWN = -1
"""The id of a word that is not in the vocabulary. It adds nothing, but it is crossed."""

MISSING = -2
"""Holds the place of a missing value, so that weights and later steps keep theirs."""

MAX_CROSSES_PER_ROW = 1_000_000
_MAX_CROSSES_PER_BLOCK = 200_000_000


def kind_of(dtype: str) -> Kind:
    return "integer" if dtype == "int64" else "string"


def as_arrow(words: Iterable[Any], dtype: str) -> pa.Array:
    if dtype == "string":
        return pa.array([word.encode("utf-8", "surrogateescape") for word in words], pa.binary())
    return pa.array(words, pa.int64())


def hash_buckets(words: pa.Array, sizes: Any) -> np.ndarray:
    """Returns each word's id among `sizes` buckets: one `uint64`, or one for each word."""
    hashes, missing = values.hash_words(words)
    ids = (hashes % sizes).view(np.int64)
    ids[missing] = MISSING
    return ids


class IdReader:
    """Reads one column, whose vocabulary or boundaries are known, from blocks of records."""

    def __init__(self, column: kinds.CategoricalColumn) -> None:
        while isinstance(column, kinds.WeightedColumn | kinds.SequenceColumn):
            column = column.categorical_column
        self.column: Any = column
        self.fields: list[Field] = []
        self.read: Callable[[Records], Ragged] = getattr(self, f"_prepare_{column.kind}")()
        """Returns each example's `int64` ids, among them `UNKNOWN` and `MISSING`."""

    def _field(self, field: Field) -> Field:
        self.fields.append(field)
        return field

    def _prepare_hash_bucket(self) -> Callable[[Records], Ragged]:
        size, kind = np.uint64(self.column.hash_bucket_size), kind_of(self.column.dtype)
        field = Field(self.column.key, kind, coded=kind == "string")
        return self._by_word(field, lambda words: hash_buckets(words, size))

    def _by_word(
        self, field: Field, ids_of: Callable[[pa.Array], np.ndarray]
    ) -> Callable[[Records], Ragged]:
        """Returns a reader that gives each word its id. A dictionary's words are read once."""
        self.fields.append(field)

        def read(records: Records) -> Ragged:
            array = records.columns[field]
            if not isinstance(array, pa.DictionaryArray):
                words, offsets = values.flatten(array)
                return Ragged(ids_of(words), offsets)
            ids, places = ids_of(array.dictionary), array.indices
            if places.null_count:
                ids, places = np.append(ids, MISSING), places.cast(pa.int32()).fill_null(len(ids))
            return Ragged(ids.take(buffers.numbers(places)), values.one_each(len(array)))

        return read

    def _prepare_identity(self) -> Callable[[Records], Ragged]:
        column = self.column
        field = self._field(Field(column.key, "integer"))

        def read(records: Records) -> Ragged:
            numbers, offsets = values.flatten(records.columns[field])
            given = values.integers(numbers)
            ids = given % column.num_buckets if column.modulo else given.copy()
            outside = (ids < -1) | (ids >= column.num_buckets)
            if outside.any():
                if column.default_value is None:
                    raise _out_of_range(column, Ragged(given, offsets), outside, records)
                ids[outside] = column.default_value
            ids[given == -1] = MISSING
            return Ragged(ids, offsets)

        return read

    def _prepare_vocabulary_list(self) -> Callable[[Records], Ragged]:
        column = self.column
        words = column.vocabulary_list
        # Words are compared by their 64-bit fingerprints, which need one pass over the text.
        listed, _ = values.codes(as_arrow(words, column.dtype))
        order = np.argsort(listed)
        listed = listed[order]

        def ids_of(given: pa.Array) -> np.ndarray:
            codes, missing = values.codes(given)
            ids = np.full(len(codes), column.default_value, np.int64)
            if column.num_oov_buckets:
                hashes = codes if values.is_text(given) else values.hash_words(given)[0]
                ids = len(words) + (hashes % np.uint64(column.num_oov_buckets)).view(np.int64)
            if len(words):
                places = np.minimum(np.searchsorted(listed, codes), len(words) - 1)
                ids = np.where(listed[places] == codes, order[places], ids)
            ids[missing] = MISSING
            return ids

        return self._by_word(_vocabulary_field(column), ids_of)

    def _prepare_bucketized(self) -> Callable[[Records], Ragged]:
        source = self.column.source_column
        self._field(number_field(source))
        edges = np.array(self.column.boundaries, np.float32)
        first_ids = np.arange(source.width) * (len(edges) + 1)

        def read(records: Records) -> Ragged:
            numbers = normalize(source, read_numbers(source, records))
            ids = np.searchsorted(edges, numbers, side="right") + first_ids
            offsets = values.one_each(records.size)
            return Ragged(ids.ravel(), offsets if source.width == 1 else offsets * source.width)

        return read

    def _prepare_crossed(self) -> Callable[[Records], Ragged]:
        column = self.column
        parts = [self._cross_key(key) for key in column.hash_order()]

        def read(records: Records) -> Ragged:
            _warn_if_reordered(column, records)
            keys = [part(records) for part in parts]
            _check_cross_size(column, keys, records)
            seeds = np.full(records.size, column.hash_key, np.uint64)
            crossed = functools.reduce(_cross, keys, Ragged(seeds, values.one_each(records.size)))
            ids = crossed.values % np.uint64(column.hash_bucket_size)
            return Ragged(ids.view(np.int64), crossed.offsets)

        return read

    def _cross_key(self, key: str | kinds.CategoricalColumn) -> Callable[[Records], Ragged]:
        """Returns a reader of the `uint64` values that one key brings to a cross."""
        if not isinstance(key, str):
            reader = IdReader(key)
            self.fields += reader.fields

            def read_ids(records: Records) -> Ragged:
                ids = reader.read(records)
                bits = Ragged(ids.values.view(np.uint64), ids.offsets)
                return values.keep(bits, ids.values != MISSING)

            return read_ids

        dtype = dict(self.column.raw_types).get(key)
        field = self._field(Field(key, "any" if dtype is None else kind_of(dtype)))

        def read_raw(records: Records) -> Ragged:
            given, offsets = values.flatten(records.columns[field])
            codes, missing = values.codes(given, digits_are_integers=dtype == "digits")
            return values.keep(Ragged(codes, offsets), ~missing)

        return read_raw


def _vocabulary_field(column: kinds.VocabularyListColumn) -> Field:
    if column.dtype != "string":
        return Field(column.key, "integer")
    words = column.vocabulary_list
    # Numbers could match no word of such a list, so the field must be the wrong one.
    text_only = bool(words) and not any(word.lstrip("-").isdigit() for word in words)
    short_words = frozenset(word for word in words if len(word) <= 8)
    return Field(column.key, "string", words=short_words, text_only=text_only, coded=True)


def _cross(left: Ragged, right: Ragged) -> Ragged:
    offsets = left.offsets
    if not offsets is right.offsets is values.one_each(len(left)):
        offsets = np.concatenate([[0], np.cumsum(left.lengths * right.lengths)])
    chained, writable = np.empty(offsets[-1], np.uint64), np.require(right.values, None, "W")
    chain_products(left.values, left.offsets, writable, right.offsets, chained)
    return Ragged(chained, offsets)


def _check_cross_size(column: kinds.CrossedColumn, keys: list[Ragged], records: Records) -> None:
    if all(key.offsets is values.one_each(records.size) for key in keys):
        return
    sizes = np.prod([np.maximum(key.lengths, 1) for key in keys], axis=0, dtype=np.float64)
    if sizes.max(initial=0) > MAX_CROSSES_PER_ROW or sizes.sum() > _MAX_CROSSES_PER_BLOCK:
        row = int(sizes.argmax())
        raise DataError(
            f"{records.where(row)}: the cross {column.name!r} has {sizes[row]:,.0f} combinations "
            f"in this row. The limit is {MAX_CROSSES_PER_ROW:,} a row, and "
            f"{_MAX_CROSSES_PER_BLOCK:,} in a block of rows. Cross shorter lists, or fewer of them."
        )


def _warn_if_reordered(column: kinds.CrossedColumn, records: Records) -> None:
    if records.sparse and column.hash_order(tuple(records.sparse)) != column.hash_order():
        sparse = [key for key in column.keys if isinstance(key, str) and key in records.sparse]
        warnings.warn(
            f"The cross {column.name!r} gets {sparse} as sparse tensors, for which TensorFlow "
            f"gives other ids. To get those, declare it with `sparse_keys={sparse}`.",
            stacklevel=2,
        )


def _out_of_range(
    column: kinds.IdentityColumn, ids: Ragged, outside: np.ndarray, records: Records
) -> DataError:
    index = int(outside.argmax())
    return DataError(
        f"{records.where(ids.row_of(index))}: {column.key!r} is {ids.values[index]}, but its ids "
        f"run from 0 to {column.num_buckets - 1}. Raise `num_buckets`, or give the column a "
        "`default_value` for such ids."
    )
