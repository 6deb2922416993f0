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
from estimators.errors import ConfigError, check_choice
from estimators.export import graphs, versions
from estimators.feeding.training_data import TrainingData
from estimators.persistence import compatibility
from estimators.step.model import Model


def check_format(format: str) -> None:
    check_choice("format", format, ("estimators", "saved_model"))
    if format == "saved_model" and not importlib.util.find_spec("tensorflow"):
        raise ConfigError("A SavedModel needs TensorFlow: pip install 'jax-estimators[tensorflow]'")


def export_model(
    model: Model,
    variables: Mapping[str, LazyArray],
    data: TrainingData,
    path: str | os.PathLike[str],
    format: str,
) -> str:
    """Writes a model as the next version under `path`, and returns that folder."""
    write = _write
    if format == "saved_model":
        from estimators.export.saved_model import write_saved_model as write
    return os.fspath(versions.add_version(path, functools.partial(write, model, variables, data)))


def _write(model: Model, arrays: Mapping[str, LazyArray], data: TrainingData, folder: Path) -> None:
    traced = graphs.trace(model, data)
    mentions, bucketized = graphs.number_normalizers(model.definition.columns)
    exported = {f"predict/{i}": graph for i, graph in enumerate(traced.exported)}
    exported |= {f"normalizer/{i}": graphs.trace_normalizer(c) for i, c in bucketized.items()}
    interface: dict[str, Any] = {
        "shapes": dataclasses.asdict(traced.shapes),
        "variables": traced.variables,
        "keys": traced.keys,
        "head": declarations.describe(traced.head, ()),
        "sequence_groups": traced.sequence_groups,
        "normalizers": mentions,
        "independent": traced.independent,
    }
    declaration = {
        **compatibility.declaration(model),
        "learned": model.learned,
        "notes": data.to_json(),
        "model_fn": declarations.describe(model.definition.model_fn, model.definition.columns),
        "params": {
            name: declarations.describe(value, model.definition.columns)
            for name, value in model.definition.params.items()
        },
        "precision": model.precision,
    }
    serialized = {name: np.frombuffer(g.serialize(), np.uint8) for name, g in exported.items()}
    write_checkpoint(folder / versions.GRAPHS, serialized, interface)
    write_checkpoint(folder / versions.WEIGHTS, arrays, declaration)
    with (folder / versions.MANIFEST).open("w") as file:
        json.dump({"format_version": versions.FORMAT_VERSION, "jax": jax.__version__}, file)
        file.flush()
        os.fsync(file.fileno())
