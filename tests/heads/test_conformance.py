"""Every head against what TensorFlow computed."""

import dataclasses
import warnings

import jax
import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from estimators import heads, metrics
from estimators.data import from_arrays
from estimators.errors import EstimatorsError
from tests import recorded
from tests.deviations import DEVIATIONS

TOLERANCE = {"rtol": 1e-5, "atol": 1e-6}
CASES = {case["name"]: case for case in recorded.load("heads.json")["cases"]}
UNDEFINED = {
    "binary_only_negatives": {"auc", "auc_precision_recall", "recall"},
    "binary_only_positives": {"auc"},
    "binary_all_weights_zero": set(CASES["binary"]["batches"][0]["metrics"]) - {"precision"},
}
SOFT = {"binary_soft_labels": {"accuracy", "precision", "recall", "auc", "auc_precision_recall"}}
LAST_BATCH_ONLY = ["multi_head", "multi_head_weights", "multi_head_logits_dict"]
ACCEPTED = ["multi_class_two_classes", "multi_class_float_labels"]
COMPUTED = [name for name, case in CASES.items() if "error" not in case]
REFUSED = [name for name, case in CASES.items() if "error" in case and name not in ACCEPTED]


def floats(values):
    if isinstance(values, dict):
        return {key: floats(value) for key, value in values.items()}
    return np.array(values, np.float32)


def run(name):
    """Yields each batch, with its spec and gradient from a jitted step on encoded input."""
    head = recorded.build(CASES[name]["head"], heads)

    def loss(logits, features, labels, penalties):
        train = head.create_estimator_spec(features, "train", logits, labels, penalties)
        assert not train.metrics
        return train.loss, head.create_estimator_spec(features, "eval", logits, labels, penalties)

    step = jax.jit(jax.value_and_grad(loss, has_aux=True))
    for batch in CASES[name]["batches"]:
        fields = head.label_fields() + head.weight_fields()
        records = from_arrays(batch["features"], batch["labels"], fields)
        encoded = head.encode_weights(records), head.encode_labels(records)
        (train_loss, spec), gradient = jax.device_get(
            step(floats(batch["logits"]), *encoded, batch.get("regularization_losses"))
        )
        assert train_loss == spec.loss
        yield batch, spec, gradient


def check_predictions(predictions, expected):
    predictions = {"/".join(k) if isinstance(k, tuple) else k: v for k, v in predictions.items()}
    assert set(predictions) == set(expected)
    for key, values in predictions.items():
        if "class" in key.split("/")[-1]:
            assert values.tolist() == expected[key]
        else:
            np.testing.assert_allclose(values, floats(expected[key]), **TOLERANCE, strict=True)


def with_200_thresholds(found):
    return {
        key: dataclasses.replace(metric, num_thresholds=200) if key.startswith("auc") else metric
        for key, metric in found.items()
    }


def check_metrics(name, batches, expected):
    tally = metrics.Tally()
    for found in batches:
        if name in LAST_BATCH_ONLY and found is not batches[-1]:
            found = {key: metric for key, metric in found.items() if key.startswith("loss/")}
        tally.add(with_200_thresholds(found))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = tally.result()
    undefined = {key for key, value in result.items() if np.isnan(value)}
    assert set(result) == set(expected)
    assert undefined == UNDEFINED.get(name, set())
    assert len(caught) == bool(undefined)
    for key in set(result) - undefined - SOFT.get(name, set()):
        np.testing.assert_allclose(result[key], expected[key], **TOLERANCE, err_msg=key)


def check_against_scikit_learn(result, batches):
    for key in result:
        if key.split("/")[0] == "auc":
            parts = [found[key] for found in batches]
            labels = np.concatenate([part.labels for part in parts])
            scores = np.concatenate([part.scores for part in parts])
            weights = np.ones_like(scores)
            if parts[0].weights is not None:
                weights *= np.concatenate([part.weights for part in parts])
            expected = roc_auc_score(labels.ravel(), scores.ravel(), sample_weight=weights.ravel())
            assert result[key] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("name", COMPUTED)
def test_head_gives_tensorflows_values(name):
    exact, seen = metrics.Tally(), []
    for batch, spec, gradient in run(name):
        np.testing.assert_allclose(spec.loss, batch["loss"], **TOLERANCE)
        jax.tree.map(
            lambda ours, theirs: np.testing.assert_allclose(ours, theirs, **TOLERANCE),
            gradient,
            floats(batch["gradient"]),
        )
        check_predictions(spec.head.decode_predictions(spec.predictions), batch["predictions"])
        exact.add(spec.metrics)
        seen.append(spec.metrics)
        check_metrics(name, seen, batch["metrics"])
    if name not in UNDEFINED | SOFT:
        check_against_scikit_learn(exact.result(), seen)


@pytest.mark.parametrize("name", [n for n in COMPUTED if "vocabulary" in n or n == "multi_head"])
def test_head_takes_raw_labels_outside_jit(name):
    head, batch = recorded.build(CASES[name]["head"], heads), CASES[name]["batches"][0]

    spec = head.create_estimator_spec(
        batch["features"],
        heads.ModeKeys.TRAIN,
        floats(batch["logits"]),
        batch["labels"],
        batch.get("regularization_losses"),
    )

    np.testing.assert_allclose(spec.loss, batch["loss"], **TOLERANCE)
    check_predictions(spec.predictions, batch["predictions"])


@pytest.mark.parametrize("name", REFUSED)
def test_head_refuses_what_tensorflow_refuses(name):
    with pytest.raises(EstimatorsError):
        list(run(name))


@pytest.mark.parametrize("name", ACCEPTED)
def test_head_takes_what_tensorflow_needlessly_refuses(name):
    [(batch, spec, _)] = run(name)

    odds = np.exp(batch["logits"])
    assert spec.loss == pytest.approx(-np.log(odds.diagonal() / odds.sum(axis=1)).mean(), 1e-5)


def test_soft_labels_count_as_part_of_each_class():
    batch, spec, _ = next(run("binary_soft_labels"))
    tally = metrics.Tally()
    tally.add(spec.metrics)

    result = tally.result()

    labels, logits = np.array(batch["labels"]), np.ravel(batch["logits"])
    twice = np.repeat([1, 0], len(labels)), np.tile(logits, 2)
    shares = np.concatenate([labels, 1 - labels])
    assert result["auc"] == pytest.approx(roc_auc_score(*twice, sample_weight=shares))
    assert result["accuracy"] == pytest.approx(np.where(logits > 0, labels, 1 - labels).mean())
    assert result["precision"] == pytest.approx(labels[logits > 0].mean())
    assert result["recall"] == pytest.approx(labels[logits > 0].sum() / labels.sum())


def test_the_table_of_deviations_lists_exactly_the_cases_that_differ():
    differing = {*UNDEFINED, *SOFT, *ACCEPTED, *LAST_BATCH_ONLY, "binary_large_batch"}
    assert set(DEVIATIONS) & set(CASES) == differing
