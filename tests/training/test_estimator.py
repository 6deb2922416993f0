import itertools
import threading
import time
import warnings

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet
import pytest
import sklearn.metrics

import estimators as es
from estimators import feature_column as fc
from tests.training.models import (
    AGE,
    COLUMNS,
    USER,
    assert_same,
    classifier,
    everything,
    pair,
    table,
)


@pytest.fixture(scope="module")
def trained():
    return classifier().train(es.Dataset(table(500), label="y", batch_size=50, epochs=10))


def step_of(model):
    return model.get_variable_value("global_step")


def test_steps_add_and_max_steps_is_a_total():
    model = classifier()

    assert step_of(model.train(pair(), max_steps=5).train(pair(), max_steps=5)) == 5
    assert step_of(model.train(pair(), steps=5).train(pair(), steps=5)) == 15
    assert step_of(model.train(pair())) == 16
    assert step_of(model.train(es.Dataset(table(32), label="y", batch_size=16), steps=7)) == 23
    assert step_of(model.train(pair(), [es.StopAtStepHook(last_step=25)], steps=9)) == 25
    with pytest.warns(UserWarning, match="ended after 2 steps, of the 9"):
        model.train(lambda: iter([pair(), pair()]), steps=9)
    with pytest.raises(es.ConfigError, match="not both"):
        model.train(pair(), steps=1, max_steps=1)


def test_an_iterator_is_read_on_another_thread_and_no_further_than_steps():
    threads = []

    def batches():
        while True:
            threads.append(threading.current_thread())
            yield pair()

    classifier().train(batches(), steps=30)

    assert len(threads) == 30
    assert threading.main_thread() not in threads[1:]


def test_input_runs_only_a_few_batches_ahead_of_the_steps():
    made = []

    class Lead(es.Hook):
        def after_step(self, run):
            assert len(made) - run.step <= 6

    classifier().train((made.append(1) or pair() for _ in range(50)), [Lead()])

    assert len(made) == 50


def test_metrics_do_not_depend_on_the_batch_size_and_match_scikit_learn(trained):
    rows = table(1001, seed=1)

    large, small = (trained.evaluate(es.Dataset(rows, label="y", batch_size=n)) for n in (1000, 7))

    assert large | {"loss": 0} == pytest.approx(small | {"loss": 0}, rel=1e-6)
    scores = [row["logistic"][0] for row in trained.predict(es.Dataset(rows))]
    assert large["auc"] == pytest.approx(sklearn.metrics.roc_auc_score(rows["y"], scores), abs=1e-6)
    assert large["average_loss"] == pytest.approx(
        sklearn.metrics.log_loss(rows["y"], scores), rel=1e-5
    )
    assert large["auc"] > 0.95
    assert {type(value) for value in large.values()} == {float, int}


def test_one_class_gives_nan_auc_with_a_warning(trained):
    with pytest.warns(UserWarning, match="NaN.*auc"):
        metrics = trained.evaluate((pair()[0], np.zeros(16)))

    assert np.isnan(metrics["auc"])
    assert np.isfinite([metrics["accuracy"], metrics["average_loss"]]).all()


def test_slices_and_groups_match_their_rows_evaluated_alone(trained):
    rows = pd.DataFrame(table(200, seed=2) | {"shop": [1, 2] * 100})

    metrics = trained.evaluate(
        es.Dataset(rows, label="y", batch_size=50), slice_by="shop", group_by="shop"
    )

    alone = [
        trained.evaluate(es.Dataset(rows[rows.shop == s], label="y", batch_size=50)) for s in (1, 2)
    ]
    for shop, own in zip("12", alone, strict=True):
        assert metrics["slices"]["shop"][shop]["average_loss"] == pytest.approx(own["average_loss"])
    assert metrics["grouped_auc"] == pytest.approx(np.mean([own["auc"] for own in alone]))


