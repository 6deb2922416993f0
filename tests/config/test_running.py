"""Running a config, and loading what it saved."""

import shutil
from pathlib import Path

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import estimators as es
from estimators import feature_column as fc

CONFIG = """\
data: {train: d.csv, eval: 0.2, label: y, batch_size: 20, epochs: 2, shuffle: true}
columns:
  x: {type: numeric, normalizer_fn: standard}
  c: {type: embedding, categorical_column: {type: vocabulary}, dimension: 2}
model:
  type: DNNClassifier
  hidden_units: [3]
  optimizer: {type: adam, learning_rate: {type: cosine_decay, init_value: 0.1, decay_steps: 30}}
  table_optimizers: {c: {type: adagrad, learning_rate: 0.3}}
  embedding_lr_multipliers: {c: {type: linear, init_value: 1, end_value: 2, transition_steps: 9}}
run: {save_summary_steps: null}
"""
FEATURES, LABELS = {"x": np.array([1.0, 2.0], np.float32), "c": ["a", "b"]}, np.array([0, 1])


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("config")
    rows = [f"{i % 7},{'abc'[i % 3]},{int(i % 3 == 0)}\n" for i in range(100)]
    (folder / "d.csv").write_text("x,c,y\n" + "".join(rows))
    (folder / "c.yaml").write_text(CONFIG)
    return folder / "c.yaml"


@pytest.fixture(scope="module")
def trained(config):
    experiment = es.from_config(config, model_dir=config.parent / "model")
    return experiment, experiment.run()


@pytest.fixture
def copied(trained, tmp_path):
    return shutil.copytree(trained[0].estimator.model_dir, tmp_path / "model")


def logits(model):
    return next(model.predict(FEATURES, yield_single_examples=False))["logits"]


def assert_same_variables(one, other):
    for name in one.get_variable_names():
        np.testing.assert_array_equal(one.get_variable_value(name), other.get_variable_value(name))


def test_a_finished_run_only_evaluates_and_more_epochs_go_on(config, trained, copied):
    assert trained[1]["global_step"] == 8
    assert es.from_config(config, model_dir=copied).run() == trained[1]

    longer = es.from_config(config, ["data.epochs=3"], copied)
    at_once = es.from_config(config, ["data.epochs=3"])

    assert longer.run()["global_step"] == at_once.run()["global_step"] == 12
    assert_same_variables(longer.estimator, at_once.estimator)


def test_early_stopping_watches_validation_rows_and_reports_on_eval(config):
    class Seen(es.Hook):
        def after_evaluation(self, run, metrics):
            seen.append((run.step, metrics["label/mean"]))

    seen, stopping = [], "train.early_stopping={patience: 2, min_delta: 10}"
    experiment = es.from_config(config, ["train.validation=0.25", "data.epochs=9", stopping])
    metrics = experiment.run([Seen()])

    labels = (np.arange(100) % 3 == 0).reshape(20, 5)
    assert [step for step, _ in seen] == [3, 6, 9]
    assert seen[0][1] == pytest.approx(labels[:, :4].ravel()[3::4].mean())
    assert metrics["label/mean"] == pytest.approx(labels[:, 4].mean())
    assert metrics == experiment.estimator.evaluate(experiment.eval_data)


@pytest.mark.parametrize(
    ("right", "wrong", "kind", "message"),
    [
        ("d.csv", "e.csv", es.DataError, r"line 1: .*Did you mean 'd\.csv'"),
        ("  x:", "  xx:", es.DataError, r"line 3: .*no field 'xx'. Did you mean 'x'"),
        (
            "run:",
            "  gradient_multipliers: {dnn/nothing: 2}\nrun:",
            es.ConfigError,
            r"line 11: .*dnn/logits/bias",
        ),
    ],
)
def test_a_mistake_found_only_by_running_has_its_line(config, right, wrong, kind, message):
    (path := config.with_name("wrong.yaml")).write_text(CONFIG.replace(right, wrong))

    with pytest.raises(kind, match=message):
        es.from_config(path).run()


