"""Models that train with `where`, `join`, splits and negative sampling."""

import json
import pickle
from pathlib import Path

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from starlette.testclient import TestClient

import estimators as es
from estimators import feature_column as fc
from estimators.serving import create_app

FIXTURE = Path(__file__).parents[1] / "fixtures" / "export-side-table-v1"
ITEMS = pd.DataFrame(
    {"item": [1, 2, 3], "brand": ["a", "b", None], "tags": ["x|y", "y", "x"], "year": [0, 0, 0]}
).assign(price=[0.5, 1.5, 2.5])


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def log(rows=400):
    random = np.random.default_rng(0)
    item = random.integers(1, 5, rows)
    return pd.DataFrame(
        {
            "item": item,
            "user": random.integers(0, 50, rows),
            "day": np.arange(rows) * 10 // rows,
            "year": random.random(rows),
            "y": (random.random(rows) < item / 10).astype(int),
        }
    )


def item_model(**options):
    columns = [
        fc.categorical_column_with_vocabulary("brand"),
        fc.categorical_column_with_hash_bucket("tags", 16),
        fc.crossed_column(["brand", "tags"], 16),
        fc.numeric_column("price", default_value=0.0),
        fc.numeric_column("year"),
    ]
    return es.LinearClassifier(columns, **options)


def logits(model, rows):
    return [float(own["logits"][0]) for own in model.predict(rows)]


ASKED = {"item": [3, 1, 9, 2], "year": [0.5] * 4}
MERGED = pd.DataFrame(ASKED).merge(ITEMS.drop(columns="year"), "left", "item").drop(columns="item")


def served(export, instances):
    client = TestClient(create_app(export, name="m", max_batch_size=1))
    return client.post("/v1/models/m:predict", content=json.dumps({"instances": instances}))


@pytest.mark.parametrize("in_memory", [False, True])
def test_a_model_looks_up_what_it_joined_and_an_export_carries_it(in_memory, caplog):
    ITEMS.to_csv("items.csv", index=False)
    options = {"label": "y", "separators": {"tags": "|"}, "batch_size": 100}
    data = es.Dataset(log(), join={"item": ITEMS if in_memory else "items.csv"}, **options)
    merged = log().merge(ITEMS.drop(columns="year"), "left", "item")
    by_hand = item_model().train(es.Dataset(merged, **options))
    expected = pytest.approx(logits(by_hand, MERGED), abs=1e-6)

    model = item_model(model_dir="model").train(data)

    for own in (model, es.load("model"), pickle.loads(pickle.dumps(model))):
        assert logits(own, ASKED) == expected
    assert "1 of the 4 rows read have no match for their 'item'" in caplog.text
    assert model.evaluate(es.Dataset(log(), "y")) == by_hand.evaluate(es.Dataset(merged, "y"))
    with pytest.raises(es.DataError, match="no feature 'year'"):
        logits(model, {"item": [1]})
    export = es.load("model").export("exports")
    bare = model.export("bare", side_tables=False)
    Path("items.csv").unlink()
    if not in_memory:
        with pytest.raises(es.DataError, match=r"does not exist.*The model looks up 'item' there"):
            logits(es.load("model"), ASKED)
    loaded = pickle.loads(pickle.dumps(es.load(export)))
    for rows in (ASKED, es.Dataset(pd.DataFrame(ASKED)), MERGED):
        assert logits(loaded, rows) == expected
    instances = pd.DataFrame(ASKED).to_dict("records")
    instances[3] = {"item": 9, "year": 0.5, "brand": "b", "tags": ["y"], "price": 1.5}
    assert [own["logits"][0] for own in served(export, instances).json()["predictions"]] == expected
    assert logits(model, MERGED) == expected
    with pytest.raises(es.DataError, match="no feature 'brand'"):
        logits(es.load(bare), ASKED)


def test_later_training_grows_a_joined_vocabulary_without_naming_the_join_again():
    ITEMS.to_csv("items.csv", index=False)
    brand = fc.categorical_column_with_vocabulary("brand", grow=True)
    model = es.LinearClassifier([brand]).train(es.Dataset(log(), "y", join={"item": "items.csv"}))
    ITEMS.assign(brand=["a", "b", "new"]).to_csv("items.csv", index=False)

    model.train(es.Dataset(log(300), "y"))

    assert {"a", "b", "new"} <= set(model.get_vocabulary(brand))


def test_a_delta_carries_a_changed_side_table():
    ITEMS.to_csv("items.csv", index=False)
    model = item_model().train(es.Dataset(log(), "y", join={"item": "items.csv"}))
    before = logits(es.load(model.export("exports")), ASKED)
    ITEMS.assign(item=[1, 2, 9], price=100).to_csv("items.csv", index=False)

    after = logits(es.load(model.export("exports", delta=True)), ASKED)

    assert after == pytest.approx(logits(model, ASKED), abs=1e-5)
    assert after != pytest.approx(before, abs=1e-3)


def test_a_stored_side_table_still_opens():
    expected = json.loads((FIXTURE / "expected.json").read_text())

    assert logits(es.load(FIXTURE), ASKED) == pytest.approx(expected, abs=1e-6)


