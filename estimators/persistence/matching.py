"""Matches the words and the columns of a model to those of an earlier one.

The result says, for each variable that has to change, where its parts were: a table's rows by word,
and the inputs of a first layer by column.
"""

import collections
import dataclasses
import operator
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from estimators.checkpoint import Move
from estimators.encoding import learning
from estimators.encoding.column import Column, Learned, ids_of
from estimators.errors import ConfigError
from estimators.feature_column.composite import undecorated
from estimators.feature_column.dense import EmbeddingColumn, IndicatorColumn
from estimators.feature_column.vocabulary import VocabularyListColumn
from estimators.persistence.growth import growing_columns
from estimators.step.input_axes import InputAxis, input_axes
from estimators.step.steps import Steps

Moves = dict[str, list[Move]]


@dataclasses.dataclass(frozen=True)
class ModelInputs:
    """A model's resolved `columns`, and those of each of its input `layers`, in their order."""

    columns: Sequence[Column]
    layers: Sequence[Sequence[Column]]

    @classmethod
    def of(
        cls, declared: Sequence[Column], learned: Learned, layers: Iterable[Iterable[Any]]
    ) -> Self:
        """Takes `layers` as `Structure.input_layers` has them."""
        columns = list(learning.resolve(declared, learned).values())
        by_key = {(column.kind, column.name): column for column in columns}
        return cls(columns, [[by_key[tuple(key)] for key in layer] for layer in layers])

    @classmethod
    def of_steps(cls, steps: Steps, learned: Learned | None = None) -> Self:
        """Returns those of the steps' model, as it is or as it was with other `learned` words."""
        learned = steps.model.learned if learned is None else learned
        return cls.of(steps.model.definition.columns, learned, steps.structure.input_layers)

    def vocabulary_of_table(self, table: str) -> VocabularyListColumn | None:
        """Returns the vocabulary that orders the rows of an embedding or of linear weights."""
        embedded = [c for c in self.columns if _table_name(c) == table]
        weighted = [c for c in self.columns if ids_of(c) and table.endswith(f"/{c.name}")]
        column = max(embedded or weighted, key=lambda c: (len(c.name), c.name), default=None)
        return vocabulary_of(column) if column else None


def vocabulary_of(column: Column) -> VocabularyListColumn | None:
    """Returns the vocabulary whose ids a resolved column has or wraps, if there is one."""
    ids = undecorated(ids_of(column))
    return ids if isinstance(ids, VocabularyListColumn) else None


def find_moves(steps: Steps, old: ModelInputs, old_names: Mapping[str, str]) -> Moves:
    """Returns how the variables of `steps` differ from those of a model with other inputs.

    Args:
        steps: The new model.
        old: The inputs of the earlier one.
        old_names: What each variable was called there, if that was something else.
    """
    new = ModelInputs.of_steps(steps)
    moves: Moves = collections.defaultdict(list)
    for table in steps.structure.spaces:
        before = old.vocabulary_of_table(old_names.get(table, table))
        after = new.vocabulary_of_table(table)
        if before and after and before != after:
            moves[table].append(Move(0, _id_sources(before, after), before.num_buckets))
    if old_names or _places(old) != _places(new):
        axes = input_axes(steps.model, steps.structure, steps.sample)
        layers = [_layer_move(old, new, layer, old_names) for layer in range(len(new.layers))]
        for (variable, axis), found in axes.items():
            if not (move := _axis_move(axis, found, layers)).changes_nothing:
                moves[variable].append(move)
        for layer, move in enumerate(layers):
            if not move.changes_nothing and layer not in _followed_layers(axes):
                names = ", ".join(repr(column.name) for column in new.layers[layer])
                warnings.warn(
                    f"The input layer of {names:.200} differs from the warm start's, and the "
                    "weights that read it cannot be moved by column. Unless they fit as they are, "
                    "leave them out with `vars_to_warm_start`.",
                    stacklevel=2,
                )
    return dict(moves)


def moves_of_words(steps: Steps, before: Learned) -> Moves:
    """Returns how the variables differ from those that the same model had with other words."""
    return find_moves(steps, ModelInputs.of_steps(steps, before), {})


