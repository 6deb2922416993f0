"""Whole estimators against TensorFlow's: five steps of training, and its saved checkpoints."""

import dataclasses

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import sklearn.metrics

import estimators as es
from estimators import feature_column as fc
from estimators.checkpoint import InputColumn, split_key, translate
from tests import recorded
from tests.deviations import DEVIATIONS
from tests.optimizers.from_recorded import optimizer
from tests.training.models import everything

CLOSE = {"rtol": 1e-4, "atol": 1e-5}
CONTRIB_METRICS = {
    "labels/prediction_mean": "prediction/mean",
    "labels/actual_label_mean": "label/mean",
    "accuracy/baseline_label_mean": "label/mean",
    "accuracy/threshold_0.500000_mean": "accuracy",
    "precision/positive_threshold_0.500000_mean": "precision",
    "recall/positive_threshold_0.500000_mean": "recall",
}


class Losses(es.Hook):
    def __init__(self):
        self.seen = []

    def after_step(self, run):
        self.seen.append(run.loss)


def is_contrib(case):
    return "contrib" in case["estimator"]


def build(case, **options):
    """Returns our estimator for a recorded one, changing only what `docs/migrating.md` says to."""
    name, given = case["estimator"].rpartition(".")[2], dict(case["kwargs"])
    given.pop("input_layer_partitioner", None)
    for key, value in given.items():
        if key.endswith("feature_columns"):
            given[key] = recorded.build(value, fc)
        elif key.endswith("optimizer"):
            given[key] = optimizer(value)
    if is_contrib(case):
        given.setdefault("optimizer", es.optimizers.tensorflow_optimizer("Adagrad", 0.05, v1=True))
        given["gradient_multipliers"] = given.pop("embedding_lr_multipliers", None)
        given["weight_column"] = given.pop("weight_column_name", None)
    elif "Combined" in name:
        given = {"dnn_optimizer": "Adagrad", "linear_optimizer": "Ftrl"} | given
    else:
        given.setdefault("optimizer", "Ftrl" if "Linear" in name else "Adagrad")
    if "shared_embeddings" in str(case["kwargs"]):
        given["embedding_lr_multipliers"] = {"history_item_shared_embedding": 0.0}
    if case["tensorflow"].startswith("1") and not is_contrib(case):
        given["loss_reduction"] = "sum"
    return getattr(es, name)(**given, **options)


def pair(batch, case):
    return recorded.features(batch["features"], case), np.array(batch["labels"])


def arrays(variables):
    return {
        k: np.array(v, np.int64 if isinstance(v, int) else np.float32) for k, v in variables.items()
    }


def assert_variables(model, variables, case):
    inputs = [("age", "numeric", 1), ("city_indicator", "indicator", 3)]
    inputs += [("tags_embedding", "embedding", 2), ("user_embedding", "embedding", 3)]
    theirs = translate(arrays(variables), [InputColumn(*i) for i in inputs if is_contrib(case)])
    ours = {
        key if isinstance(key, tuple) else (key, None): v for key, v in everything(model).items()
    }
    expected = {split_key(key): array[...] for key, array in theirs.items()}
    compared = {key for key in ours if key[0] is not None}
    assert {key for key in compared if key[1] is None} <= expected.keys()
    assert {key for key in expected if key[0] and key[1]} <= compared
    for key in compared & expected.keys():
        np.testing.assert_allclose(ours[key], expected[key], err_msg=str(key), **CLOSE)


def assert_predictions(model, features, expected, case):
    (actual,) = model.predict(features, yield_single_examples=False)
    if is_contrib(case):
        actual["classes"] = actual["class_ids"][:, 0]
    else:
        assert actual.keys() == expected.keys()
    for key, value in expected.items():
        if actual[key].dtype.kind == "f":
            np.testing.assert_allclose(actual[key], value, err_msg=key, **CLOSE)
        else:
            assert actual[key].tolist() == value


