"""`importance`: how much worse a model gets when a field is shuffled among the rows."""

import contextlib
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from estimators.data import Records
from estimators.data.groups import GROUP
from estimators.errors import check_count
from estimators.estimator import Estimator, manager_of, open_input
from estimators.explanation import mixing
from estimators.explanation.black_box import Runner, check_estimator
from estimators.feeding.encoded_input import EncodedInput
from estimators.heads import ModeKeys
from estimators.metrics import Tally, needs_groups
from estimators.metrics.names import is_higher_better, metric_value

SAMPLE_ROWS = 10_000
SHUFFLES = 3

Changes = dict[str, list[dict[str, float]]]
"""For each field and each of its shuffles, the rise in each metric."""


def importance(
    model: Estimator,
    data: Any,
    *,
    metric: str = "average_loss",
    shuffles: int = SHUFFLES,
    max_rows: int = SAMPLE_ROWS,
) -> dict[str, float]:
    """Returns how much worse a metric gets when each field is shuffled, the largest first.

    Every column that is made from a field sees the shuffle. Fields that carry the same information
    hide each other's importance.

    Args:
        model: A trained estimator. An export cannot evaluate.
        data: Input as `evaluate` takes it, and best of all rows that the model did not train on.
        metric: One that `evaluate` gives. A name without a head is the mean over the heads.
        shuffles: How many shuffles of each field to average.
        max_rows: From more rows than this, a random sample is drawn, of whole groups if any.
    """
    check_estimator(model, "an estimator, since an export cannot evaluate")
    check_count("shuffles", shuffles)
    check_count("max_rows", max_rows, least=2)
    source = open_input(model, data, ModeKeys.EVAL)
    with manager_of(model).opened(ModeKeys.EVAL, source) as loaded:
        reading = loaded.encoded(source, labelled=True)
        with contextlib.closing(reading.source.blocks(reading.fields)) as blocks:
            sample = mixing.sample(blocks, max_rows, reading.group_by)
        changes = shuffle_each_field(
            Runner(loaded), reading, sample, shuffles, lambda found: _only(metric, found)
        )
    reading.report(finished=True)
    sign = -1 if is_higher_better(metric) else 1
    means = {
        name: float(sign * np.mean([rises[metric] for rises in own]))
        for name, own in changes.items()
    }
    return dict(sorted(means.items(), key=lambda item: -item[1]))


def _only(name: str, metrics: Mapping[str, float]) -> dict[str, float]:
    return {name: metric_value(metrics, name)}


def shuffle_each_field(
    runner: Runner,
    reading: EncodedInput,
    sample: Records,
    shuffles: int,
    choose: Callable[[Mapping[str, float]], dict[str, float]],
) -> Changes:
    """Measures the metrics that `choose` picks, with one field at a time shuffled."""

    def measure(records: Records) -> dict[str, float]:
        tally = Tally()
        encoded = reading.prepare(records)
        for loss, metrics in runner.evaluate(encoded):
            groups = encoded.get(GROUP) if needs_groups(metrics) else None
            tally.add({"loss": loss, **metrics}, groups=groups)
        with warnings.catch_warnings(action="ignore"):  # A metric that is undefined shows as NaN.
            return choose(tally.result())

    def rises(keys: list[str], order: np.ndarray) -> dict[str, float]:
        after = measure(mixing.mix(sample, dict.fromkeys(keys, order)))
        return {name: after[name] - before[name] for name in before}

    before = measure(sample)
    random = np.random.default_rng(0)
    orders = [random.permutation(sample.size) for _ in range(shuffles)]
    head = runner.loaded.steps.model.head
    weights = {field.key for field in head.weight_fields()} if head else set()
    return {
        name: [rises(keys, order) for order in orders]
        for name, keys in runner.black_box().field_groups().items()
        if name not in weights
    }