def check_indicators_can_grow(steps: Steps) -> None:
    """Refuses an indicator over a growing vocabulary, if the weights of its words are not found."""
    columns = steps.model.definition.columns
    growing = growing_columns(columns)
    indicators = {
        (column.kind, column.name)
        for column in (columns if growing else ())
        if isinstance(column, IndicatorColumn)
        and undecorated(ids_of(column)).learned_key in growing
    }
    layers = steps.structure.input_layers
    wanted = {i: key[1] for i, layer in enumerate(layers) for key in layer if key in indicators}
    axes = input_axes(steps.model, steps.structure, steps.sample) if wanted else {}
    for layer in wanted.keys() - _followed_layers(axes):
        raise ConfigError(
            f"The vocabulary of {wanted[layer]!r} grows, but no variable of the model was found to "
            "have a weight for each of its words. Pass its input layer whole to a dense layer, or "
            "use an `embedding_column`."
        )


def _followed_layers(axes: Mapping[Any, InputAxis]) -> set[int | None]:
    return {segment.layer for axis in axes.values() for segment in axis.segments}


def _id_sources(old: VocabularyListColumn, new: VocabularyListColumn) -> np.ndarray:
    """Returns the old id of each new one, or -1. A spare id that was spare is its own source."""
    old_words, new_words = old.vocabulary_list, new.vocabulary_list
    if old.dtype != new.dtype:
        old_words, new_words = tuple(map(str, old_words)), tuple(map(str, new_words))
    sources = np.full(new.num_buckets, -1)
    # As a vocabulary grows, most words stay in their places and need not be looked up.
    stayed = np.flatnonzero(np.fromiter(map(operator.eq, old_words, new_words), bool))
    sources[stayed] = stayed
    left = np.delete(np.arange(len(old_words)), stayed).tolist()
    if ids := {old_words[place]: place for place in left}:
        came = np.flatnonzero(sources[: len(new_words)] < 0).tolist()
        sources[came] = [ids.get(new_words[place], -1) for place in came]
    first_spare = max(len(old_words), len(new_words))
    spare = np.arange(first_spare, min(old.first_oov_bucket, new.first_oov_bucket))
    sources[spare] = spare
    if old.num_oov_buckets == new.num_oov_buckets:  # Otherwise words hash to other buckets.
        sources[new.first_oov_bucket :] = np.arange(old.first_oov_bucket, old.num_buckets)
    return sources


def _places(inputs: ModelInputs) -> list[list[Any]]:
    """Returns all that decides where a value lies in each input layer."""
    return [[(c.name, c.width, _indicated(c)) for c in layer] for layer in inputs.layers]


def _indicated(column: Column) -> VocabularyListColumn | None:
    return vocabulary_of(column) if isinstance(column, IndicatorColumn) else None


def _table_name(column: Column) -> str | None:
    return column.table_name if isinstance(column, EmbeddingColumn) else None


def _layer_move(
    old: ModelInputs, new: ModelInputs, layer: int, old_names: Mapping[str, str]
) -> Move:
    """Returns where each value of a new input layer lay in the old one."""
    earlier = _earlier_layer(old, new, layer)
    widths = [column.width for column in earlier]
    starts = dict(zip(earlier, np.cumsum([0, *widths]).tolist(), strict=False))
    by_name = {column.name: column for column in earlier}
    by_table = {_table_name(column): column for column in earlier if _table_name(column)}
    parts = []
    for column in new.layers[layer]:
        renamed = by_table.get(old_names.get(_table_name(column) or ""))
        # The columns of a shared table are told apart only by their own names.
        is_shared = getattr(column, "shared_name", None)
        before = renamed if renamed and not is_shared else by_name.get(column.name, renamed)
        sources = np.full(column.width, -1)
        if before and (was := _indicated(before)) and (now := _indicated(column)):
            sources = _id_sources(was, now)
        elif before and before.width == column.width:
            sources = np.arange(column.width)
        parts.append(_shifted(sources, starts[before] if before else 0))
    return Move(0, np.concatenate(parts), sum(widths))


def _earlier_layer(old: ModelInputs, new: ModelInputs, layer: int) -> Sequence[Column]:
    """Pairs input layers in order, or by their columns if the model has gained or lost one."""
    if len(old.layers) == len(new.layers):
        return old.layers[layer]
    names = {column.name for column in new.layers[layer]}
    return max([[], *old.layers], key=lambda own: sum(column.name in names for column in own))


def _axis_move(axis: int, found: InputAxis, layers: Sequence[Move]) -> Move:
    """Joins the moves of an axis's segments. New inputs to a sum start at zero, to add nothing."""
    parts = []
    old_size = 0
    for width, layer in found.segments:
        own = Move(0, np.arange(width), width) if layer is None else layers[layer]
        parts.append(_shifted(own.sources, old_size))
        old_size += own.old_size
    return Move(axis, np.concatenate(parts), old_size, zero=found.summed)


def _shifted(sources: np.ndarray, offset: int) -> np.ndarray:
    return np.where(sources < 0, -1, sources + offset)
