"""Checks the arguments of `Dataset`, and puts them in the forms that the readers take."""

import codecs
import dataclasses
import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from estimators import registry
from estimators.data import arrays, paths
from estimators.errors import ConfigError, suggest


@dataclasses.dataclass(frozen=True)
class FileOptions:
    """The arguments that decide how a source is cut into rows, fields and chunks.

    `blank_rows` is no argument. It is set for prediction, where a line of missing values is a row.
    """

    format: str | None = None
    names: tuple[str, ...] | None = None
    labels: tuple[str, ...] = ()
    skip_rows: int = 0
    skip_footer: int = 0
    allow_short_rows: bool = False
    blank_rows: bool = False
    delimiter: str | None = None
    separators: frozenset[str] = frozenset()
    quoting: bool = True
    encoding: str | None = None
    decimal: str | None = None
    shuffle_buffer: int | None = None


@dataclasses.dataclass(frozen=True)
class ValueOptions:
    """The arguments that decide what a stored value means. The mappings are by key."""

    labels: tuple[str, ...]
    na_values: frozenset[str] | None
    separators: Mapping[str, str]
    label_maps: Mapping[str, Mapping[str, Any]]
    label_thresholds: Mapping[str, float]
    skip_missing_labels: bool


def require(holds: object, name: str, expected: str, value: Any) -> None:
    if not holds:
        raise ConfigError(
            f"Dataset: `{name}` should be {expected}, but is {repr(value)[:200]}.", argument=name
        )


def check(dataset: Any) -> None:
    """Raises `ConfigError` for the first argument that is wrong."""
    source = dataset.source
    if not _is_source(source):
        raise ConfigError(
            "Dataset: `source` should be a path, a list of paths, a pandas, polars or Arrow table, "
            f"or a dict of columns, but is a {type(source).__name__}."
        )
    _count("batch_size", dataset.batch_size, 1)
    _count("cache_bytes", dataset.cache_bytes, 0)
    require(_is_integer(dataset.seed), "seed", "a whole number", dataset.seed)
    epochs = dataset.epochs
    holds = epochs in (None, "auto") or (_is_integer(epochs) and epochs >= 1)
    require(holds, "epochs", "a whole number from 1, or None for ever", epochs)
    for name in ("shuffle", "quoting", "skip_missing_labels", "allow_short_rows"):
        value = getattr(dataset, name)
        require(isinstance(value, bool | np.bool_), name, "True or False", value)
    if dataset.format is not None:
        require(isinstance(dataset.format, str), "format", "a name, such as 'csv'", dataset.format)
        registry.find("format", dataset.format)
    rate = dataset.negative_sample_rate
    holds = rate is None or (isinstance(rate, numbers.Real) and 0 < float(rate) <= 1)
    require(holds, "negative_sample_rate", "above 0 and at most 1", rate)
    key = dataset.group_by
    require(key is None or (isinstance(key, str) and key), "group_by", "the name of a field", key)
    join = dataset.join
    holds = join is None or (
        isinstance(join, Mapping)
        and all(isinstance(key, str) for key in join)
        and all(_is_source(side) or isinstance(side, type(dataset)) for side in join.values())
    )
    require(holds, "join", "a mapping such as {'item': 'items.parquet'}", join)
    file_options(dataset)
    value_options(dataset)


def _is_source(value: Any) -> bool:
    return paths.is_paths(value) or isinstance(value, Mapping) or arrays.is_frame(value)


def file_options(dataset: Any) -> FileOptions:
    require(dataset.decimal in (None, ".", ","), "decimal", "'.' or ','", dataset.decimal)
    names = None if dataset.names is None else _keys("names", dataset.names)
    require(names != () and not isinstance(dataset.names, str), "names", "a list", dataset.names)
    window = dataset.shuffle_buffer
    return FileOptions(
        format=dataset.format,
        names=names,
        labels=_keys("label", dataset.label),
        skip_rows=_count("skip_rows", dataset.skip_rows, 0),
        skip_footer=_count("skip_footer", dataset.skip_footer, 0),
        allow_short_rows=bool(dataset.allow_short_rows),
        delimiter=_delimiter(dataset.delimiter),
        separators=frozenset(_separators(dataset.separators).values()),
        quoting=bool(dataset.quoting),
        encoding=_encoding(dataset.encoding),
        decimal=dataset.decimal,
        shuffle_buffer=None if window is None else _count("shuffle_buffer", window, 1),
    )


