"""Starts a new model from another's variables, and from what its columns learned."""

import dataclasses
import functools
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import jax

from estimators import checkpoint
from estimators.checkpoint import InputColumn, VocabInfo, WarmStartSettings, WarmStartSource
from estimators.checkpoint.warm_start import as_settings, resolve_name
from estimators.declarations import from_json
from estimators.encoding import learning
from estimators.encoding.batch import Batch
from estimators.encoding.column import (
    Column,
    ids_of,
)
from estimators.feature_column.composite import undecorated
from estimators.feature_column.dense import EmbeddingColumn
from estimators.feature_column.vocabulary import LearnedVocabularyColumn, VocabularyListColumn
from estimators.files import AnyPath
from estimators.persistence import state_arrays
from estimators.step.definition import ModelDefinition, variable_name
from estimators.step.model import Model
from estimators.step.steps import Steps, TrainState
from estimators.tables.stack import Stacked

_Result = TypeVar("_Result")
_CONTRIB_KINDS = ("crossed", "identity", "vocabulary_list", "vocabulary_file", "weighted")


def from_sound_checkpoint(
    source: WarmStartSource | None, use: Callable[[WarmStartSource | None], _Result]
) -> _Result:
    """Returns `use(source)`, with a model folder replaced by its newest sound checkpoint."""
    settings = None if source is None else as_settings(source)
    if settings is None or isinstance(path := settings.ckpt_to_initialize_from, Mapping):
        return use(source)

    def start_from(found: checkpoint.Checkpoint) -> _Result:
        return use(dataclasses.replace(settings, ckpt_to_initialize_from=found.path))

    return checkpoint.read_checkpoint(path, start_from)


def inherited(definition: ModelDefinition, source: WarmStartSource | None) -> dict[str, Any]:
    """Returns what the source learned from data, except for tables that start afresh.

    Vocabulary files are read anew, and the rows of their words are moved to their new places.
    """
    learned = {} if source is None else checkpoint.source_metadata(source).get("learned", {})
    if source is None or not learned:
        return {}
    settings = as_settings(source)
    tables = [column for column in definition.columns if ids_of(column)]
    brought = [c for c in tables if checkpoint.selects(settings, variable_name(c))]
    fresh = [c for c in tables if isinstance(c, EmbeddingColumn) and c not in brought]
    dropped = learning.learning_columns(fresh).keys() - learning.learning_columns(brought).keys()
    return {
        key: value
        for key, value in learned.items()
        if key not in dropped and not key.startswith("vocabulary file")
    }


def start(
    steps: Steps, key: jax.Array, sample: Batch, source: WarmStartSource | None
) -> TrainState:
    """Returns a new state, with the tables that columns name and then `source` written over it."""
    state = steps.init(key, sample)
    for settings in _sources(steps.model, source):
        stored = state_arrays.stored_of(steps, state)
        state = state._replace(variables={}, slots=())  # So that what is replaced is freed.
        state = _overwrite(steps, state, stored, settings)
    return state


def _overwrite(
    steps: Steps, state: TrainState, stored: Stacked, source: WarmStartSource
) -> TrainState:
    """Writes the source over the variables in place, and then over slots that start from those."""
    fresh = state_arrays.to_arrays(steps, state, stored)
    del fresh[state_arrays.KEY]
    arrays = checkpoint.plan_warm_start(source, fresh, _dense_inputs(steps.model))
    stored.arrays = {k: array for k, array in stored.arrays.items() if not state_arrays.is_slot(k)}
    for name, like in steps.structure.shapes.items():
        if name in arrays:
            steps.tables.load(stored, name, like, arrays.pop(name))
    stored.arrays |= steps.storage.create_slots(stored.arrays)  # Some optimizers copy variables.
    return state_arrays.load(steps, state, stored, arrays)[0]


def _sources(model: Model, source: WarmStartSource | None) -> Iterator[WarmStartSource]:
    tables = {
        c.table_name: c
        for c in model.definition.columns
        if getattr(c, "ckpt_to_load_from", None) and isinstance(c, EmbeddingColumn)
    }
    for name, column in tables.items():
        renamed = {name: str(column.tensor_name_in_ckpt)}
        verify = functools.partial(_verified_path, variable=renamed[name])
        path = checkpoint.read_checkpoint(str(column.ckpt_to_load_from), verify)
        yield WarmStartSettings(path, [re.escape(name) + "$"], None, renamed)
    if isinstance(source, Mapping):
        yield source
    elif source is not None:
        yield _with_vocabulary_changes(model, as_settings(source))