def assert_metrics(model, batches, case):
    actual = model.evaluate(batches)
    renamed = CONTRIB_METRICS if is_contrib(case) else {}
    if renamed:  # contrib divides each batch's loss by its weights.
        actual["loss"] = np.mean([model.evaluate(batch)["average_loss"] for batch in batches])
    else:
        assert actual.keys() == case["evaluate"].keys()
    if "auc" in actual:
        labels = np.concatenate([labels for _, labels in batches])
        scores = np.array([row["logistic"][0] for row in model.predict(batches)])
        assert actual["auc"] == pytest.approx(sklearn.metrics.roc_auc_score(labels, scores))
        tally = es.metrics.Tally()
        areas = {
            "auc": es.metrics.auc(labels, scores),
            "auc_precision_recall": es.metrics.auc(labels, scores, curve="PR"),
        }
        tally.add({k: dataclasses.replace(area, num_thresholds=200) for k, area in areas.items()})
        actual |= tally.result()
    for key, value in case["evaluate"].items():
        if not (renamed and key == "auc_precision_recall"):  # contrib's is a plain trapezoid.
            np.testing.assert_allclose(actual[renamed.get(key, key)], value, err_msg=key, **CLOSE)


@recorded.cases("training.json")
def test_five_steps_equal_tensorflows(case):
    model, losses = build(case, warm_start_from=arrays(case["initial_variables"])), Losses()

    model.train([pair(batch, case) for batch in case["batches"]], hooks=[losses])

    np.testing.assert_allclose(losses.seen, case["losses"], **CLOSE)
    assert_variables(model, case["final_variables"], case)
    batches = [pair(batch, case) for batch in case["eval_batches"]]
    assert_metrics(model, batches, case)
    assert_predictions(model, batches[0][0], case["predict"], case)
    assert (case["name"] in DEVIATIONS) == ("shared_embeddings" in str(case["kwargs"]))


@pytest.mark.parametrize(
    "case", recorded.load("training.json")["frozen_embedding"], ids=lambda c: c["name"]
)
def test_contribs_frozen_embedding_runs(case):
    hashed = [fc.categorical_column_with_hash_bucket(key, 10) for key in ("language", "wire")]
    language, wire = (fc.embedding_column(ids, 1, initializer=0.1) for ids in hashed)
    for run in case["runs"]:
        model = es.DNNClassifier(
            [1],
            [language, wire],
            optimizer=es.optimizers.tensorflow_optimizer("Adagrad", 0.05, v1=True),
            activation_fn="relu" if case["graph_has_relu"] else None,
            embedding_lr_multipliers={language: 0.0},
            warm_start_from={
                k: v for k, v in arrays(run["initial_variables"]).items() if "head" not in k
            },
        )
        losses = Losses()

        model.train((run["features"], run["labels"]), hooks=[losses], steps=2)

        np.testing.assert_allclose(losses.seen, run["losses"], **CLOSE)
        for column in (language, wire):
            final = run["final_variables"][f"dnn/input_from_feature_columns/{column.name}/weights"]
            np.testing.assert_allclose(model.get_variable_value(column), final, **CLOSE)


@pytest.mark.parametrize(
    "name",
    [
        "adam_shared_embeddings",
        "contrib_dnn_classifier",
        "dnn_classifier",
        "dnn_linear_combined",
        "partitioned",
        "saved_model",
    ],
)
def test_a_tensorflow_checkpoint_predicts_and_trains_on_as_it_did(name):
    case, folder = (
        recorded.load(f"tf_models/{name}/model.json"),
        recorded.FOLDER / "tf_models" / name,
    )
    settings = es.WarmStartSettings(folder, include_slots="next_batch" in case)
    model, losses = build(case, warm_start_from=settings), Losses()

    assert_predictions(model, recorded.features(case["features"], case), case["predict"], case)

    if "next_batch" in case:
        model.train(pair(case["next_batch"], case), hooks=[losses])
        np.testing.assert_allclose(losses.seen, [case["next_loss"]], **CLOSE)
        assert_variables(model, case["next_variables"], case)