def test_slicing_by_a_feature_works_after_a_plain_evaluation_of_the_same_data(trained):
    data = es.Dataset(rows := table(50), label="y", batch_size=50)
    trained.evaluate(data)

    assert trained.evaluate(data, slice_by="user")["slices"]["user"].keys() == set(rows["user"])


@pytest.mark.parametrize("call", ["predict", "evaluate"])
def test_nothing_trained_is_an_error_and_never_random_weights(call, tmp_path):
    with pytest.raises(es.CheckpointError, match="not been trained"):
        getattr(classifier(tmp_path / "none"), call)(pair())


def test_every_kind_of_input_gives_the_same_predictions_in_order(trained, tmp_path):
    rows = table(37, seed=3)
    del rows["y"]
    frame = pd.DataFrame(rows)
    frame.assign(tags=["|".join(map(str, t)) for t in rows["tags"]]).iloc[:, ::-1].to_csv(
        tmp_path / "a.csv"
    )
    pyarrow.parquet.write_table(pa.table(rows), tmp_path / "a.parquet")
    inputs = [
        frame,
        pl.DataFrame(rows),
        lambda: [frame[:5], frame[5:6], frame[6:]],
        es.Dataset(pa.table(rows), batch_size=8, shuffle=True, epochs=3),
        es.Dataset(tmp_path / "a.csv", label="y", separators={"tags": "|"}),
        tmp_path / "a.parquet",
    ]
    expected = [row["logits"] for row in trained.predict(rows)]

    for given in inputs:
        np.testing.assert_allclose(
            [row["logits"] for row in trained.predict(given)], expected, atol=1e-6
        )


def test_a_kept_field_comes_out_as_it_is_written(tmp_path):
    (tmp_path / "a.csv").write_text("tags,y\na | b,1\nN/A,0\n,0\n")
    data = es.Dataset(tmp_path / "a.csv", "y", separators={"tags": "|"})
    tags = fc.categorical_column_with_vocabulary_list("tags", ["a", "b"])
    model = es.LinearRegressor([tags]).train(data)

    kept, plain = (next(model.predict(data, None, False, keep=keep)) for keep in ("tags", None))

    assert kept["tags"].tolist() == ["a | b", "N/A", None]
    np.testing.assert_array_equal(kept["predictions"], plain["predictions"])


def test_predict_selects_keys_and_keeps_fields(trained):
    features = pair(2)[0] | {"id": [2**60 + 1, 7]}

    rows = list(trained.predict(features, predict_keys="classes", keep="id"))

    assert [list(row) for row in rows] == [["id", "classes"]] * 2
    assert [row["id"] for row in rows] == [str(2**60 + 1), "7"]
    with pytest.raises(es.ConfigError, match="Did you mean 'logits'"):
        list(trained.predict(features, predict_keys=["logit"]))


def test_a_nan_loss_stops_training_with_its_step_and_leaves_the_last_good_checkpoint(tmp_path):
    bad = (pair()[0] | {"age": np.full(16, np.nan)}, pair()[1])
    model = classifier(tmp_path, config=es.RunConfig(save_checkpoints_steps=2))

    with pytest.raises(es.NanLossError, match=r"NaN at step 6.*that of step 4"):
        model.train([pair()] * 5 + [bad] + [pair()] * 20)

    assert step_of(model) == 4
    assert all(np.isfinite(value).all() for value in everything(model).values())


@pytest.mark.parametrize(("pause", "good", "most"), [(0, 100, 25), (0.15, 6, 2)])
def test_a_nan_loss_is_seen_within_a_burst_which_is_short_if_steps_are_slow(pause, good, most):
    bad, seen = (pair()[0] | {"age": np.full(16, np.nan)}, pair()[1]), []

    class Pause(es.Hook):
        def after_step(self, run):
            seen.append(run.step)
            time.sleep(pause)

    with pytest.raises(es.NanLossError, match=f"NaN at step {good + 1},"):
        classifier().train([pair()] * good + [bad] + [pair()] * 50, [Pause()])

    assert good < seen[-1] <= good + most


