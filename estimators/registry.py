"""The one registry of what configs and saved models can name, ours and those of plug-ins.

A unit is a class or a function. Its full name is `package:name` if a plug-in registered it, which
is what a saved model stores, and which settles a clash between two packages.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any, Literal, TypeVar, get_args

from estimators.errors import CheckpointError, ConfigError, suggest

Kind = Literal["column", "head", "metric", "model", "format"]
_Unit = TypeVar("_Unit", bound=Callable[..., Any])

_logger = logging.getLogger(__name__)
# There is no lock, which could deadlock with that of an import. Readers take a copy.
_units: dict[Kind, dict[tuple[str, str], Any]] = {kind: {} for kind in get_args(Kind)}


def register(kind: Kind, name: str | None = None) -> Callable[[_Unit], _Unit]:
    """Returns a decorator that lets configs and saved models name a class or a function.

    Args:
        kind: `"column"`, `"head"`, `"metric"`, `"model"` or `"format"`.
        name: Left out, it is the name of the class or function. Saved models store it.
    """
    if kind not in _units:
        raise ConfigError(f"There is no kind of plug-in {kind!r:.80}. {suggest(kind, _units)}")
    if name is not None and not (isinstance(name, str) and name and ":" not in name):
        raise ConfigError(f"The name of a {kind} must be text with no colon, not {name!r:.80}.")

    def add(unit: _Unit) -> _Unit:
        own = name or unit.__name__
        for (taken, module), other in _units[kind].copy().items():
            # A module may register a name again, as when a notebook's cell is run twice.
            clash = taken == own and module != unit.__module__
            if clash and _full_name(own, other) == _full_name(own, unit):
                raise ConfigError(f"{module} has a {kind} {own!r} already. Choose another name.")
        _units[kind][own, unit.__module__] = unit
        return unit

    return add


def is_built_in(unit: Any) -> bool:
    return str(unit.__module__).startswith("estimators.")


def imported(kind: Kind) -> dict[str, Any]:
    """Returns the units that have been imported so far, ours first.

    A name that is ours stays ours. Any other unit that shares its name goes by its full name.
    """
    entries = sorted(_units[kind].copy().items(), key=lambda entry: not is_built_in(entry[1]))
    names = [name for (name, _), _ in entries]
    return {
        name if is_built_in(unit) or names.count(name) == 1 else _full_name(name, unit): unit
        for (name, _), unit in entries
    }


def registered(kind: Kind) -> dict[str, Any]:
    """Imports all plug-ins, and returns all units of a kind by name."""
    _import_plugins()
    return imported(kind)


def find(kind: Kind, name: str) -> Any:
    """Returns the unit with a name or a full name. Ours are found without importing plug-ins."""
    unit = imported(kind).get(name)
    if unit and is_built_in(unit):
        return unit
    units = registered(kind)
    units |= {full_name(kind, unit): unit for unit in units.values()} if ":" in name else {}
    if name not in units:
        hint = advice(name, units, suggest(name, units))
        raise ConfigError(f"There is no {kind} {name!r:.80}. {hint}", value=name)
    return units[name]


def find_stored(kind: Kind, stored: str) -> Any:
    """Returns the unit whose full name a saved model holds, or says which package to install."""
    package, _, name = stored.rpartition(":")
    try:
        return find(kind, stored)
    except ConfigError:
        remedy = "Upgrade jax-estimators, or first import the code that registers it."
        if package in _import_plugins():
            remedy = _import_plugins()[package]
        elif package:
            remedy = f"Install the package {package!r}, which has it."
        raise CheckpointError(f"The saved model needs the {kind} {name!r}. {remedy}") from None


def full_name(kind: Kind, unit: Any) -> str:
    """Returns the name that a saved model stores, or `""` if the unit is not registered."""
    names = (name for (name, _), own in _units[kind].copy().items() if own is unit)
    return next((_full_name(name, unit) for name in names), "")


def advice(name: str, names: Any, otherwise: str) -> str:
    """Explains why a name is not among `names`: packages clash over it, or one failed to import."""
    clashing = [repr(full) for full in sorted(names) if full.endswith(f":{name}")]
    hint = f"Several packages have one. Say {' or '.join(clashing)}." if clashing else otherwise
    absent = [] if clashing or hint.startswith("Did") else ["If a plug-in has it, install that."]
    return " ".join([hint, *absent, *_import_plugins().values()])


def _full_name(name: str, unit: Any) -> str:
    package = None if is_built_in(unit) else _package_of(unit.__module__)
    return f"{package}:{name}" if package else name


@functools.cache
def _package_of(module: str) -> str | None:
    """Returns the distribution whose entry point is nearest to a module, in the same package."""
    package = module
    while package:
        for point in _entry_points():
            if f"{point.module}.".startswith(f"{package}."):
                return point.dist.name
        package = package.rpartition(".")[0]
    return None


@functools.cache
def _entry_points() -> Any:
    import importlib.metadata  # It is slow to import, and most programs never come here.

    return importlib.metadata.entry_points(group="estimators.plugins")


@functools.cache
def _import_plugins() -> dict[str, str]:
    """Imports every plug-in. Returns a message for each package that failed."""
    failures = {}
    for point in _entry_points():
        try:
            point.load()
        except Exception as error:
            package = point.dist.name
            failures[package] = f"The plug-in {package!r} failed to import: {error!r}."
            _logger.warning("%s", failures[package])
    return failures
