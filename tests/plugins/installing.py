"""Puts packages on the path with their metadata, as `pip install` would, and takes them off."""

import contextlib
import importlib
import sys
import tomllib
from pathlib import Path

import pytest

from estimators import registry

EXAMPLE = Path(__file__).parents[2] / "examples" / "plugin"


def package(folder, name, source):
    """Writes a project with one module, and returns its folder."""
    (folder / name).mkdir()
    (folder / name / f"{name}.py").write_text("from estimators.plugins import *\n" + source)
    (folder / name / "pyproject.toml").write_text(
        f'[project]\nname = "{name}"\nentry-points."estimators.plugins".it = "{name}"'
    )
    return folder / name


@contextlib.contextmanager
def installed(site, *projects):
    """Installs the projects in `site`. Afterwards this process has never heard of them."""
    modules = []
    for project in projects:
        declared = tomllib.loads((project / "pyproject.toml").read_text())["project"]
        points = declared["entry-points"]["estimators.plugins"]
        modules += points.values()
        info = site / f"{declared['name'].replace('-', '_')}-1.dist-info"
        info.mkdir(parents=True, exist_ok=True)
        (info / "METADATA").write_text(f"Name: {declared['name']}\nVersion: 1\n")
        lines = [f"{name} = {module}" for name, module in points.items()]
        (info / "entry_points.txt").write_text("\n".join(["[estimators.plugins]", *lines]))
    try:
        with pytest.MonkeyPatch.context() as patch:
            for folder in (site, *projects):
                patch.syspath_prepend(folder)
            forget(modules)
            yield
    finally:
        forget(modules)


def forget(modules):
    importlib.invalidate_caches()
    for cached in (registry._entry_points, registry._import_plugins, registry._package_of):
        cached.cache_clear()
    for units in registry._units.values():
        for key in [key for key, unit in units.items() if not registry.is_built_in(unit)]:
            del units[key]
    for name in [name for name in sys.modules if name.partition(".")[0] in modules]:
        del sys.modules[name]
