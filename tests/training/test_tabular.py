"""What `init`'s recipe is made of: an ensemble, averaged weights and a refit."""

import shutil
from pathlib import Path

import jax
import numpy as np
import optax
import pandas as pd
import pytest

import estimators as es
from estimators import feature_column as fc

FIXTURE = Path(__file__).parents[1] / "fixtures" / "tabular-v1"
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(32, 2)).astype("f")
Y = (X @ [1.0, -2.0] + 0.5).astype("f")
COLUMNS = [fc.numeric_column("x", 2)]
CONFIG = """
data: {train: rows.csv, label: y, batch_size: 32, shuffle: true}
columns:
  x: {type: piecewise_linear, source_column: {type: numeric, key: x, normalizer_fn: robust}}
  ids:
    type: embedding
    categorical_column: {type: vocabulary, key: id, min_count: 20, grow: true}
    dimension: 2
  statistics:
    type: target_statistics
    categorical_column: {type: hash_bucket, key: id, hash_bucket_size: 100000}
model:
  type: EnsembleEstimator
  head: {type: RegressionHead}
  members: 2
  hidden_units: [4]
  dropout: 0.1
  optimizer: {type: adam, learning_rate: 0.02}
  average_steps: 10
train:
  validation: 0.2
  eval_every_steps: 10
  early_stopping: {patience: 2}
  max_steps: 40
  refit: 0.5
run: {save_summary_steps: null}
"""
QUERIES = {"x": [0.3, None, -1.0], "id": ["w1", "w2", "new"]}


def predicted(model, rows=QUERIES):
    return np.ravel([row["predictions"] for row in model.predict(rows)])


def write_experiment(folder):
    random = np.random.default_rng(0)
    ids = np.arange(400) % 23
    x = random.normal(size=400).round(2)
    rows = pd.DataFrame({"x": x, "id": [f"w{i}" for i in ids], "y": abs(x) + ids % 2})
    rows.to_csv(folder / "rows.csv", index=False)
    (folder / "config.yaml").write_text(f"model_dir: {folder / 'model'}" + CONFIG)
    return folder / "config.yaml"


def test_averaged_weights_are_a_moving_average_of_what_plain_optax_reaches():
    model = es.LinearRegressor(COLUMNS, optimizer=optax.adam(0.1), average_steps=4)
    model.train(({"x": X}, Y), steps=40)

    optimizer = optax.adam(0.1)
    reached = average = np.zeros(3, "f")
    state = optimizer.init(reached)
    gradient = jax.jit(jax.grad(lambda w: ((X @ w[:2] + w[2] - Y) ** 2).mean()))
    for step in range(40):
        update, state = optimizer.update(gradient(reached), state)
        reached = reached + update
        average = average + (reached - average) * max(1 / 4, 8 / (8 + step))

    np.testing.assert_allclose(predicted(model, {"x": X}), X @ average[:2] + average[2], atol=1e-4)


def test_members_learn_alone_and_predict_together():
    model = es.EnsembleEstimator(
        es.heads.RegressionHead(), [3], COLUMNS, members=2, optimizer=optax.sgd(0.1)
    )
    names = [f"dnn/{n}/{p}" for n in ("hiddenlayer_0", "logits") for p in ("kernel", "bias")]

    def own_logits(weights):
        return (jax.nn.relu(X @ weights[0] + weights[1]) @ weights[2] + weights[3])[..., 0]

    model.train(({"x": X}, Y), steps=1)
    before = [model.get_variable_value(name) for name in names]
    model.train(({"x": X}, Y), steps=1)
    after = [model.get_variable_value(name) for name in names]

    with jax.numpy_rank_promotion("allow"):
        gradients = jax.grad(lambda weights: ((own_logits(weights) - Y) ** 2).mean())(before)
        expected = own_logits(after).mean(axis=0)
    for old, gradient, new in zip(before, gradients, after, strict=True):
        np.testing.assert_allclose(new, old - 0.1 * gradient, atol=1e-5)
    np.testing.assert_allclose(predicted(model, {"x": X}), expected, atol=1e-5)
    assert not np.allclose(*after[0])


@pytest.fixture(scope="module")
def refitted(tmp_path_factory):
    experiment = es.from_config(write_experiment(tmp_path_factory.mktemp("refit")))
    return experiment, experiment.run()


def test_a_refit_goes_on_from_the_best_step_and_counts_each_row_once(refitted):
    experiment, metrics = refitted
    model = es.load(experiment.estimator.model_dir)
    learned = es.checkpoint.open_checkpoint(model.model_dir).metadata["learned"]
    statistics = model.feature_columns[-1].with_learned(learned)

    assert metrics["global_step"] == 40 + 20
    assert statistics.by_id[1][:, 0].sum() == 400
    assert not any(model.get_vocabulary("id"))  # No id has 20 rows, unless some count twice.
    np.testing.assert_allclose(predicted(model), predicted(experiment.estimator), 1e-6)


def test_a_finished_refit_is_not_run_again(refitted):
    experiment, metrics = refitted

    again = es.from_config(Path(experiment.estimator.model_dir).with_name("config.yaml")).run()

    assert again == pytest.approx(metrics)


@pytest.mark.parametrize("step", [25, 47])
def test_an_interrupted_run_ends_as_a_whole_one_does(refitted, tmp_path, step):
    class Interrupt(es.Hook):
        def after_step(self, run):
            if run.step == step:
                raise RuntimeError("interrupted")

    config = write_experiment(tmp_path)
    with pytest.raises(RuntimeError, match="interrupted"):
        es.from_config(config, ["run.save_checkpoints_steps=5"]).run([Interrupt()])

    assert es.from_config(config).run() == pytest.approx(refitted[1], rel=1e-5)


def test_an_export_predicts_as_the_model_does(refitted, tmp_path):
    model = refitted[0].estimator

    np.testing.assert_allclose(predicted(es.load(model.export(tmp_path))), predicted(model), 1e-5)


def test_a_refit_needs_validation_rows(tmp_path):
    with pytest.raises(es.ConfigError, match="`refit` needs"):
        es.from_config(write_experiment(tmp_path), ["train.validation=null"])


def test_a_stored_model_predicts_as_it_did(tmp_path):
    model = es.load(shutil.copytree(FIXTURE, tmp_path / "model"))

    np.testing.assert_allclose(predicted(model), np.loadtxt(FIXTURE.with_suffix(".txt")), 1e-5)
