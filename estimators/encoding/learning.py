"""What columns learn from data and files, and the columns that result.

What was learned is plain JSON, by topic, so that it is stored with the model and learned once.
"""

import contextlib
import dataclasses
import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from estimators.data import Field, Input
from estimators.encoding import values
from estimators.encoding.learners import BY_KIND, Learner, scaled
from estimators.encoding.vocabulary_file import read_vocabulary
from estimators.errors import ConfigError, DataError
from estimators.feature_column import _kinds as kinds

Learned = Mapping[str, Any]

_logger = logging.getLogger(__name__)


def topic(column: kinds.Column) -> str | None:
    """Names what the column itself learns. Columns that would learn the same share the name."""
    match column:
        case kinds.NumericColumn() if column.normalizer_fn in kinds.LEARNED_NORMALIZERS:
            return f"moments of {column.key}"
        case kinds.BucketizedColumn(boundaries=None, source_column=source):
            normalizer = "function" if callable(source.normalizer_fn) else source.normalizer_fn
            return f"{column.num_quantiles} quantiles of {source.key} (normalizer {normalizer})"
        case kinds.LearnedVocabularyColumn():
            limits = f"{column.dtype}, max_size {column.max_size}, min_count {column.min_count}"
            return f"vocabulary of {', '.join(column.counted_keys)} ({limits})"
        case kinds.VocabularyFileColumn():
            return f"vocabulary file of {column.key} ({column.dtype}, {column.vocabulary_size})"
    return None


def topics(columns: Iterable[kinds.Column]) -> dict[str, Any]:
    """Returns each topic of these columns and their parts, with a column that learns it."""
    found: dict[str, Any] = {}
    for part in (part for column in columns for part in column.walk()):
        if name := topic(part):
            files = {
                getattr(c, "vocabulary_file", None) for c in (found.setdefault(name, part), part)
            }
            if len(files) > 1:
                raise ConfigError(
                    f"Two columns read {part.name!r} by different vocabulary files. Use one file, "
                    "or list the other's words with `categorical_column_with_vocabulary_list`."
                )
    return found


def learn_all(
    columns: Sequence[kinds.Column],
    known: Learned,
    source: Input | None,
    *,
    others: Mapping[str, Learner] | None = None,
    batches: int | None = None,
) -> dict[str, Any]:
    """Returns `known` with all else that the columns need, from their files and one pass.

    Args:
        columns: The declared columns.
        known: What not to learn again.
        source: The training data. Without it, only files are read.
        others: Further learners to run in the same pass.
        batches: Where to stop in an iterable of batches, which may have no end.
    """
    learned, learners = dict(known), {k: v for k, v in (others or {}).items() if k not in known}
    for name, column in topics(columns).items():
        if name not in known and column.kind in BY_KIND:
            learners[name] = BY_KIND[column.kind](column)
        elif name not in known:
            learned[name] = read_vocabulary(column)
    if learners:
        learned |= _learn(learners, source, batches)
    return learned if source is None else learned | learn_raw_types(columns, learned, source)


def _learn(
    learners: Mapping[str, Learner], source: Input | None, batches: int | None
) -> dict[str, Any]:
    wanted = f"The {next(iter(learners))} must be learned from data"
    if source is None:
        raise ConfigError(f"{wanted}. Train first, or at the pure level pass `learn_from=`.")
    if not source.reiterable:
        raise DataError(
            f"{wanted} before training, but this iterator can be read only once. Pass a list, "
            "or a function that returns a new iterator."
        )
    _logger.info("Reading the data once, to learn vocabularies and statistics.")
    fields = list(dict.fromkeys(f for learner in learners.values() for f in learner.fields))
    with contextlib.closing(source.blocks(fields, batches)) as blocks:
        for records in blocks:
            for learner in learners.values():
                learner.add(records)
    return {name: learner.result() for name, learner in learners.items()}


def learn_raw_types(
    columns: Sequence[kinds.Column], known: Learned, source: Input
) -> dict[str, str]:
    """Finds which raw keys of crosses hold nothing but integers, unless a column says so.

    A cross hashes an integer and its digits differently, and a CSV file does not say which it
    holds. Settling that once keeps a model's ids the same in every format.
    """
    crosses = [p for c in columns for p in c.walk() if isinstance(p, kinds.CrossedColumn)]
    raw = {key for cross in crosses for key in cross.keys if isinstance(key, str)}
    fields = [Field(key, "any") for key in sorted(raw - _raw_types(columns, known).keys())]
    if not fields:
        return {}
    text: set[Field] = set()
    for records in source.blocks(fields) if source.dataset else [source.peek(fields)]:
        arrays = {field: values.flatten(records.columns[field])[0] for field in fields}
        text |= {f for f, a in arrays.items() if values.is_text(a) and a.null_count < len(a)}
        if len(text) == len(fields):
            break
    return {f"type of {field.key}": "string" if field in text else "digits" for field in fields}


def _raw_types(columns: Sequence[kinds.Column], learned: Learned) -> dict[str, str]:
    # `string` is also the default of columns that take integers, so it settles nothing.
    parts = (part for column in columns for part in column.walk())
    declared = [part.name for part in parts if getattr(part, "dtype", None) == "int64"]
    prefix = "type of "
    stored = {name[len(prefix) :]: t for name, t in learned.items() if name.startswith(prefix)}
    return dict.fromkeys(declared, "int64") | stored


def resolve(columns: Sequence[kinds.Column], learned: Learned) -> dict[kinds.Column, Any]:
    """Maps each column to one that has what it learned written into it.

    A topic that is not learned yet gets a stand-in, which serves to trace a model.
    """
    raw_types = _raw_types(columns, learned)
    resolved: dict[Any, Any] = {}

    def rebuild(column: Any) -> Any:
        parts: dict[str, Any] = {
            name: resolved[getattr(column, name)]
            for name in ("source_column", "categorical_column")
            if hasattr(column, name)
        }
        if isinstance(column, kinds.CrossedColumn):
            parts["keys"] = tuple(resolved.get(key, key) for key in column.keys)
            parts["raw_types"] = tuple(
                sorted((k, t) for k, t in raw_types.items() if k in column.keys)
            )
        name = topic(column)
        column = dataclasses.replace(column, **parts)
        return _with_learned(column, learned.get(name)) if name else column

    for part in (part for column in columns for part in column.walk()):
        if part not in resolved:
            resolved[part] = rebuild(part)
    return {column: resolved[column] for column in columns}


def _with_learned(column: Any, learned: Any) -> kinds.Column:
    if isinstance(column, kinds.NumericColumn):
        return scaled(column, learned)
    if isinstance(column, kinds.BucketizedColumn):
        learned = learned or {"boundaries": [0.0], "mean": [0.0]}
        source = dataclasses.replace(column.source_column, mean=tuple(learned["mean"]))
        return kinds.BucketizedColumn(source, tuple(learned["boundaries"]))
    stand_in = ["?" if column.dtype == "string" else 0]
    return kinds.VocabularyListColumn(
        column.key,
        tuple(stand_in if learned is None else learned),
        column.dtype,
        getattr(column, "default_value", -1),
        column.num_oov_buckets,
    )
