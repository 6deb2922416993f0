"""What a report measures in a further pass over the data, beyond the metrics.

The pass counts confusions, draws a sample, and finds the rows with the largest loss.
"""

import collections
import contextlib
from typing import Any, NamedTuple

import numpy as np

from estimators.data import SOLE_LABEL, Records, Rows, rows
from estimators.encoding.packer import EXTRAS, LABELS
from estimators.explanation import mixing
from estimators.explanation.black_box import Runner
from estimators.explanation.permutation import SAMPLE_ROWS
from estimators.feeding.encoded_input import EncodedInput
from estimators.heads import MultiClassHead, single_heads
from estimators.heads.single_head import SingleHead
from estimators.persistence.loaded import LoadedModel

WORST_ROWS = 10


class Worst(NamedTuple):
    records: Records
    losses: np.ndarray


class Overview(NamedTuple):
    """What a pass over the data leaves.

    Attributes:
        size: The number of rows.
        sample: At most `SAMPLE_ROWS` of them, drawn evenly and in random order.
        confusions: For each multi-class head's name, the weight of each label and predicted class.
        worst: For each head's name, the rows with the largest loss, the worst first.
        searched: The number of rows that those are the worst of.
    """

    size: int
    sample: Records
    confusions: dict[str | None, collections.Counter[tuple[int, int]]]
    worst: dict[str | None, Worst]
    searched: int


def heads_of(loaded: LoadedModel) -> list[SingleHead]:
    return single_heads(loaded.steps.model.head)


def take_overview(runner: Runner, reading: EncodedInput) -> Overview:
    classifiers = [head for head in heads_of(runner.loaded) if isinstance(head, MultiClassHead)]
    confusions: dict[Any, Any] = {head.name: collections.Counter() for head in classifiers}
    worst: dict[Any, Any] = collections.defaultdict(lambda: mixing.Lowest(WORST_ROWS))
    sizes = []

    def search(records: Records, encoded: Rows) -> None:
        for name, own in _losses(runner, encoded).items():
            worst[name].add(records, -np.nan_to_num(own, nan=np.inf, posinf=np.inf))

    def measured(records: Records) -> Records:
        sizes.append(records.size)
        encoded = reading.prepare(records)
        if not reading.group_by:
            search(records, encoded)
        predictions = runner.predict(encoded) if classifiers else {}
        for head in classifiers:
            if found := outcomes(head, encoded, predictions, "class_ids"):
                _count_pairs(confusions[head.name], *found)
        return records

    with contextlib.closing(reading.source.blocks(reading.fields)) as blocks:
        sample = mixing.sample(map(measured, blocks), SAMPLE_ROWS, reading.group_by)
    # A row's loss may depend on its group, which is whole in the sample but not in a block.
    if reading.group_by:
        search(sample, reading.prepare(sample))
    worst = {name: Worst(own.records(), -own.priorities) for name, own in worst.items()}
    searched = sample.size if reading.group_by else sum(sizes)
    return Overview(sum(sizes), sample, confusions, worst, searched)


def _losses(runner: Runner, encoded: Rows) -> dict[str | None, np.ndarray]:
    """Returns each row's weighted loss, by the name of the head, if that reports one."""
    parts = collections.defaultdict(list)
    for _, metrics in runner.evaluate(encoded, pad=True):
        for key, metric in metrics.items():
            name, _, head = key.partition("/")
            if name == "average_loss" and np.ndim(getattr(metric, "values", 0)):
                weights = 1 if metric.weights is None else metric.weights
                parts[head or None].append((metric.values * weights).mean(axis=1))
    return {head: np.concatenate(own)[: rows.count(encoded)] for head, own in parts.items()}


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
