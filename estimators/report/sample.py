"""A second pass over the evaluation data, for confusion matrices and a random sample of rows."""

import collections
import contextlib
from typing import Any, NamedTuple

import jax
import numpy as np

from estimators.data import SOLE_LABEL, Input, Pass, Rows, rows
from estimators.encoding.packer import EXTRAS, LABELS
from estimators.encoding.statistics import Sample
from estimators.heads import MultiClassHead, MultiHead
from estimators.heads.single_head import SingleHead
from estimators.persistence.loaded import LoadedModel

SAMPLE_ROWS = 10_000
_BATCH_SIZE = 1000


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
