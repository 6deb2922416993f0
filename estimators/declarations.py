"""An estimator's arguments as JSON, so that `load` can make it again. Code is never stored."""

import dataclasses
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from estimators import heads, models
from estimators.feature_column import Column
from estimators.feature_column.stored import PYTHON, from_json, python_object, to_json
from estimators.models.parts import ACTIVATIONS
from estimators.step.definition import Declared

_FUNCTIONS = {name: getattr(models, name) for name in models.__all__} | ACTIVATIONS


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
    is_our_head = getattr(heads, type(value).__name__, None) is type(value)
    if is_our_head and dataclasses.is_dataclass(value):
        given = {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.init}
        return {"head": [type(value).__name__, describe(given, columns)]}
    for name, function in _FUNCTIONS.items():
        if value is function:
            return {"function": name}
    return python_object(value)


def rebuild(stored: Any, columns: Sequence[Column], build: Callable[[Any], Any]) -> Any:
    """Undoes `describe`. `build` makes an optimizer or a schedule from its config.

    Raises:
        PythonCode: If any part of the value was code.
    """
    if isinstance(stored, list):
        return [rebuild(item, columns, build) for item in stored]
    if not isinstance(stored, dict):
        return stored
    ((kind, content),) = stored.items()
    if kind == PYTHON:
        raise PythonCode(content)
    if kind == "config":
        return Declared(build(content), content)
    if kind == "column":
        return columns[content] if isinstance(content, int) else from_json(content)
    if kind == "dict":
        return {key: rebuild(item, columns, build) for key, item in content.items()}
    if kind == "head":
        classes = {name: getattr(heads, name) for name in heads.__all__ if name.endswith("Head")}
        return classes[content[0]](**rebuild(content[1], columns, build))
    return _FUNCTIONS[content]
