"""What a report measures in a second pass over the data, beyond the metrics.

The pass counts confusions and draws a sample. A column's importance is how much the loss on that
sample rises when the column is shuffled among the rows.
"""

import collections
import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from estimators.data import SOLE_LABEL, Input, Pass, Rows, rows
from estimators.data.rows import Ragged
from estimators.encoding.column import Column
from estimators.encoding.encoder import Encoder
from estimators.encoding.packer import EXTRAS, LABELS
from estimators.encoding.statistics import Sample
from estimators.heads import MultiClassHead, MultiHead
from estimators.heads.single_head import SingleHead
from estimators.metrics import Tally
from estimators.persistence.loaded import LoadedModel

SAMPLE_ROWS = 10_000
_BATCH_SIZE = 1000
SHUFFLES = 3


class Overview(NamedTuple):
    """What a pass over the data leaves.

    Attributes:
        size: The number of rows.
        sample: At most `SAMPLE_ROWS` of them, encoded, drawn evenly and in random order.
        confusions: For each multi-class head's name, the weight of each label and predicted class.
    """

    size: int
    sample: Rows
    confusions: dict[str | None, collections.Counter[tuple[int, int]]]


def heads_of(loaded: LoadedModel) -> list[SingleHead]:
    head = loaded.steps.model.head
    if isinstance(head, MultiHead):
        return list(head.heads)
    return [head] if isinstance(head, SingleHead) else []


def take_overview(loaded: LoadedModel, source: Input) -> Overview:
    reading = loaded.encoded(source, labelled=True)
    classifiers = [head for head in heads_of(loaded) if isinstance(head, MultiClassHead)]
    confusions: dict[Any, Any] = {head.name: collections.Counter() for head in classifiers}
    sample = Sample(SAMPLE_ROWS)
    count = 0
    with contextlib.closing(reading.rows(Pass())) as batches:
        for batch, _ in batches:
            sample.add(batch)
            count += rows.count(batch)
            predictions = predict(loaded, batch) if classifiers else {}
            for head in classifiers:
                if found := outcomes(head, batch, predictions, "class_ids"):
                    _count_pairs(confusions[head.name], *found)
    kept = sample.rows()
    return Overview(count, rows.take(kept, np.argsort(kept["priority"])), confusions)


def run(loaded: LoadedModel, step: Any, encoded: Rows) -> list[Any]:
    """Returns a step's result, on the host, for each batch of some rows."""
    pack, results = loaded.steps.packer(row_buffers=False), []
    for start in range(0, rows.count(encoded), _BATCH_SIZE):
        batch = pack(rows.take(encoded, slice(start, start + _BATCH_SIZE)))
        results.append(loaded.infer(step, loaded.steps.tables.put_batch(batch)))
    return jax.tree.map(np.asarray, results)


def predict(loaded: LoadedModel, encoded: Rows) -> dict[Any, np.ndarray]:
    batches = [spec.predictions for spec in run(loaded, loaded.steps.predict, encoded)]
    return {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}


def outcomes(
    head: SingleHead, encoded: Rows, predictions: dict[Any, np.ndarray], key: str
) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """Returns a head's flat labels, predictions and weights, if the model predicts `key`."""
    predicted = predictions.get((head.name, key), predictions.get(key))
    labels = encoded.get(f"{LABELS}{head.name}", encoded.get(LABELS + SOLE_LABEL))
    if predicted is None or labels is None or predicted.size != labels.size:
        return None
    size = rows.count(encoded)
    features = {field.key: encoded[EXTRAS + field.key] for field in head.weight_fields()}
    given = head.weights(features, size)
    weights = np.broadcast_to(1.0 if given is None else given, (size, labels.size // size))
    return labels.ravel(), predicted.ravel(), weights.ravel()


def _count_pairs(counter: Any, labels: np.ndarray, classes: np.ndarray, weights: Any) -> None:
    pairs, places = np.unique(labels.astype(np.int64) << 32 | classes, return_inverse=True)
    for pair, weight in zip(pairs.tolist(), np.bincount(places, weights).tolist(), strict=True):
        counter[divmod(pair, 1 << 32)] += weight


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