def value_options(dataset: Any) -> ValueOptions:
    labels = _keys("label", dataset.label)
    maps = _label_maps(dataset.label_map, labels)
    thresholds = _thresholds(dataset.label_threshold, labels)
    if both := maps.keys() & thresholds.keys():
        raise ConfigError(
            f"Dataset: {min(both)!r} has both a `label_map` and a `label_threshold`. Keep one."
        )
    return ValueOptions(
        labels=labels,
        na_values=_na_values(dataset.na_values),
        separators=_separators(dataset.separators),
        label_maps=maps,
        label_thresholds=thresholds,
        skip_missing_labels=bool(dataset.skip_missing_labels),
    )


def _is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _count(name: str, value: Any, least: int) -> int:
    require(_is_integer(value) and value >= least, name, f"a whole number from {least}", value)
    return int(value)


def _keys(name: str, value: Any) -> tuple[str, ...]:
    if value is None:
        return ()
    keys = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    require(all(isinstance(key, str) for key in keys), name, "names of fields, as text", value)
    require(len(set(keys)) == len(keys), name, "free of repeats", value)
    return keys


def _delimiter(value: Any) -> str | None:
    if value is None:
        return None
    holds = isinstance(value, str) and value and not set(value) & set('"\r\n')
    require(holds, "delimiter", "text without quotes or line breaks, such as ';'", value)
    return value.replace("\\t", "\t").strip(" ") or " "


def _separators(value: Any) -> dict[str, str]:
    if value is None:
        return {}
    holds = isinstance(value, Mapping) and all(isinstance(m, str) and m for m in value.values())
    require(holds, "separators", "a mapping such as {'genres': '|'}", value)
    return dict(value)


def _encoding(value: Any) -> str | None:
    if value is None:
        return None
    try:
        "".encode(value)
        return codecs.lookup(value).name
    except (LookupError, TypeError, ValueError):
        raise ConfigError(
            f"Dataset: there is no text encoding {value!r}. Try 'utf-8', 'utf-16' or 'cp1252'.",
            argument="encoding",
        ) from None


def _na_values(value: Any) -> frozenset[str] | None:
    if value is None:
        return None
    words = [value] if isinstance(value, str | numbers.Number) else value
    holds = isinstance(words, Iterable) and not isinstance(words, Mapping)
    require(holds, "na_values", "a list of spellings", value)
    return frozenset(str(word).strip() for word in words)


def _label_maps(value: Any, labels: tuple[str, ...]) -> dict[str, dict[str, Any]]:
    if value is None:
        return {}
    require(
        isinstance(value, Mapping) and value, "label_map", "a mapping such as {'yes': 1}", value
    )
    nested = all(isinstance(item, Mapping) for item in value.values())
    maps = _by_label("label_map", value if nested else dict.fromkeys(labels, value), labels)
    return {
        label: {str(key).strip(): _label_value(item) for key, item in mapping.items()}
        for label, mapping in maps.items()
    }


def _label_value(value: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    holds = value is None or isinstance(value, str | int | float)
    require(holds, "label_map", "a mapping to numbers or words", value)
    return int(value) if isinstance(value, bool) else value


def _thresholds(value: Any, labels: tuple[str, ...]) -> dict[str, float]:
    if value is None:
        return {}
    given = value if isinstance(value, Mapping) else dict.fromkeys(labels, value)
    holds = all(isinstance(item, numbers.Real) and math.isfinite(item) for item in given.values())
    require(holds, "label_threshold", "a number", value)
    return {key: float(item) for key, item in _by_label("label_threshold", given, labels).items()}


def _by_label(name: str, given: Mapping[str, Any], labels: tuple[str, ...]) -> Mapping[str, Any]:
    for key in given:
        if labels and key not in labels:
            raise ConfigError(
                f"Dataset: `{name}` has an entry for {key!r}, which is not a label. "
                + suggest(key, labels),
                argument=name,
                value=key,
            )
    return given