def clicks(rows=40_000):
    random = np.random.default_rng(0)
    x = random.normal(size=rows)
    return {"x": x, "y": (random.random(rows) < 1 / (1 + np.exp(3.5 - x))).astype(int)}


class Counting(es.Hook):
    def __init__(self, stop_at=None):
        self.stop_at = stop_at

    def after_step(self, run):
        self.examples = run.examples
        if run.step == self.stop_at:
            run.request_stop()


def click_model(**options):
    optimizer = optax.adam(optax.cosine_decay_schedule(0.1, 130))
    return es.LinearClassifier([fc.numeric_column("x")], optimizer=optimizer, **options)


def test_sampled_negatives_leave_predictions_calibrated_and_resume_exactly():
    rows = clicks()
    data = es.Dataset(rows, "y", negative_sample_rate=0.1, batch_size=512, epochs=12, shuffle=True)
    reference = LogisticRegression(C=1e6).fit(rows["x"][:, None], rows["y"])
    asked = {"x": [-1.0, 0.0, 2.0]}
    counter = Counting()

    model = click_model().train(data, [counter])
    click_model(model_dir="model").train(data, [Counting(stop_at=17)])
    resumed = click_model(model_dir="model").train(data)

    positives = rows["y"].sum()
    assert counter.examples / 12 == pytest.approx(positives + (40_000 - positives) / 10, rel=0.04)
    assert logits(model, asked) == pytest.approx(
        reference.decision_function([[-1], [0], [2]]), abs=0.1
    )
    metrics = model.evaluate(data)
    assert metrics["label/mean"] == pytest.approx(rows["y"].mean())
    assert metrics["prediction/mean"] == pytest.approx(rows["y"].mean(), rel=0.05)
    assert logits(resumed, asked) == logits(model, asked)
    assert logits(es.load(model.export("exports")), asked) == pytest.approx(logits(model, asked))
    assert es.drift(model, data)["x"]["shift"] < 0.003


def test_one_short_epoch_is_calibrated_and_the_rate_may_then_change():
    def overshoot(model):
        metrics = model.evaluate(data.replace(batch_size=40_000))
        return metrics["prediction/mean"] / metrics["label/mean"]

    rows = clicks() | {"word": ["a"] * 40_000}
    data = es.Dataset(rows, "y", negative_sample_rate=0.05, shuffle=True)
    columns = [fc.categorical_column_with_vocabulary("word")]

    model = es.LinearClassifier(columns, model_dir="model").train(data)

    assert overshoot(model) == overshoot(es.load("model")) == pytest.approx(1, abs=0.15)
    for rate in (None, 0.5):
        other = data.replace(negative_sample_rate=rate)
        warm = es.LinearClassifier(columns, warm_start_from="model").train(other)
        assert overshoot(warm) == pytest.approx(1, abs=0.15)


def test_a_warm_start_with_a_rate_keeps_the_predictions():
    data = es.Dataset(clicks(1000), "y")
    model = click_model(model_dir="model").train(data)
    frozen = es.LinearClassifier(
        [fc.numeric_column("x")], optimizer=optax.sgd(0.0), warm_start_from="model"
    )

    frozen.train(data.replace(negative_sample_rate=0.1))

    assert logits(frozen, {"x": [0.5]}) == logits(model, {"x": [0.5]})


def test_the_pure_level_predicts_as_a_sampled_model_does_or_warns():
    data = es.Dataset(clicks(1000), "y", negative_sample_rate=0.1)
    model = click_model(model_dir="model").train(data)

    def restored_logit(**options):
        declared = {"feature_columns": model.feature_columns, "params": model.params}
        program = es.compile_model(es.LinearClassifier.model_fn, **declared, **options)
        batch = program.encode({"x": [0.5]})
        state, _ = program.restore("model", program.init(jax.random.key(0), batch))
        return program.predict_step(state, batch)["logits"].item()

    assert [restored_logit(learn_from=data)] == pytest.approx(logits(model, {"x": [0.5]}))
    with pytest.warns(match="another offset of the logit"):
        restored_logit()


def test_the_negative_word_is_the_first_of_the_vocabulary():
    rows = {"x": np.zeros(1000), "y": ["skip"] * 900 + ["buy"] * 90 + [None] * 10}
    data = es.Dataset(rows, "y", negative_sample_rate=1e-9, skip_missing_labels=True)
    counter = Counting()

    click_model(label_vocabulary=["skip", "buy"]).train(data, [counter])

    assert counter.examples == 90


def test_sampling_is_refused_where_it_would_spoil_the_predictions():
    columns = [fc.numeric_column("x")]
    data = es.Dataset(clicks(100), "y", negative_sample_rate=0.5)

    def model_fn(features, labels, mode, params):
        found = es.linear_model(features, columns)
        return es.BinaryClassHead().create_estimator_spec({}, mode, found, labels)

    for model in (es.LinearRegressor(columns), es.Estimator(model_fn, feature_columns=columns)):
        with pytest.raises(es.ConfigError, match="`negative_sample_rate` needs"):
            model.train(data)
    with pytest.raises(es.DataError, match=r"row 1: the label 'y' is 0\.5"):
        click_model().train(data.replace(source={"x": [1, 2], "y": [0, 0.5]}))