def test_a_loaded_model_is_the_same_and_trains_on_alike(config, trained, copied, tmp_path):
    twin_dir = shutil.copytree(copied, tmp_path / "twin")
    loaded, twin = es.load(copied), es.from_config(config, model_dir=twin_dir).estimator

    assert (type(loaded), loaded.model_dir) == (es.DNNClassifier, str(copied))
    np.testing.assert_array_equal(logits(loaded), logits(trained[0].estimator))
    for model in (loaded, twin):
        model.train(trained[0].train_data, steps=2)
    assert_same_variables(loaded, twin)


def test_one_checkpoint_loads_without_a_model_dir(trained):
    loaded = es.load(trained[0].estimator.latest_checkpoint())

    assert loaded.model_dir is None
    assert_same_variables(loaded, trained[0].estimator)


def test_a_damaged_newest_checkpoint_is_passed_over(copied):
    (copied / "step-99").mkdir()

    with pytest.warns(UserWarning, match="damaged"):
        step = es.load(copied).get_variable_value("global_step")
    assert step == 8


def test_an_export_loads(trained, tmp_path):
    model = trained[0].estimator
    model.export(tmp_path)

    np.testing.assert_allclose(logits(es.load(tmp_path)), logits(model), rtol=1e-5)


def test_what_is_no_model_is_refused(tmp_path):
    with pytest.raises(es.CheckpointError, match="holds no checkpoint"):
        es.load(tmp_path)
    with pytest.raises(es.CheckpointError, match="warm_start_from"):
        es.load(Path(__file__).parents[1] / "conformance" / "tf_models" / "dnn_classifier")


def test_python_code_is_asked_for_by_name(tmp_path):
    def model_fn(features, labels, mode, params):
        x = params["squash"](es.input_layer(features, params["columns"])) * params["gain"]
        return params["head"].create_estimator_spec(features, mode, nn.Dense(1)(x), labels)

    columns = [
        fc.numeric_column("x", normalizer_fn=jnp.sqrt),
        fc.embedding_column(fc.categorical_column_with_hash_bucket("c", 5), 2),
    ]
    params = {"columns": columns, "head": es.BinaryClassHead(), "gain": 2, "squash": jnp.sin}
    model = es.Estimator(
        model_fn,
        feature_columns=columns,
        params=params,
        optimizer=optax.adam(0.1),
        table_optimizers={columns[1]: optax.adam(0.2)},
        model_dir=tmp_path,
    ).train((FEATURES, LABELS), steps=1)

    given = {}
    needs = {"feature_columns": columns[::-1], "params": {"squash": jnp.sin}, "model_fn": model_fn}
    for name, value in needs.items():
        with pytest.raises(es.CheckpointError, match=f"{name}="):
            es.load(tmp_path, **given)
        given[name] = value
    loaded = es.load(tmp_path, **given)

    np.testing.assert_array_equal(logits(loaded), logits(model))
    np.testing.assert_array_equal(
        loaded.get_slot("Dense_0/bias", "mu"), model.get_slot("Dense_0/bias", "mu")
    )
    with pytest.raises(es.ConfigError, match="optimizer="):
        loaded.train((FEATURES, LABELS), steps=1)
    again = es.load(tmp_path, optimizer=optax.adam(0.1), **given).train((FEATURES, LABELS), steps=1)
    assert again.get_variable_value("global_step") == 2


def test_the_device_count_is_not_inherited(trained, tmp_path):
    columns = trained[0].estimator.feature_columns
    config = es.RunConfig(seed=5, devices="all")
    es.LinearClassifier(columns[:1], tmp_path, config=config).train((FEATURES, LABELS), steps=1)

    assert es.load(tmp_path).config == es.RunConfig(seed=5)