def _verified_path(found: checkpoint.Checkpoint, variable: str) -> AnyPath:
    """Reads one variable, if the checkpoint has it by that name, so that any damage shows now."""
    if (array := found.arrays.get(variable)) is not None:
        for rows in checkpoint.row_blocks(array):
            array[rows]
    return found.path


def _with_vocabulary_changes(model: Model, settings: WarmStartSettings) -> WarmStartSettings:
    """One of our own checkpoints says which words it had, so no `VocabInfo` need be given."""
    metadata = checkpoint.source_metadata(settings)
    stored = from_json(metadata.get("columns", []), need_code=False)
    resolved = learning.resolve(stored, metadata.get("learned", {}))
    _warn_of_unmapped_weights(model, resolved, metadata.get("head", {}))
    old = _vocabularies(resolved)
    given = dict(settings.var_name_to_vocab_info or {})
    renames = settings.var_name_to_prev_var_name or {}
    learned = {
        variable_name(column)
        for column in model.definition.columns
        if any(isinstance(part, LearnedVocabularyColumn) for part in column.walk())
    }
    for name, new in _vocabularies(model.resolved).items():
        if keys := [key for key in given if resolve_name(key, [name])]:
            if name in learned and given[keys[0]].axis == 0:  # The user cannot know its order.
                words: Any = {
                    "new_vocab": new.vocabulary_list,
                    "num_oov_buckets": new.num_oov_buckets,
                }
                given[keys[0]] = dataclasses.replace(given[keys[0]], new_vocab_size=-1, **words)
            continue
        previous = next((renames[key] for key in renames if resolve_name(key, [name])), name)
        found = resolve_name(previous, old)
        if found and old[found] != new and checkpoint.selects(settings, name):
            old_words = old[found].vocabulary_list
            given[name] = VocabInfo(new.vocabulary_list, -1, new.num_oov_buckets, old_words)
    return dataclasses.replace(settings, var_name_to_vocab_info=given or None)


def _warn_of_unmapped_weights(model: Model, old: Mapping[Any, Column], head: Any) -> None:
    """Warns where a vocabulary changed, but weights cannot be moved to their words' new ids."""

    def words(columns: Iterable[Column]) -> dict[str, list[Any]]:
        return {
            f"the column {column.name!r}": [
                getattr(p, "vocabulary_list", ()) for p in column.walk()
            ]
            for column in columns
            if any(part.kind in ("crossed", "indicator") for part in column.walk())
        }

    before, after = words(old.values()), words(model.resolved.values())
    if head.get("label_vocabulary") and (labels := getattr(model.head, "label_vocabulary", None)):
        before["the label"], after["the label"] = head["label_vocabulary"], list(labels)
    if changed := [name for name in after if before.get(name, after[name]) != after[name]]:
        warnings.warn(
            f"The vocabulary of {', '.join(changed)} differs from the warm start's. Weights of "
            "crosses and of dense layers do not follow their words: leave them out with "
            "`vars_to_warm_start`.",
            stacklevel=2,
        )


def _vocabularies(resolved: Mapping[Any, Column]) -> dict[str, VocabularyListColumn]:
    """Returns the vocabulary that orders the rows of each table, by the table's name."""
    found = {}
    for column in sorted(resolved.values(), key=lambda column: column.name):
        ids = undecorated(ids_of(column))
        if isinstance(ids, VocabularyListColumn):
            found[variable_name(column)] = ids
    return found


def _dense_inputs(model: Model) -> list[InputColumn]:
    params = model.definition.params
    declared = params.get("feature_columns", model.definition.columns)
    declared = params.get("dnn_feature_columns", declared)
    columns = [model.resolved[column] for column in declared if column in model.resolved]
    declared_as = {resolved: own for own, resolved in model.resolved.items()}
    inputs = []
    for column in sorted(columns, key=lambda column: column.name):
        # contrib had no other kinds, so a model with one cannot be started from its checkpoints.
        if column.kind in ("embedding", "indicator", "bucketized", "numeric"):
            inner = ids_of(declared_as[column])
            wraps = inner.kind if inner and inner.kind in _CONTRIB_KINDS else "hash_bucket"
            inputs.append(InputColumn(column.name, column.kind, column.width, wraps))
    return inputs
