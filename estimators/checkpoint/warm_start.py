"""Works out what a warm start overwrites in a new model."""

import dataclasses
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from estimators.checkpoint import vocabulary
from estimators.checkpoint.arrays import LazyArray, cast, take
from estimators.checkpoint.keys import slot_key, split_key
from estimators.checkpoint.opening import open_checkpoint
from estimators.checkpoint.settings import EVERYTHING, WarmStartSettings, matches, patterns
from estimators.checkpoint.sources import STEP, Source, WarmStartSource, as_settings, open_source
from estimators.checkpoint.tensorflow.contrib import InputColumn
from estimators.checkpoint.tensorflow.slots import is_setting
from estimators.checkpoint.tensorflow.variables import our_name, scoped
from estimators.errors import CheckpointError, suggest

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class _Origin:
    """A variable's name in the source and, if its vocabulary changed, its rows there."""

    name: str
    info: vocabulary.VocabInfo | None
    indices: np.ndarray | None


def plan_warm_start(
    source: WarmStartSource,
    fresh: Mapping[str, LazyArray],
    input_widths: Sequence[InputColumn] = (),
) -> dict[str, LazyArray]:
    """Returns the arrays to overwrite in a new model, in its dtypes. No table is read yet.

    Args:
        source: A path, `WarmStartSettings`, or a dict from names to arrays.
        fresh: The new model's initial variables and slots.
        input_widths: Its dense inputs, in order; needed for `tf.contrib.learn`.
    """
    settings = as_settings(source)
    opened = open_source(settings, fresh, input_widths)
    variables = [key for key in fresh if split_key(key)[1] is None and key != STEP]
    origins, lacking = _origins(settings, opened, fresh, variables)
    unused = _check_names(source, opened, fresh, origins) if isinstance(source, Mapping) else []
    if not origins:
        raise CheckpointError(
            f"No variable of the model is in {opened.label}. The model has "
            f"{_describe_some(variables)}, and the source {_describe_some(opened.arrays)}. "
            "See `var_name_to_prev_var_name`."
        )
    arrays = {name: _variable(name, origins[name], opened, fresh[name]) for name in origins}
    if settings.include_slots:
        slots, absent = _slots(origins, opened, fresh, strict=isinstance(source, Mapping))
        arrays |= slots
        if not isinstance(source, Mapping) or any(split_key(key)[1] for key in opened.arrays):
            lacking += absent
        if opened.step is not None and STEP in fresh:
            arrays[STEP] = np.full(fresh[STEP].shape, opened.step, fresh[STEP].dtype)
    if any(name.endswith("centered_bias_weight") for name in opened.arrays):
        warnings.warn(
            f"{opened.label} has a `centered_bias_weight`, which is not brought along. Add it "
            "to the bias of the logits to get TensorFlow's predictions.",
            stacklevel=2,
        )
    if lacking:
        warnings.warn(
            f"Not in {opened.label}, so starting afresh: {_describe_all(lacking)}.", stacklevel=2
        )
    if unused:
        warnings.warn(f"The optimizer has no use for {_describe_all(unused)}.", stacklevel=2)
    return {key: arrays[key] for key in fresh if key in arrays}


def source_metadata(source: WarmStartSource) -> dict[str, Any]:
    """Returns the metadata of a warm start's source; empty unless it is one of our checkpoints."""
    given = as_settings(source).ckpt_to_initialize_from
    return {} if isinstance(given, Mapping) else open_checkpoint(given).metadata


def selects(source: WarmStartSource, variable: str) -> bool:
    """Whether a warm start asks for one of our variables, and its source holds it."""
    settings = as_settings(source)
    opened = open_source(settings, [variable], ())
    renames = settings.var_name_to_prev_var_name or {}
    name = next((renames[key] for key in renames if resolve_name(key, [variable])), variable)
    return _is_selected(settings, opened, variable) and opened.find(name) is not None


def _is_selected(settings: WarmStartSettings, source: Source, variable: str) -> bool:
    if not patterns(settings):
        return any(resolve_name(key, [variable]) for key in settings.var_name_to_vocab_info or {})
    return any(matches(p, variable, source.from_tensorflow) for p in patterns(settings))


def resolve_name(name: str, variables: Collection[str]) -> str | None:
    """Returns the variable that a name means, in our spelling or TensorFlow's."""
    if name in variables:
        return name
    ours = our_name(name.removesuffix(":0"))
    return next((variable for variable in variables if ours in (variable, scoped(variable))), None)


def _by_variable(
    field: str, given: Mapping[str, T] | None, variables: list[str], chosen: list[str]
) -> dict[str, T]:
    resolved = {}
    for name, value in (given or {}).items():
        variable = resolve_name(name, variables)
        if variable is None:
            raise CheckpointError(
                f"`{field}` names {name!r}, which the model lacks. {suggest(name, variables)}"
            )
        if variable not in chosen:
            raise CheckpointError(f"`{field}` names {name!r}, which `vars_to_warm_start` omits.")
        resolved[variable] = value
    return resolved


