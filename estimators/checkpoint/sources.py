"""Opens what a warm start reads from, under our names."""

import dataclasses
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from estimators.checkpoint.arrays import LazyArray, RowReader
from estimators.checkpoint.opening import open_checkpoint
from estimators.checkpoint.settings import WarmStartSettings
from estimators.checkpoint.tensorflow.bundle import ATTRIBUTE
from estimators.checkpoint.tensorflow.contrib import InputColumn
from estimators.checkpoint.tensorflow.translation import translate
from estimators.checkpoint.tensorflow.variables import our_name, scoped
from estimators.errors import CheckpointError

WarmStartSource = str | os.PathLike[str] | WarmStartSettings | Mapping[str, Any]

STEP = "global_step"


@dataclasses.dataclass(frozen=True)
class Source:
    """The arrays that a warm start may take. `label` says where they are, for messages."""

    label: str
    arrays: Mapping[str, LazyArray]
    step: int | None
    from_tensorflow: bool

    def find(self, variable: str) -> str | None:
        """Returns the name under which this holds a variable, given ours or TensorFlow's."""
        names = [variable, our_name(ATTRIBUTE.sub("", variable.removesuffix(":0")))]
        if self.from_tensorflow:
            # TensorFlow stores a shared table that the user has named under that name alone.
            names += [scoped(variable), variable.removeprefix("embeddings/")]
        return next((name for name in names if name in self.arrays), None)


def as_settings(source: WarmStartSource) -> WarmStartSettings:
    """Returns the settings that a bare path or dict stands for."""
    if isinstance(source, WarmStartSettings):
        return source
    return WarmStartSettings(source, include_slots=isinstance(source, Mapping))


def open_source(
    settings: WarmStartSettings, ours: Collection[str], inputs: Sequence[InputColumn]
) -> Source:
    """Opens the source of a warm start. In a dict, the names in `ours` are not translated."""
    given = settings.ckpt_to_initialize_from
    if isinstance(given, Mapping):
        arrays = {name: _as_array(name, value) for name, value in given.items()}
        own = {n: arrays.pop(n) for n in list(arrays) if n in ours and our_name(n) != n}
        translated = {**translate(arrays, inputs), **own}
        foreign = any(name not in translated for name in given)
        return Source("the dict of arrays", translated, _step(translated), foreign)
    checkpoint = open_checkpoint(given)
    foreign = checkpoint.format == "tensorflow"
    found = translate(checkpoint.arrays, inputs) if foreign else checkpoint.arrays
    return Source(str(checkpoint.path), found, checkpoint.step, foreign)


def _as_array(name: object, value: Any) -> LazyArray:
    if not isinstance(name, str):
        raise CheckpointError(f"A warm start's dict is keyed by variable names, got {name!r}.")
    try:
        return value if isinstance(value, RowReader) else np.asarray(value)
    except ValueError as error:
        raise CheckpointError(f"{name!r} in the warm start is not an array: {error}") from error


def _step(arrays: Mapping[str, LazyArray]) -> int | None:
    if STEP not in arrays:
        return None
    step = np.asarray(arrays[STEP][...])
    if step.shape or step.dtype.kind not in "iuf" or not (step >= 0 and step % 1 == 0):
        raise CheckpointError(f"{STEP!r} must be a whole number from 0, got {step!r}.")
    return int(step)
