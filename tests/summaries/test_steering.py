"""`train_and_evaluate`, early stopping and the falling rate."""

import signal

import pytest

import estimators as es
from tests.summaries.walk import Crash, place, road, target, walker


class Evaluations(es.Hook):
    def __init__(self):
        self.seen = {}

    def after_evaluation(self, run, metrics):
        self.seen[run.step] = metrics["average_loss"]


def run(model, hooks, goal=3, data=None, max_steps=None, **when):
    evaluations = Evaluations()
    metrics, _ = es.train_and_evaluate(
        model,
        es.TrainSpec(data or road(), max_steps, hooks),
        es.EvalSpec(target(goal), 1, hooks=[evaluations], **(when or {"every_steps": 1})),
    )
    return metrics, evaluations.seen


@pytest.mark.parametrize(
    ("when", "steps"),
    [
        ({"every_steps": 4}, [4, 8, 9]),
        ({"every_epochs": 1}, [3, 6, 9]),
        ({"every_epochs": 2}, [6, 9]),
        ({"start_delay_secs": 0, "throttle_secs": 1e6}, [1, 9]),
    ],
)
def test_evaluations_come_when_asked_and_once_at_the_end(when, steps):
    metrics, seen = run(walker(), [], goal=0, data=road(3, epochs=3), **when)

    assert seen == {step: step for step in steps}
    assert metrics["average_loss"] == 9


def test_epochs_of_an_input_that_has_none_are_refused():
    with pytest.raises(es.ConfigError, match="every_steps"):
        run(walker(), [], data=target(0), max_steps=3, every_epochs=1)


@pytest.mark.parametrize("folder", [False, True])
@pytest.mark.parametrize("metric", ["average_loss", "accuracy"])
def test_early_stopping_ends_with_the_best_variables(folder, metric, tmp_path):
    model = walker(tmp_path if folder else None, keep_checkpoint_max=1)

    metrics, seen = run(model, [es.EarlyStopping(metric, patience=2)])

    assert seen == {1: 2, 2: 1, 3: 0, 4: 1, 5: 2}
    assert (place(model), metrics["average_loss"], metrics["global_step"]) == (3, 0, 5)
    if folder:
        assert place(walker(tmp_path)) == 3


def test_the_best_checkpoint_is_kept_though_the_run_ends_with_the_last(tmp_path):
    model = walker(tmp_path, keep_checkpoint_max=1)

    run(model, [es.EarlyStopping(patience=2, restore_best=False)])

    best = model.evaluate(target(0), checkpoint_path=tmp_path / "best")
    assert (place(model), best["average_loss"], best["global_step"]) == (5, 3, 3)


def test_an_improvement_below_min_delta_is_a_stall():
    _, seen = run(walker(), [es.EarlyStopping(patience=2, min_delta=2.5)], goal=40)

    assert list(seen) == [1, 2, 3]


@pytest.mark.parametrize("data", [road(), target(0)], ids=["dataset", "pair"])
def test_early_stopping_counts_on_after_a_crash(data, tmp_path):
    with pytest.raises(Crash.Error):
        run(walker(tmp_path, save_checkpoints_steps=1), [es.EarlyStopping(), Crash(5)], 3, data, 50)

    model = walker(tmp_path)
    _, seen = run(model, [es.EarlyStopping()], 3, data, 50)

    assert seen == {5: 2, 6: 3}
    assert place(model) == 3


@pytest.mark.parametrize("folder", [False, True], ids=["memory", "folder"])
def test_the_best_survives_a_restart(folder, tmp_path):
    model = walker(tmp_path if folder else None)
    run(model, [es.EarlyStopping(patience=9), es.StopAtStepHook(4)])

    model = walker(tmp_path) if folder else model
    _, seen = run(model, [es.EarlyStopping(patience=9), es.StopAtStepHook(2)])

    assert seen == {5: 1, 6: 2}
    assert place(model) == 3


def test_a_run_that_stopped_early_stays_stopped_until_it_gets_other_data(tmp_path):
    run(walker(tmp_path), [es.EarlyStopping(patience=1)])

    metrics, seen = run(walker(tmp_path), [es.EarlyStopping(patience=1)])
    assert (seen, metrics["global_step"], metrics["average_loss"]) == ({}, 4, 0)

    model = walker(tmp_path)
    run(model, [es.EarlyStopping(patience=1)], goal=6, data=road(40))
    assert place(model) == 6


def test_the_rate_falls_at_each_stall_down_to_its_floor_and_across_a_restart(tmp_path):
    def hooks(steps):
        return [es.ReduceRateOnPlateau(min_scale=0.2), es.StopAtStepHook(steps)]

    _, first = run(walker(tmp_path), hooks(3), goal=1)
    _, second = run(walker(tmp_path), hooks(3), goal=1)

    assert list((first | second).values()) == pytest.approx([0, 1, 1.5, 1.75, 1.95, 2.15])


def test_the_rate_waits_for_patience_stalls():
    _, seen = run(walker(), [es.ReduceRateOnPlateau(patience=2)], goal=1, max_steps=6)

    assert list(seen.values()) == [0, 1, 2, 2.5, 3, 3.25]


def test_a_misspelt_metric_is_named():
    with pytest.raises(es.ConfigError, match="Did you mean 'accuracy'"):
        run(walker(), [es.EarlyStopping("acuracy")])


@pytest.mark.parametrize("hook", [es.EarlyStopping, es.ReduceRateOnPlateau])
def test_a_hook_that_needs_evaluations_warns_in_plain_training(hook):
    with pytest.warns(UserWarning, match="train_and_evaluate"):
        walker().train(road(2), [hook()])


def test_a_signal_at_the_step_that_stops_early_does_not_cost_the_best_variables(tmp_path):
    class Terminate(es.Hook):
        def after_step(self, run):
            if run.step == 5:
                signal.raise_signal(signal.SIGTERM)

    with pytest.raises(SystemExit):
        run(walker(tmp_path), [es.EarlyStopping(patience=2), Terminate()])
    assert place(walker(tmp_path)) == 5

    metrics, _ = run(walker(tmp_path), [es.EarlyStopping(patience=2)])

    assert (place(walker(tmp_path)), metrics["average_loss"]) == (3, 0)
