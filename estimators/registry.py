"""The one registry of what configs and saved models can name, ours and those of plug-ins."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar

from estimators.errors import ConfigError, suggest

Kind = Literal["column", "head", "metric", "model", "format"]
_Unit = TypeVar("_Unit")

_units: dict[Kind, dict[str, Any]] = {}


def register(kind: Kind, name: str) -> Callable[[_Unit], _Unit]:
    """Returns a decorator that files a class or a function under a name."""

    def add(unit: _Unit) -> _Unit:
        _units.setdefault(kind, {})[name] = unit
        return unit

    return add


def registered(kind: Kind) -> Mapping[str, Any]:
    """Returns all units of a kind by name, in the order in which they were registered."""
    _load_plugins()
    return dict(_units.get(kind, {}))


def find(kind: Kind, name: str) -> Any:
    """Returns one unit. Plug-ins are imported only if it is none of those known so far."""
    units = _units[kind] if name in _units.get(kind, ()) else registered(kind)
    if name not in units:
        raise ConfigError(f"There is no {kind} {name!r:.80}. {suggest(name, units)}")
    return units[name]


@functools.cache
def _load_plugins() -> None:
    import importlib.metadata

    for entry_point in importlib.metadata.entry_points(group="estimators.plugins"):
        entry_point.load()
