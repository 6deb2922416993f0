"""Columns as JSON, for checkpoints."""

import dataclasses
from typing import Any

from estimators.encoding.column import Column
from estimators.errors import CheckpointError
from estimators.registry import find_stored

PYTHON = "python"
"""The key of a mapping that stands for code, which is never stored."""


def python_object(value: object) -> dict[str, str]:
    return {PYTHON: getattr(value, "__qualname__", type(value).__qualname__)}


def to_json(value: Any) -> Any:
    if isinstance(value, Column):
        fields = dataclasses.fields(value)
        return {"kind": value.kind} | {f.name: to_json(getattr(value, f.name)) for f in fields}
    if isinstance(value, tuple | list):
        nested = any(isinstance(item, Column | tuple) for item in value)
        return [to_json(item) for item in value] if nested else list(value)
    return python_object(value) if callable(value) else value


def from_json(value: Any, *, need_code: bool = True) -> Any:
    """Rebuilds columns. Unless `need_code`, a normalizer that was code gets a stand-in."""
    if isinstance(value, list):
        return tuple(from_json(item, need_code=need_code) for item in value)
    if not isinstance(value, dict):
        return value
    fields = dict(value)
    kind = find_stored("column", fields.pop("kind"))
    if isinstance(fields.get("initializer"), dict):  # Only a new model needs it.
        fields["initializer"] = None
    if isinstance(fields.get("normalizer_fn"), dict):
        if need_code:
            raise CheckpointError(
                f"The `normalizer_fn` of column {fields['key']!r} was Python code, which is never "
                "stored. Pass the columns again: `load(path, feature_columns=...)`."
            )
        fields["normalizer_fn"] = _absent_normalizer
    return kind(**{name: from_json(item, need_code=need_code) for name, item in fields.items()})


def _absent_normalizer(_: Any) -> Any:
    raise CheckpointError("A stored column's `normalizer_fn` was Python code, and cannot be run.")
