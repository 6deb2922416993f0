"""Permutation importance: how much the loss rises when a column is shuffled among the rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from estimators.data import Rows, rows
from estimators.data.rows import Ragged
from estimators.encoding.column import Column
from estimators.encoding.encoder import Encoder
from estimators.metrics import Tally
from estimators.persistence.loaded import LoadedModel
from estimators.report.sample import run

SHUFFLES = 3


class Importance(NamedTuple):
    """The rise in a loss over the shuffles of some columns."""

    columns: str
    mean: float
    least: float
    most: float


def importances(loaded: LoadedModel, sample: Rows) -> dict[str, list[Importance]]:
    """Returns, for each head's `average_loss`, the columns from most to least important."""
    encoder, random = loaded.steps.model.encoder, np.random.default_rng(0)
    orders = [random.permutation(rows.count(sample)) for _ in range(SHUFFLES)]
    before = _losses(loaded, sample)
    found: dict[str, list[Importance]] = {name: [] for name in before}
    for group in _groups(loaded):
        after = [_losses(loaded, shuffled(encoder, sample, group, order)) for order in orders]
        title = ", ".join(sorted({column.name for column in group}))
        for name, own in found.items():
            rises = np.array([losses[name] - before[name] for losses in after])
            own.append(Importance(title, rises.mean(), rises.min(), rises.max()))
    return {name: sorted(own, key=lambda item: -item.mean) for name, own in found.items() if own}


def shuffled(encoder: Encoder, encoded: Rows, columns: Sequence[Column], order: np.ndarray) -> Rows:
    """Returns the rows with the values of some columns put in another order."""
    result, counts = dict(encoded), encoded["counts"]
    numbers = encoded["numbers"].copy()
    cells = np.arange(counts.size).reshape(counts.shape)
    for kind, place in {_place(encoder, column) for column in columns}:
        if kind == "numbers":
            numbers[:, encoder.numbers[place]] = numbers[order, encoder.numbers[place]]
        elif kind == "ids":
            cells[:, place] = cells[order, place]
        if (name := f"{'weights' if kind == 'ids' else kind}/{place}") in encoded:
            result[name] = encoded[name][order]
    ids = Ragged.from_lengths(encoded["ids"].values, counts.ravel())[cells.ravel()]
    counts = counts.ravel()[cells]
    ids = Ragged.from_lengths(ids.values, counts.sum(axis=1))
    return result | {"numbers": numbers, "ids": ids, "counts": counts}


def _place(encoder: Encoder, column: Any) -> tuple[str, Any]:
    if column in encoder.numbers:
        return "numbers", column
    if column in encoder.number_sequences:
        return "steps", encoder.number_sequences.index(column)
    return "ids", encoder.lookups[encoder.lookup_of[column]].stream


def _groups(loaded: LoadedModel) -> list[list[Column]]:
    """Groups columns that must be shuffled together: same ids, or parallel sequences."""
    model = loaded.steps.model
    weights = {field.key for field in model.head.weight_fields()} if model.head else set()
    columns = [column for column in model.resolved.values() if column.name not in weights]
    group_of: dict[Any, Any] = {column: _place(model.encoder, column) for column in columns}
    for parallel in loaded.steps.structure.sequence_groups:
        joined = [group for column, group in group_of.items() if column.name in dict(parallel)]
        group_of = {c: joined[0] if group in joined else group for c, group in group_of.items()}
    return [[c for c in columns if group_of[c] == own] for own in dict.fromkeys(group_of.values())]


def _losses(loaded: LoadedModel, encoded: Rows) -> dict[str, float]:
    tally = Tally()
    for loss, metrics in run(loaded, loaded.steps.evaluate, encoded):
        losses = {k: v for k, v in metrics.items() if k.partition("/")[0] == "average_loss"}
        tally.add(losses or {"loss": loss})
    return tally.result()