def _origins(
    settings: WarmStartSettings,
    source: Source,
    fresh: Mapping[str, LazyArray],
    variables: list[str],
) -> tuple[dict[str, _Origin], list[str]]:
    """Returns where each chosen variable comes from, and those that the source lacks."""
    for pattern in patterns(settings):
        if not any(matches(pattern, variable, source.from_tensorflow) for variable in variables):
            raise CheckpointError(
                f"`vars_to_warm_start`: {pattern!r} matches the start of no variable's name. "
                + suggest(pattern, variables)
            )
    chosen = [variable for variable in variables if _is_selected(settings, source, variable)]
    infos = _by_variable(
        "var_name_to_vocab_info", settings.var_name_to_vocab_info, variables, chosen
    )
    renames = _by_variable(
        "var_name_to_prev_var_name", settings.var_name_to_prev_var_name, variables, chosen
    )
    origins, lacking = {}, []
    for variable in chosen:
        wanted, info = renames.get(variable, variable), infos.get(variable)
        name = source.find(wanted)
        if name is not None:
            old = source.arrays[name]
            indices = vocabulary.old_indices(variable, info, old, fresh[variable]) if info else None
            origins[variable] = _Origin(name, info, indices)
        elif EVERYTHING in patterns(settings) and not info and variable not in renames:
            lacking.append(variable)
        else:
            held = [key for key in source.arrays if split_key(key)[1] is None]
            raise CheckpointError(f"{wanted!r} is not in {source.label}. {suggest(wanted, held)}")
    return origins, lacking


def _check_names(
    given: Mapping[str, Any],
    source: Source,
    fresh: Mapping[str, LazyArray],
    origins: Mapping[str, _Origin],
) -> list[str]:
    """Raises for a name that the model lacks, and returns TensorFlow's unused slots."""
    variables = {origin.name: variable for variable, origin in origins.items()}
    unused = []
    for key in source.arrays:
        variable, slot = split_key(key)
        if key in fresh or key in variables or key == STEP or is_setting(key):
            continue
        if slot is None or key in given or not (variable is None or variable in variables):
            raise CheckpointError(
                f"The warm start names {key!r}, which the model lacks. {suggest(key, fresh)}"
            )
        if variable is not None and slot_key(variables[variable], slot) not in fresh:
            unused.append(key)
    return unused


def _variable(name: str, origin: _Origin, source: Source, fresh: LazyArray) -> LazyArray:
    old = source.arrays[origin.name]
    if origin.info is None or origin.indices is None:
        return _unmapped(name, old, source, fresh)
    fill = vocabulary.backup(name, origin.info, fresh)
    return take(old, origin.indices, fill, origin.info.axis)


def _unmapped(key: str, old: LazyArray, source: Source, fresh: LazyArray) -> LazyArray:
    if old.shape != fresh.shape:
        raise CheckpointError(
            f"{_describe(key)} has the shape {list(fresh.shape)} in the model, but "
            f"{list(old.shape)} in {source.label}. Leave it out by `vars_to_warm_start` or, "
            "if its vocabulary has changed, give it a `VocabInfo`."
        )
    if old.dtype.kind in "OSUcMm":
        raise CheckpointError(f"{_describe(key)} in {source.label} holds {old.dtype}, not numbers.")
    return cast(old, fresh.dtype)


def _slots(
    origins: Mapping[str, _Origin], source: Source, fresh: Mapping[str, LazyArray], strict: bool
) -> tuple[dict[str, LazyArray], list[str]]:
    """Returns the slots that the source has for the chosen variables, and those it lacks."""
    arrays, lacking = {}, []
    for key, new in fresh.items():
        variable, slot = split_key(key)
        if slot is None or not (variable is None or variable in origins):
            continue
        origin = None if variable is None else origins[variable]
        old = (
            source.arrays.get(slot_key(origin.name, slot)) if origin else _shared_slot(slot, source)
        )
        if old is not None and origin and (moved := _remapped_slot(old, new, origin, source)):
            arrays[key] = moved
        elif old is not None and (strict or old.shape == new.shape):
            arrays[key] = _unmapped(key, old, source, new)
        else:
            lacking.append(key)
    return arrays, lacking


def _shared_slot(slot: str, source: Source) -> LazyArray | None:
    """Returns optimizer state that belongs to no variable. TensorFlow has only one step count."""
    from estimators.optimizers.slots import Slot, counts

    found = source.arrays.get(slot_key(None, slot))
    if found is not None or not source.from_tensorflow or not counts([Slot(None, slot)]):
        return found
    if slot.startswith("ScaleByAdam/") and all(split_key(key)[1] != "mu" for key in source.arrays):
        return None  # Moments that start afresh need the bias correction of a first step.
    step = None if source.step is None else np.asarray(source.step)
    return source.arrays.get(slot_key(None, "count"), step)


def _remapped_slot(
    old: LazyArray, new: LazyArray, origin: _Origin, source: Source
) -> LazyArray | None:
    """Returns a slot remapped like its variable, if it has a value for each word."""
    if origin.info is None or origin.indices is None:
        return None
    axis = origin.info.axis
    sizes = (source.arrays[origin.name].shape[axis], len(origin.indices))
    if vocabulary.fits(old.shape, new.shape, axis) and (old.shape[axis], new.shape[axis]) == sizes:
        return take(old, origin.indices, new, axis)
    return None


def _describe(key: str) -> str:
    variable, slot = split_key(key)
    if slot is None:
        return repr(key)
    return f"slot {slot!r}" + ("" if variable is None else f" of {variable!r}")


def _describe_all(keys: Iterable[str]) -> str:
    return ", ".join(map(_describe, keys))


def _describe_some(keys: Collection[str]) -> str:
    return _describe_all(list(keys)[:5]) + (f" and {len(keys) - 5} more" if len(keys) > 5 else "")
