"""The logs, as TensorBoard and a strict JSON parser read them."""

import json
import math

import jax
import optax
import pytest
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

import estimators as es
from tests.summaries.walk import Crash, road, target, walker


def events(folder, tag):
    scalars = event_accumulator.EventAccumulator(str(folder)).Reload().Scalars(tag)
    return [(event.step, event.value) for event in scalars]


def lines(folder, key):
    text = (folder / "metrics.jsonl").read_text()
    records = [json.loads(line, parse_constant=pytest.fail) for line in text.splitlines()]
    return [(record["global_step"], record[key]) for record in records if key in record]


def served_steps(folder):
    """The steps that TensorBoard's own server keeps."""
    accumulator = plugin_event_accumulator.EventAccumulator(str(folder))
    return [event.step for event in accumulator.Reload().Tensors("loss")]


@pytest.mark.parametrize("read", [events, lines])
def test_training_logs_loss_rate_and_speed_and_each_evaluation_has_its_folder(read, tmp_path):
    model = walker(tmp_path, optax.sgd(lambda count: count + 1.0), save_summary_steps=2)

    model.train(road(5))
    model.evaluate(target(1))
    model.evaluate(target(5), name="test", slice_by="x")

    assert read(tmp_path, "loss") == [(1, 0), (2, -1), (4, -6), (5, -10)]
    assert read(tmp_path, "learning_rate") == [(1, 1), (2, 2), (4, 4), (5, 5)]
    speeds = dict(read(tmp_path, "examples_per_second"))
    assert list(speeds) == [2, 4, 5]
    assert all(0 < speed < math.inf for speed in speeds.values())
    assert read(tmp_path / "eval", "average_loss") == [(5, 14)]
    assert read(tmp_path / "eval_test", "accuracy") == [(5, -10)]


def test_the_logged_rate_follows_a_new_schedule_and_a_hook(tmp_path):
    class Halve(es.Hook):
        def begin(self, run):
            run.rate_scale = 0.5

    model = walker(tmp_path, optax.sgd(2.0), save_summary_steps=1).train(road(2))
    model.set_optimizer(optax.sgd(lambda count: 10.0 * (count + 1))).train(road(2), [Halve()])

    assert lines(tmp_path, "learning_rate") == [(1, 2), (2, 2), (3, 5), (4, 10)]
    assert model.get_variable_value("walker/bias") == 2 + 2 + 5 + 10


@pytest.mark.parametrize("build", [es.optimizers.ftrl, optax.inject_hyperparams(optax.sgd)])
def test_the_logged_rate_follows_an_optimizers_own_clock(build, tmp_path):
    model = walker(tmp_path, optax.sgd(2.0), save_summary_steps=1).train(road(2))
    model.set_optimizer(build(lambda count: 10.0 * (count + 1))).train(road(2))

    assert lines(tmp_path, "learning_rate") == [(1, 2), (2, 2), (3, 10), (4, 20)]


def test_after_a_crash_each_step_is_logged_once(tmp_path):
    def run(*hooks):
        model = walker(tmp_path, save_summary_steps=1, save_checkpoints_steps=3)
        evaluation = es.EvalSpec(target(0), 1, every_steps=2)
        es.train_and_evaluate(model, es.TrainSpec(road(7), hooks=hooks), evaluation)

    with pytest.raises(Crash.Error):
        run(Crash(5))
    assert len(lines(tmp_path, "loss")) == 5
    with open(tmp_path / "metrics.jsonl", "a") as file:
        file.write('{"loss": -5.0, "glo')
    run()

    assert lines(tmp_path, "loss") == [(step, 1 - step) for step in range(1, 8)]
    assert lines(tmp_path / "eval", "loss") == [(2, 2), (4, 4), (6, 6), (7, 7)]
    assert served_steps(tmp_path) == [1, 2, 3, 4, 5, 6, 7]
    assert served_steps(tmp_path / "eval") == [2, 4, 6, 7]


def test_an_evaluation_starts_a_new_line_after_a_torn_one(tmp_path):
    model = walker(tmp_path).train(road(1))
    (tmp_path / "eval").mkdir()
    (tmp_path / "eval" / "metrics.jsonl").write_text('{"los')

    model.evaluate(target(3))

    last = (tmp_path / "eval" / "metrics.jsonl").read_text().splitlines()[-1]
    assert json.loads(last)["loss"] == 2


def test_an_undefined_metric_is_null_in_json(tmp_path):
    model = es.BaselineClassifier(tmp_path).train(({"x": [0, 0]}, [0, 1]))

    with pytest.warns(UserWarning, match="Undefined"):
        model.evaluate(({"x": [0, 0]}, [1, 1]))

    assert lines(tmp_path / "eval", "auc") == [(1, None)]
    assert math.isnan(events(tmp_path / "eval", "auc")[0][1])


def test_logs_that_cannot_be_written_cost_one_warning(tmp_path, caplog):
    model = walker(tmp_path).train(road(1))
    (tmp_path / "eval").touch()  # Unlike a read-only folder, this also stops root.

    results = [model.evaluate(target(3))["loss"] for _ in range(2)]

    assert results == [2, 2]
    assert caplog.text.count("No summaries are written") == 1


@pytest.mark.parametrize(("every", "process"), [(0, 0), (None, 0), (1, 1)])
def test_nothing_is_logged_if_turned_off_or_in_another_process(
    every, process, tmp_path, monkeypatch
):
    monkeypatch.setattr(jax, "process_index", lambda: process)

    walker(tmp_path, save_summary_steps=every).train(road(2)).evaluate(target(0))

    assert [*tmp_path.rglob("*.jsonl"), *tmp_path.rglob("events.*")] == []


def test_a_name_cannot_lead_out_of_the_model_folder(tmp_path):
    with pytest.raises(es.ConfigError, match="no slash"):
        walker(tmp_path).evaluate(target(0), name="/../../elsewhere")
