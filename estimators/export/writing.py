"""Writes an export.

A version holds `export.json`, with the format's number, and two checkpoints: `weights`, with the
declaration and all that was learned, and `graphs`, whose arrays are serialized graphs.
"""

import dataclasses
import functools
import importlib.util
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from estimators import declarations
from estimators.checkpoint import LazyArray, write_checkpoint
from estimators.errors import ConfigError, suggest
from estimators.export import graphs, normalizers, versions
from estimators.heads import ModeKeys
from estimators.step import state_arrays
from estimators.training import compatibility
from estimators.training.session import Session

_FORMATS = ("estimators", "saved_model")


def export_model(session: Session, path: str | os.PathLike[str], format: str = "estimators") -> str:
    """Writes the session's model as the next version under `path`, and returns that folder."""
    if format not in _FORMATS:
        raise ConfigError(f"There is no export format {format!r}. {suggest(format, _FORMATS)}")
    if format == "saved_model" and not importlib.util.find_spec("tensorflow"):
        raise ConfigError("A SavedModel needs TensorFlow: pip install 'jax-estimators[tensorflow]'")
    session.open(ModeKeys.PREDICT, None)
    arrays = {key: a for key, a in session.arrays().items() if not state_arrays.is_slot(key)}
    if format == "saved_model":
        from estimators.export.saved_model import write_saved_model

        write = functools.partial(write_saved_model, session.steps.model, session.notes, arrays)
    else:
        write = functools.partial(_write, session, arrays)
    return os.fspath(versions.add_version(path, write))


def _write(session: Session, arrays: Mapping[str, LazyArray], folder: Path) -> None:
    model = session.steps.model
    notes = {
        key: own for key, own in session.notes.items() if key in ("dataset", "layout", "plain")
    }
    traced = graphs.trace(model, notes)
    mentions, bucketized = normalizers.number(model.recipe.columns)
    exported = {f"predict/{i}": graph for i, graph in enumerate(traced.exported)}
    exported |= {f"normalizer/{i}": graphs.trace_normalizer(c) for i, c in bucketized.items()}
    interface: dict[str, Any] = {
        "shapes": dataclasses.asdict(traced.shapes),
        "variables": traced.variables,
        "keys": traced.keys,
        "head": declarations.describe(traced.head, ()),
        "sequence_groups": traced.sequence_groups,
        "normalizers": mentions,
    }
    declaration = {
        **compatibility.meaning(model),
        "learned": model.learned,
        "notes": notes,
        "model_fn": declarations.describe(model.recipe.model_fn, model.recipe.columns),
        "params": {
            name: declarations.describe(value, model.recipe.columns)
            for name, value in model.recipe.params.items()
        },
        "precision": session.config.precision,
    }
    serialized = {name: np.frombuffer(g.serialize(), np.uint8) for name, g in exported.items()}
    write_checkpoint(folder / versions.GRAPHS, serialized, interface)
    write_checkpoint(folder / versions.WEIGHTS, arrays, declaration)
    with (folder / versions.MANIFEST).open("w") as file:
        json.dump({"format_version": versions.FORMAT_VERSION, "jax": jax.__version__}, file)
        file.flush()
        os.fsync(file.fileno())