def test_a_stop_takes_few_batches_from_a_stream_beyond_those_that_it_trained_on():
    taken = itertools.count()

    class Stop(es.Hook):
        def after_step(self, run):
            if run.step == 40:
                run.request_stop()

    classifier().train((pair() for _ in taken), [Stop()])

    assert 40 <= next(taken) <= 45


def test_a_last_step_that_ruins_a_variable_is_not_saved(tmp_path):
    def model_fn(features, labels, mode, params):
        return es.EstimatorSpec(
            mode, {}, jnp.sqrt(es.linear_model(features, [USER.categorical_column]))
        )

    model = es.Estimator(model_fn, feature_columns=[USER.categorical_column], model_dir=tmp_path)

    with pytest.raises(es.NanLossError, match="After step 1, 'linear/bias' holds NaN"):
        model.train(pair())
    assert model.latest_checkpoint() is None


def test_a_bad_row_is_named_and_the_steps_before_it_are_kept(tmp_path):
    with pytest.raises(es.DataError, match=r"batch 2, row 15.*label"):
        classifier(tmp_path).train([pair(), pair(), (pair()[0], [0] * 15 + [2])])

    assert step_of(classifier(tmp_path)) == 2


def test_input_that_exits_leaves_the_steps_before_it_saved(tmp_path):
    def batches():
        yield from [pair()] * 3
        raise SystemExit

    with pytest.raises(SystemExit):
        classifier(tmp_path).train(batches)

    assert step_of(classifier(tmp_path)) == 3


def test_a_field_that_a_file_lacks_is_an_error_despite_a_default(tmp_path):
    (tmp_path / "a.csv").write_text("agee,y\n1,0\n")

    with pytest.raises(es.DataError, match=r"a\.csv.*Did you mean 'agee'"):
        es.LinearClassifier([fc.numeric_column("age", default_value=0)]).train(
            es.Dataset(tmp_path / "a.csv", "y")
        )


@pytest.mark.parametrize("value", ["inf", "-1e39"])
def test_a_number_that_is_not_finite_in_a_file_is_an_error_with_its_line(tmp_path, value):
    (tmp_path / "a.csv").write_text(f"age,y\n1,0\n{value},1\n")

    with pytest.raises(es.DataError, match=r"a\.csv, line 3.*'age'.*not finite"):
        es.LinearClassifier([AGE]).train(es.Dataset(tmp_path / "a.csv", "y"))


def test_nan_logits_get_a_warning(trained):
    with pytest.warns(UserWarning, match="logits are NaN"):
        list(trained.predict(pair(2)[0] | {"age": np.array([0, np.nan])}))


def test_negative_weights_get_a_warning():
    with pytest.warns(UserWarning, match="'w' are negative"):
        es.BaselineClassifier(weight_column="w").train(({"w": [1.0, -1.0]}, [0, 1]))


def test_features_that_tell_nothing_get_a_warning():
    columns = [
        fc.categorical_column_with_vocabulary_list(k, ["a", "b"], default_value=0) for k in "uvw"
    ]
    rows = {"u": ["A", "B"] * 20, "v": [""] * 40, "w": ["A"] * 39 + ["a"], "y": [0, 1] * 20}

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        es.LinearClassifier(columns).train(es.Dataset(rows, label="y"))

    messages = sorted(str(warning.message)[:36] for warning in caught)
    assert messages == [
        "The feature 'u' is out of vocabulary",
        "The feature 'v' is missing in all of",
    ]


def custom(body, columns=COLUMNS, **options):
    return es.Estimator(
        lambda f, labels, mode, _: body(f, labels, mode), feature_columns=columns, **options
    )


