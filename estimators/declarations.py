"""An estimator's arguments as JSON, so that `load` can make it again. Code is never stored."""

import dataclasses
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from estimators import registry
from estimators.encoding.column import Column
from estimators.errors import CheckpointError
from estimators.models import ACTIVATIONS
from estimators.registry import find_stored
from estimators.step.definition import Declared

PYTHON = "python"
"""The key of a mapping that stands for code, which is never stored."""
Build = Callable[[Any], Any]
"""Makes an optimizer or a schedule from its config."""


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
    for name in ("initializer", "pretrained"):  # Only new rows need these.
        if isinstance(fields.get(name), dict):
            fields[name] = None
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


class PythonCode(Exception):
    """Part of a stored argument was code."""


def describe(value: Any, columns: Sequence[Column]) -> Any:
    """Returns JSON in which each mapping has one key, which says what it stands for."""
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, Declared):
        return {"config": value.config}
    if isinstance(value, Column):
        return {"column": columns.index(value) if value in columns else to_json(value)}
    if type(value) in (list, tuple):
        return [describe(item, columns) for item in value]
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {"dict": {key: describe(item, columns) for key, item in value.items()}}
    if (name := registry.full_name("head", type(value))) and dataclasses.is_dataclass(value):
        given = {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.init}
        given = {key: item for key, item in given.items() if key != "metrics" or item}
        return {"head": [name, describe(given, columns)]}
    if name := registry.full_name("metric", value):
        return {"metric": name}
    # A `model_fn` goes by its own name, or else by that of the class that has it.
    owners = [c for c in registry.imported("model").values() if _model_fn(c) is value]
    names = [registry.full_name("model", unit) for unit in (value, *owners)]
    names += [name for name, activation in ACTIVATIONS.items() if activation is value]
    return next(({"function": name} for name in names if name), python_object(value))


def rebuild(stored: Any, columns: Sequence[Column], build: Build) -> Any:
    """Undoes `describe`. Raises `PythonCode` if any part of the value was code."""
    if isinstance(stored, list):
        return [rebuild(item, columns, build) for item in stored]
    if not isinstance(stored, dict):
        return stored
    ((tag, content),) = stored.items()
    if tag == PYTHON:
        raise PythonCode(content)
    if tag == "config":
        return Declared(build(content), content)
    if tag == "column":
        return columns[content] if isinstance(content, int) else from_json(content)
    if tag == "dict":
        return {key: rebuild(item, columns, build) for key, item in content.items()}
    if tag == "head":
        return registry.find_stored("head", content[0])(**rebuild(content[1], columns, build))
    if tag == "metric":
        return registry.find_stored("metric", content)
    return ACTIVATIONS.get(content) or _model_fn(registry.find_stored("model", content))


class StoredModel:
    """Rebuilds what a checkpoint or an export declares, and asks for the parts that were code.

    Attributes:
        columns: The stored columns in their order, each replaced by the given one of that name.
    """

    def __init__(self, columns: Any, given: Iterable[Column] | None, build: Build) -> None:
        replacements = {(c.kind, c.name): c for c in given or () if isinstance(c, Column)}
        stored = from_json(columns, need_code=given is None)
        self.columns = [replacements.get((c.kind, c.name), c) for c in stored]
        self._build = build

    def params(self, stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
        lacking = [key for key in stored if key not in given]
        return {k: self.argument(stored[k], f"params={{{k!r}: ...}}") for k in lacking} | {**given}

    def argument(self, stored: Any, remedy: str) -> Any:
        try:
            return rebuild(stored, self.columns, self._build)
        except PythonCode as code:
            raise CheckpointError(
                f"The model's `{code}` was Python code, which is never stored. Pass it again, as "
                f"in `load(path, {remedy})`."
            ) from None


def _model_fn(unit: Any) -> Any:
    return getattr(unit, "model_fn", unit)
