"""Columns that turn ids into vectors."""

import dataclasses
import numbers
import os
from collections.abc import Callable, Sequence
from typing import Any

from estimators.encoding.column import COMBINERS, CategoricalColumn, ColumnInputs, WrapperColumn
from estimators.errors import ConfigError
from estimators.feature_column import checks as check
from estimators.feature_column.composite import Decorated, undecorated
from estimators.feature_column.vectors import GivenVectors, Pretrained, check_pretrained
from estimators.feature_column.vocabulary import LearnedVocabularyColumn
from estimators.registry import register

Initializer = float | Callable[..., Any]


@register("column", "indicator")
class IndicatorColumn(WrapperColumn):
    @property
    def name(self) -> str:
        return f"{self.categorical_column.name}_indicator"

    @property
    def width(self) -> int:
        return self.categorical_column.width

    def apply(self, inputs: ColumnInputs) -> Any:
        return inputs.counts(self)


@register("column", "embedding")
class EmbeddingColumn(WrapperColumn):
    """Two columns are equal even if they differ in how their table starts or whether it trains."""

    dimension: int
    combiner: str = "mean"
    max_norm: float | None = None
    shared_name: str | None = None
    initializer: Initializer | None = dataclasses.field(default=None, compare=False)
    trainable: bool = dataclasses.field(default=True, compare=False)
    ckpt_to_load_from: str | None = dataclasses.field(default=None, compare=False)
    tensor_name_in_ckpt: str | None = dataclasses.field(default=None, compare=False)
    pretrained: str | GivenVectors | None = dataclasses.field(default=None, compare=False)

    @property
    def name(self) -> str:
        return f"{self.categorical_column.name}_{'shared_' if self.shared_name else ''}embedding"

    @property
    def table_name(self) -> str:
        """The name of the variable that holds the vectors."""
        return f"embeddings/{self.shared_name or self.name}"

    @property
    def width(self) -> int:
        return self.dimension

    def apply(self, inputs: ColumnInputs) -> Any:
        return inputs.embeddings(self)


@register("column")
def indicator_column(categorical_column: CategoricalColumn) -> IndicatorColumn:
    """Gives a vector with a place for each id, holding its count or the sum of its weights."""
    return IndicatorColumn(check.categorical(categorical_column, "indicator_column"))


@register("column")
def embedding_column(
    categorical_column: CategoricalColumn,
    dimension: int,
    combiner: str = "mean",
    initializer: Initializer | None = None,
    ckpt_to_load_from: str | os.PathLike[str] | None = None,
    tensor_name_in_ckpt: str | None = None,
    max_norm: float | None = None,
    trainable: bool = True,
    use_safe_embedding_lookup: bool = True,
    *,
    pretrained: Pretrained | None = None,
) -> EmbeddingColumn:
    """Gives each id a trained vector, and combines the vectors of an example's ids.

    Args:
        categorical_column: The ids.
        dimension: The length of a vector.
        combiner: `"sum"`; `"mean"`, which divides that by the sum of the weights; or `"sqrtn"`,
            which divides it by their Euclidean norm.
        initializer: A number or a JAX initializer. Left out, it is a normal distribution of
            deviation `1 / sqrt(dimension)`, cut off at twice that.
        ckpt_to_load_from: A checkpoint, ours or TensorFlow's, that holds the starting vectors.
        tensor_name_in_ckpt: Their name there.
        max_norm: Shortens each vector to this length before it is combined.
        trainable: Whether the vectors change.
        use_safe_embedding_lookup: Has no effect: empty bags and unknown words are always safe.
        pretrained: A Parquet file of `word` and `vector`, or `(words, vectors)`. The rows of these
            words start from them, and the others from `initializer`.

    >>> from estimators import feature_column as fc
    >>> embedding_column(fc.categorical_column_with_hash_bucket("user", 1000), 8).name
    'user_embedding'
    """
    ids = check.categorical(categorical_column, "embedding_column")
    name = f"{ids.name}_embedding"
    if not (initializer is None or callable(initializer) or isinstance(initializer, numbers.Real)):
        raise check.refuse(name, "initializer", "a number or a JAX initializer", initializer)
    if max_norm is not None and not (isinstance(max_norm, numbers.Real) and max_norm > 0):
        raise check.refuse(name, "max_norm", "a number above 0", max_norm)
    if (ckpt_to_load_from is None) != (tensor_name_in_ckpt is None):
        raise ConfigError(
            f"Column {name!r}: `ckpt_to_load_from` and `tensor_name_in_ckpt` go together.",
            argument="tensor_name_in_ckpt" if tensor_name_in_ckpt else "ckpt_to_load_from",
        )
    if pretrained is not None and ckpt_to_load_from is not None:
        raise ConfigError(
            f"Column {name!r}: `pretrained` and `ckpt_to_load_from` both say where the vectors "
            "start. Give one of them.",
            argument="pretrained",
        )
    dimension = check.integer(name, "dimension", dimension)
    vectors = None if pretrained is None else check_pretrained(name, ids, dimension, pretrained)
    return EmbeddingColumn(
        ids,
        dimension,
        check.choice(name, "combiner", combiner, COMBINERS),
        max_norm=None if max_norm is None else float(max_norm),
        initializer=float(initializer) if isinstance(initializer, numbers.Real) else initializer,
        trainable=bool(trainable),
        ckpt_to_load_from=None if ckpt_to_load_from is None else os.fspath(ckpt_to_load_from),
        tensor_name_in_ckpt=tensor_name_in_ckpt,
        pretrained=vectors,
    )


@register("column")
def shared_embeddings(
    categorical_columns: Sequence[CategoricalColumn],
    dimension: int,
    combiner: str = "mean",
    initializer: Initializer | None = None,
    shared_embedding_collection_name: str | None = None,
    ckpt_to_load_from: str | os.PathLike[str] | None = None,
    tensor_name_in_ckpt: str | None = None,
    max_norm: float | None = None,
    trainable: bool = True,
    use_safe_embedding_lookup: bool = True,
    *,
    pretrained: Pretrained | None = None,
) -> list[EmbeddingColumn]:
    """Returns an `embedding_column` for each categorical column, all over one table.

    The columns must be of one kind and size. Learned vocabularies become one, counted over all
    their fields. `shared_embedding_collection_name` names the table.
    """
    columns = [check.categorical(c, "shared_embeddings") for c in categorical_columns]
    names = sorted(c.name for c in columns)
    shared_name = shared_embedding_collection_name or "_".join([*names, "shared_embedding"])
    sources = [undecorated(c) for c in columns]
    if len({(c.kind, c.num_buckets) for c in sources}) != 1:
        found = ", ".join(f"{c.name!r} ({c.kind}, {c.num_buckets} ids)" for c in sources)
        raise ConfigError(
            f"Columns that share {shared_name!r} must be of one kind and size, but are: {found}."
        )
    keys = tuple(sorted({c.key for c in sources if isinstance(c, LearnedVocabularyColumn)}))
    options = (combiner, initializer, ckpt_to_load_from, tensor_name_in_ckpt, max_norm, trainable)
    return [
        dataclasses.replace(
            embedding_column(_counting(c, keys), dimension, *options, pretrained=pretrained),
            shared_name=shared_name,
        )
        for c in columns
    ]


def _counting(ids: CategoricalColumn, keys: tuple[str, ...]) -> CategoricalColumn:
    if isinstance(ids, Decorated):
        return dataclasses.replace(ids, categorical_column=_counting(ids.categorical_column, keys))
    if isinstance(ids, LearnedVocabularyColumn):
        return dataclasses.replace(ids, counted_keys=keys)
    return ids