def test_an_object_based_checkpoint_predicts_and_trains_on_as_it_did():
    case = recorded.load("tf_models/object_based/model.json")
    table = fc.embedding_column(fc.categorical_column_with_identity("ids", 6), 3)

    def model_fn(features, labels, mode, params):
        x = jnp.tanh(nn.Dense(4, name="model/layers/0")(es.input_layer(features, [table])))
        output = nn.Dense(1, name="model/layers/1")(x)
        loss = None if labels is None else optax.squared_error(output, labels)
        return es.EstimatorSpec(mode, output, loss)

    model = es.Estimator(
        model_fn,
        feature_columns=[table],
        optimizer=es.optimizers.dynamic_loss_scale(optimizer(case["kwargs"]["optimizer"]), 256, 2),
        sparse_updates=False,
        warm_start_from=es.WarmStartSettings(
            recorded.FOLDER / "tf_models" / "object_based",
            var_name_to_prev_var_name={"embeddings/ids_embedding": "model/table"},
            include_slots=True,
        ),
    )
    (predicted,) = model.predict(case["features"], yield_single_examples=False)
    np.testing.assert_allclose(predicted["predictions"], case["predict"]["predictions"], **CLOSE)

    model.train((case["next_batch"]["features"], np.array(case["next_batch"]["labels"])))

    after = {
        k.replace("/.ATTRIBUTES/VARIABLE_VALUE", ""): v for k, v in case["next_variables"].items()
    }
    np.testing.assert_allclose(model.get_variable_value(table), after["model/table"], **CLOSE)
    np.testing.assert_allclose(
        model.get_slot(table, "nu"), after["model/table/.OPTIMIZER_SLOT/optimizer/v"], rtol=1e-4
    )
    assert (
        model.get_slot(None, "LossScale/scale") == after["optimizer/loss_scale/current_loss_scale"]
    )


@pytest.mark.parametrize(
    ("folder", "accuracy", "auc", "loss", "logits"),
    [
        ("model_2022", 0.777254, 0.913299, 0.438793, [-1.494842, -1.643332, -1.561638]),
        ("model_2019", 0.799843, 0.940617, 0.330787, [-2.257847, -2.281757, -2.168516]),
    ],
)
def test_the_taxi_checkpoints_give_tensorflows_results(
    shared_data, folder, accuracy, auc, loss, logits
):
    sizes = {"payment_type": 1010, "company": 1010}
    sizes |= {
        f"{end}_{axis}": 10 for end in ("pickup", "dropoff") for axis in ("latitude", "longitude")
    }
    sizes |= {"trip_start_hour": 24, "trip_start_day": 31, "trip_start_month": 12}
    model = es.DNNLinearCombinedClassifier(
        linear_feature_columns=[
            fc.categorical_column_with_identity(f"{k}_xf", n, 0) for k, n in sizes.items()
        ],
        dnn_feature_columns=[
            fc.numeric_column(f"{k}_xf") for k in ("trip_miles", "fare", "trip_seconds")
        ],
        dnn_hidden_units=[100, 70, 48, 34],
        warm_start_from=shared_data / "chicago_taxi" / folder,
    )
    data = es.Dataset(shared_data / "chicago_taxi" / "transformed_eval", label="tips_xf")

    metrics, first = model.evaluate(data), next(model.predict(data, yield_single_examples=False))

    np.testing.assert_allclose(first["logits"][:3, 0], logits, atol=1e-5)
    np.testing.assert_allclose(
        [metrics["accuracy"], metrics["average_loss"]], [accuracy, loss], atol=2e-6
    )
    assert metrics["auc"] == pytest.approx(auc, abs=2e-3)  # TensorFlow's comes from 200 bins.
