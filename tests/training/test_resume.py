import contextlib
import logging
import multiprocessing
import signal
import time

import jax
import numpy as np
import pytest

import estimators as es
from tests.training import resumable
from tests.training.models import assert_same, classifier, everything, table


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    resumable.write_files(folder := tmp_path_factory.mktemp("data"))
    return folder


@pytest.fixture(scope="module")
def uninterrupted(files):
    return everything(resumable.estimator(None).train(resumable.dataset(files)))


@contextlib.contextmanager
def training(files, model_dir):
    """Gives a function that waits for the next step, and kills the process afterwards."""
    # Forks of a server that has only imported the libraries start in a fraction of the time.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["estimators.canned", "numba.np.arraymath"])
    steps, pipe = context.Pipe(duplex=False)
    arguments = (files, model_dir, pipe, jax.config.jax_compilation_cache_dir)
    process = context.Process(target=resumable.train_aloud, args=arguments)
    process.start()
    pipe.close()
    try:
        yield steps.recv
    finally:
        process.kill()
        process.join()
    assert process.exitcode == -signal.SIGKILL


def test_stops_within_an_epoch_and_at_its_end_change_no_bit(files, uninterrupted, tmp_path):
    for last_step in (8, 21, 50):
        resumable.estimator(tmp_path).train(
            resumable.dataset(files), [es.StopAtStepHook(last_step=last_step)]
        )

    assert_same(
        everything(resumable.estimator(tmp_path).train(resumable.dataset(files))), uninterrupted
    )


def test_more_epochs_go_on_from_a_finished_run_when_asked_to(files, uninterrupted):
    model = resumable.estimator(None).train(resumable.dataset(files, epochs=2))

    model.train(resumable.dataset(files), resume=True).train(resumable.dataset(files), resume=True)

    assert_same(everything(model), uninterrupted)


def test_a_call_that_finished_is_followed_by_one_from_the_start():
    data = es.Dataset(table(64), label="y", batch_size=16)
    first_half = es.Dataset(
        {key: value[:32] for key, value in table(64).items()}, "y", batch_size=16
    )

    twice = classifier().train(data, steps=2).train(data, steps=2)

    assert_same(everything(twice), everything(classifier().train(first_half, steps=4)))


def test_the_log_says_when_changed_data_cannot_be_resumed(caplog):
    data = es.Dataset(table(64), "y", batch_size=16)
    model = classifier().train(data, [es.StopAtStepHook(2)]).train(data, [es.StopAtStepHook(1)])
    assert "have changed" not in caplog.text

    model.train(es.Dataset(table(80), "y", batch_size=16))

    assert "goes on from step 3 with the data's first epoch" in caplog.text
    assert model.get_variable_value("global_step") == 3 + 5


def test_twenty_kills_at_random_moments_end_in_the_uninterrupted_runs_bits(
    files, uninterrupted, tmp_path
):
    random, first_steps = np.random.default_rng(0), []
    for _ in range(20):
        with training(files, tmp_path) as next_step:
            first_steps.append(next_step())
            for _ in range(random.integers(2, 9)):
                next_step()
            time.sleep(random.uniform(0, 0.004))

    model = resumable.estimator(tmp_path).train(resumable.dataset(files))

    assert len(set(first_steps)) > 5
    assert_same(everything(model), uninterrupted)


@pytest.mark.parametrize(
    ("number", "raised"), [(signal.SIGTERM, SystemExit), (signal.SIGINT, KeyboardInterrupt)]
)
def test_a_signal_saves_and_then_exits(files, uninterrupted, tmp_path, number, raised, caplog):
    caplog.set_level(logging.INFO, "estimators")

    class Signal(es.Hook):
        def after_step(self, run):
            if run.step == 7:
                signal.raise_signal(number)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(raised):
            resumable.estimator(tmp_path).train(resumable.dataset(files), [Signal()])
    finally:
        signal.signal(signal.SIGINT, before)

    model = resumable.estimator(tmp_path)
    assert model.get_variable_value("global_step") == 7
    assert "Interrupted. Step 7 is being saved" in caplog.text
    assert_same(everything(model.train(resumable.dataset(files))), uninterrupted)
