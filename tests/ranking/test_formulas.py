"""Losses and metrics of ranking, against Rax, scikit-learn and counting."""

import itertools
import json
from pathlib import Path

import jax
import numpy as np
import pytest
from sklearn.metrics import average_precision_score, ndcg_score

import estimators as es
from estimators import metrics
from estimators.metrics.names import is_higher_better

RAX = json.loads(Path(__file__).with_name("rax.json").read_text())
GROUPS = np.array(RAX["groups"])
LABELS, SCORES, WEIGHTS = (np.array(RAX[key], "f") for key in ("labels", "scores", "weights"))


def tally_of(labels, scores, groups, weights=None, batches=1, **options):
    tally = metrics.Tally()
    for rows in np.array_split(np.arange(len(labels)), batches):
        given = labels[rows], scores[rows], None if weights is None else weights[rows]
        found = {
            "ndcg": metrics.ndcg(*given),
            "ndcg@3": metrics.ndcg(*given, topn=3),
            "mrr": metrics.mean_reciprocal_rank(*given),
            "map": metrics.mean_average_precision(*given),
        }
        slices = {key: values[rows] for key, values in options.items()}
        tally.add(found, groups=groups[rows], slices=slices)
    return tally


@pytest.mark.parametrize("name", ["softmax", "pairwise_logistic", "lambdarank"])
def test_a_loss_and_its_gradient_are_those_of_rax_whatever_the_padding(name):
    def padded(values, value):
        return np.append(values, np.full(7, value, values.dtype))

    def loss(scores):
        features = {es.GROUPS: padded(GROUPS, -1), "w": padded(WEIGHTS, 1)}
        head = es.RankingHead(name, weight_column="w")
        return head.create_estimator_spec(
            features, "train", scores, np.append(LABELS, range(7))
        ).loss

    step = jax.jit(jax.value_and_grad(loss))
    for key, scores in ((name, SCORES), (f"{name}, tied", SCORES.round() + 0)):
        value, gradient = step(padded(scores, 3))

        assert value == pytest.approx(RAX[key][0], rel=1e-5)
        np.testing.assert_allclose(gradient[:-7], RAX[key][1], rtol=1e-4, atol=1e-5)
        assert not gradient[-7:].any()


@pytest.mark.parametrize("name", ["softmax", "pairwise_logistic", "lambdarank"])
def test_equal_scores_are_pulled_apart_and_huge_values_stay_finite(name):
    @jax.jit
    @jax.value_and_grad
    def step(scores, labels):
        features = {es.GROUPS: np.zeros(2, int)}
        return es.RankingHead(name).create_estimator_spec(features, "train", scores, labels).loss

    assert np.sign(step(np.zeros(2), np.array([0.0, 1]))[1]).tolist() == [1, -1]
    assert np.isfinite(np.append(*step(np.array([1e4, -1e4]), np.array([0.0, 500])))).all()
    assert not np.append(*step(np.array([1.0, 2]), np.zeros(2))).any()


def test_metrics_are_those_of_rax():
    tally = tally_of(LABELS, SCORES, GROUPS, batches=5)

    found = tally.result()
    at_3 = {f"{name}@3": values[2] for name, values in tally.by_cutoff("map").items()}

    assert len(found | at_3) == 6
    for own in (found, at_3):
        assert own == pytest.approx({name: RAX[name] for name in own}, rel=1e-5)


@pytest.mark.filterwarnings("ignore:No positive class")
def test_tied_and_weighted_metrics_are_those_of_scikit_learn():
    scores = SCORES.round()
    lists = [group == GROUPS for group in range(1, 7)]  # scikit-learn refuses group 0, of one row.
    weights = [WEIGHTS[rows].mean() for rows in lists]

    def ndcg(k):
        each = [ndcg_score([2 ** LABELS[rows] - 1], [scores[rows]], k=k) for rows in lists]
        return np.average(each, weights=weights)

    precisions = [average_precision_score(LABELS[rows] > 0, scores[rows]) for rows in lists]

    found = tally_of(LABELS, scores, np.where(GROUPS, GROUPS, None), WEIGHTS, batches=3).result()

    assert (found["ndcg"], found["ndcg@3"]) == pytest.approx((ndcg(None), ndcg(3)), rel=1e-5)
    assert found["map"] == pytest.approx(np.average(precisions, weights=weights), rel=1e-5)


@pytest.mark.parametrize("seed", range(5))
def test_the_reciprocal_rank_of_ties_is_the_mean_over_their_orders(seed):
    random = np.random.default_rng(seed)
    labels = random.random((8, 5)) < 0.3
    scores = random.integers(2, size=(8, 5))

    def reciprocal_rank(group, order):
        ranked = sorted(order, key=lambda i: -scores[group, i])
        return next((1 / place for place, i in enumerate(ranked, 1) if labels[group, i]), 0)

    cases = itertools.product(range(8), itertools.permutations(range(5)))
    found = tally_of(labels.ravel(), scores.ravel(), np.arange(8).repeat(5)).result()

    assert found["mrr"] == pytest.approx(np.mean([reciprocal_rank(*case) for case in cases]))


def test_a_slice_ranks_its_own_rows():
    sides = np.arange(len(GROUPS)) % 2

    sliced = tally_of(LABELS, SCORES, GROUPS, batches=4, side=sides).sliced()["side"]

    for side in (0, 1):
        alone = tally_of(*(own[sides == side] for own in (LABELS, SCORES, GROUPS))).result()
        assert sliced[side] == pytest.approx(alone | {"count": (sides == side).sum()})


def test_huge_labels_do_not_overflow():
    found = tally_of(np.array([5e5, 1.0]), np.array([0.0, 1.0]), np.zeros(2)).result()

    assert found["ndcg"] == pytest.approx(1 / np.log2(3))


@pytest.mark.parametrize(
    ("label", "score", "group"), [(-1.0, 0.0, 0), (1.0, np.nan, 0), (1.0, 0.0, None)]
)
def test_an_undefined_metric_is_nan_with_a_warning(label, score, group):
    tally = tally_of(np.array([label, 1.0]), np.array([score, 1.0]), np.array([group] * 2))

    with pytest.warns(UserWarning, match="a label is negative, or a score is NaN"):
        assert np.isnan(list(tally.result().values())).all()


def test_higher_is_better_for_ranking_metrics_alone():
    assert all(map(is_higher_better, ["ndcg@10", "ndcg@5/click", "mrr", "map", "map/click"]))
    assert not any(map(is_higher_better, ["mape", "mrr_error", "average_loss"]))


def test_mistakes_say_what_is_wrong():
    with pytest.raises(es.ConfigError, match="Did you mean 'lambdarank'"):
        es.RankingHead("lambda_rank")
    with pytest.raises(es.ConfigError, match="`topn`"):
        es.RankingHead(topn=[0])
    with pytest.raises(es.ConfigError, match=r"Dataset\(group_by="):
        es.RankingHead().create_estimator_spec({}, "train", [0.0], [1.0])
    with pytest.raises(es.DataError, match=r"row 1: the label is -1.*starts at 0"):
        es.RankingHead().create_estimator_spec({es.GROUPS: [0, 0]}, "train", [0.0, 0], [1, -1])
    with pytest.raises(es.ConfigError, match="Ranking metrics need groups"):
        metrics.Tally().add({"ndcg": metrics.ndcg([1], [0.5])})
    with pytest.raises(es.ConfigError, match="one score for each example"):
        metrics.ndcg([[1, 0]], [[0.5, 0.1]])