@pytest.mark.parametrize("shape", [(16,), (16, 1)])
def test_a_model_fn_with_no_head_gets_labels_as_they_were_fed(shape):
    def body(features, labels, mode):
        logits = nn.Dense(2)(features["age"])
        if mode == es.ModeKeys.PREDICT:
            return es.EstimatorSpec(mode, {"logits": logits})
        assert (labels.shape, labels.dtype) == (shape, jnp.int32)
        losses = es.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits)
        return es.EstimatorSpec(mode, loss=losses, metrics={"age": features["age"]})

    features, labels = pair()
    model = custom(body).train((features, labels.reshape(shape)))

    metrics = model.evaluate((features, labels.reshape(shape)))

    logits = np.array([row["logits"] for row in model.predict(features)])
    expected = np.log(np.exp(logits).sum(1)) - logits[np.arange(16), labels]
    assert metrics["average_loss"] == pytest.approx(expected.mean(), rel=1e-5)
    assert metrics["age"] == pytest.approx(features["age"].mean(), rel=1e-5)


def loss_of(x, mode):
    return es.EstimatorSpec(mode, x, x.sum())


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda f, _, mode: loss_of(f["user"], mode), r"numeric_column\('user'\)"),
        (lambda f, _, mode: f["age"], "must return an `EstimatorSpec`"),
        (lambda f, y, mode: es.EstimatorSpec(mode, {}, f["age"] * y[None]), r"\(16, 16\)"),
        (lambda f, y, mode: es.EstimatorSpec(mode, {}, f["age"][:3]), "each of 16 examples"),
        (
            lambda f, _, m: loss_of(es.input_layer(f, [fc.numeric_column("z")]), m),
            "'z'.*feature_columns",
        ),
        (
            lambda f, _, m: loss_of(es.linear_model(f, [AGE]) + es.linear_model(f, [AGE]), m),
            "name=",
        ),
        (
            lambda f, _, m: loss_of(
                nn.Dense(1)(nn.Dense(1)(f["age"]) if m == "train" else f["age"]), m
            ),
            r"Dense_1.*name=",
        ),
    ],
)
def test_a_mistake_in_a_model_fn_says_what_to_do(body, message):
    with pytest.raises(es.ConfigError, match=message):
        custom(body).train(pair())


def test_a_named_layer_may_serve_one_mode(tmp_path):
    def body(features, labels, mode):
        x = features["age"]
        extra = nn.Dense(1, name="auxiliary")(x).mean() if mode == es.ModeKeys.TRAIN else 0
        return es.EstimatorSpec(mode, y := nn.Dense(1)(x), y.mean() + extra)

    expected = next(custom(body, model_dir=tmp_path).train(pair()).predict(pair()))

    reopened = custom(body, model_dir=tmp_path)
    assert next(reopened.predict(pair())) == expected
    assert step_of(reopened.train(pair())) == 2


def test_a_head_made_inside_the_model_fn_reads_words_weights_and_dict_labels():
    def body(features, labels, mode):
        kind = es.MultiClassHead(3, weight_column="w", label_vocabulary=list("abc"), name="kind")
        head = es.MultiHead([kind, es.RegressionHead(name="price", label_normalizer="standard")])
        return head.create_estimator_spec(
            features, mode, es.linear_model(features, [AGE], 4), labels
        )

    age = np.linspace(-2, 2, 60)
    rows = {
        "age": age,
        "w": np.ones(60),
        "kind": np.where(age > 0, "c", "a"),
        "price": 5e4 + 1e4 * age,
    }
    data = es.Dataset(rows, label=["kind", "price"])

    model = custom(body, [AGE], optimizer=optax.sgd(0.2)).train(data, steps=100)

    assert model.evaluate(data)["accuracy/kind"] == 1
    row = next(model.predict({"age": [1.0]}))
    assert row["kind", "classes"] == "c"
    assert row["price", "predictions"] == pytest.approx(6e4, rel=1e-3)


