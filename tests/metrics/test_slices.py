"""Metrics by slice, and AUC within groups."""

import jax
import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from estimators import metrics
from estimators.errors import ConfigError, DataError

RANDOM = np.random.default_rng(0)
SIZE = 600
LABELS = RANDOM.integers(0, 2, SIZE)
SCORES = (RANDOM.normal(size=SIZE) + LABELS).round(1)
WEIGHTS = RANDOM.exponential(size=SIZE)
CITIES = RANDOM.choice(np.array(["Oslo", "Lima", None]), SIZE, p=[0.3, 0.6, 0.1])
USERS = np.array([None if n == 1 else f"u{n}" for n in RANDOM.zipf(1.8, SIZE)])


def tally_of(size):
    tally = metrics.Tally(group_by=True)
    for rows in np.array_split(np.arange(SIZE), SIZE // size):
        batch = {
            "auc": metrics.auc(LABELS[rows], SCORES[rows], WEIGHTS[rows]),
            "label/mean": metrics.mean(LABELS[rows], WEIGHTS[rows]),
            "loss": 1.0,
        }
        tally.add(batch, slices={"city": CITIES[rows]}, groups=USERS[rows])
    return tally


def auc_of(rows):
    return roc_auc_score(LABELS[rows], SCORES[rows], sample_weight=WEIGHTS[rows])


def expected_for(rows):
    groups = [rows & np.equal(USERS, user) for user in set(USERS) - {None}]
    groups = [group for group in groups if len(set(LABELS[group])) == 2]
    return {
        "auc": auc_of(rows),
        "label/mean": np.average(LABELS[rows], weights=WEIGHTS[rows]),
        "grouped_auc": np.average(
            [auc_of(group) for group in groups], weights=[WEIGHTS[group].sum() for group in groups]
        ),
    }


@pytest.mark.parametrize("size", [7, SIZE])
def test_each_slice_gets_the_metrics_of_its_rows(size):
    tally = tally_of(size)

    slices = tally.sliced()["city"]

    assert tally.result() == pytest.approx({**expected_for(np.ones(SIZE, bool)), "loss": 1})
    assert list(slices) == ["Lima", "Oslo", None]
    for city, result in slices.items():
        rows = np.equal(CITIES, city)
        assert result == pytest.approx({**expected_for(rows), "count": rows.sum()})


def test_grouped_auc_under_jit_weighs_groups_by_size():
    labels, scores = [0, 1, 1, 1, 0, 1, 1], [0.1, 0.5, 0.6, 0.2, 0.9, 0.3, 0.3]
    groups = [7, 7, 7, -1, -1, 3, 3]
    tally = metrics.Tally()

    tally.add({"m": jax.jit(metrics.grouped_auc)(*map(np.array, (labels, scores, groups)))})

    assert tally.result()["m"] == pytest.approx((3 * 1 + 2 * 0) / 5)


@pytest.mark.filterwarnings("error")
def test_thousands_of_one_class_slices_are_nan_without_warnings():
    tally, ids = metrics.Tally(), np.arange(5000)
    tally.add({"auc": metrics.auc(ids % 2, ids)}, slices={"id": ids})

    slices = tally.sliced()["id"]

    assert len(slices) == 5000
    assert all(np.isnan(result["auc"]) and result["count"] == 1 for result in slices.values())


def test_a_nan_score_spoils_its_own_slice_only():
    tally = metrics.Tally()
    metric = metrics.auc([0, 1, 0, 1], [np.nan, 1, 0, 1])
    tally.add({"auc": metric}, slices={"x": np.array([np.nan, np.nan, 2, 2])})

    slices = tally.sliced()["x"]

    assert np.isnan(slices[None]["auc"])
    assert slices[2] == {"auc": 1, "count": 2}


def test_mistakes_say_what_is_wrong():
    with pytest.raises(DataError, match="'id': it has more than 100,000"):
        metrics.Tally().add({}, slices={"id": np.arange(100_001)})
    with pytest.raises(DataError, match="3 values, and metric 'm' has 2 rows"):
        metrics.Tally().add({"m": np.ones(2)}, slices={"id": np.arange(3)})
    with pytest.raises(ConfigError, match="ROC AUC"):
        metrics.Tally().add({"m": np.ones(2)}, groups=np.arange(2))
    with pytest.raises(ConfigError, match="needs `groups`"):
        metrics.Tally(group_by=True).add({})