def test_sequences_in_one_layer_must_be_equally_long():
    columns = [fc.sequence_numeric_column("a"), fc.sequence_numeric_column("b")]
    model = custom(
        lambda f, _, m: loss_of(nn.Dense(1)(es.sequence_input_layer(f, columns)[0]), m), columns
    )

    with pytest.raises(es.DataError, match="Row 1 of a batch has 1 steps in 'a' but 2 in 'b'"):
        model.train(({"a": [[1, 2], [3]], "b": [[1, 2], [3, 4]]}, [0, 0]))


@pytest.mark.parametrize("family", ["DNN", "Linear", "DNNLinearCombined", "Baseline"])
@pytest.mark.parametrize("task", ["Classifier", "Regressor", "Estimator"])
def test_each_canned_estimator_learns_and_is_loaded_again(family, task, tmp_path):
    arguments = {
        "DNN": {"hidden_units": [4], "feature_columns": [AGE]},
        "Linear": {"feature_columns": [AGE]},
        "DNNLinearCombined": {
            "linear_feature_columns": [USER.categorical_column],
            "linear_optimizer": "Ftrl",
            "dnn_feature_columns": [AGE],
            "dnn_hidden_units": [4],
        },
        "Baseline": {},
    }[family] | ({"head": es.LogisticRegressionHead()} if task == "Estimator" else {})
    features = pair(64)[0]
    labels = (features["age"] > -0.6).astype(int)
    model = getattr(es, family + task)(model_dir=tmp_path, **arguments)

    metrics = model.train((features, labels), steps=400).evaluate((features, labels))

    share = labels.mean()
    constant = (
        labels.var() if task == "Regressor" else sklearn.metrics.log_loss(labels, [share] * 64)
    )
    if family == "Baseline":
        assert metrics["average_loss"] == pytest.approx(constant, rel=1e-3)
    else:
        assert metrics["average_loss"] < 0.6 * constant
    loaded = es.load(tmp_path)
    assert type(loaded) is type(model)
    assert_same(everything(loaded), everything(model))


def test_train_and_evaluate_evaluates_along_the_way_and_at_the_end():
    steps = []

    class Record(es.Hook):
        def after_evaluation(self, run, metrics):
            steps.append(metrics["global_step"])

    model, spec = classifier(), es.EvalSpec(pair(seed=1), steps=None, every_steps=4)

    metrics, _ = es.train_and_evaluate(model, es.TrainSpec(pair(), 10, [Record()]), spec)

    assert steps == [4, 8, 10]
    assert metrics == model.evaluate(pair(seed=1))


@pytest.mark.parametrize("held_out", [0.25, 0.99])
def test_words_in_parquets_dictionaries_get_the_ids_of_plain_ones(tmp_path, held_out):
    random, size = np.random.default_rng(0), 40_000
    words = random.choice(np.array([*"abcdef", "NA", "", " ", "?", None], object), (3, size))
    data = pa.table({"h": words[0], "v": words[1], "s": words[2], "y": random.normal(size=size)})
    listed = fc.categorical_column_with_vocabulary_list("v", ["NA", "b", "c"], num_oov_buckets=2)
    hashed = [fc.categorical_column_with_hash_bucket(key, 50) for key in "hs"]
    columns = [*hashed, listed, fc.crossed_column([listed, "h"], 50)]

    def trained(use_dictionary):
        pyarrow.parquet.write_table(
            data, tmp_path / "rows", row_group_size=25_000, use_dictionary=use_dictionary
        )
        rows = es.Dataset(tmp_path / "rows", "y", batch_size=500, separators={"s": "|"})
        train, test = rows.split(held_out)
        model = es.LinearRegressor(columns, config=es.RunConfig(routing="device")).train(train)
        return everything(model), model.evaluate(test, slice_by="v")

    (found, metrics), (expected, expected_metrics) = trained(True), trained(False)

    assert_same(found, expected)
    assert metrics == expected_metrics
