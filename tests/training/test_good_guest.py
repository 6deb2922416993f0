"""An estimator behaves inside someone else's program: with threads, copies, signals and forks."""

import copy
import gc
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import optax
import pytest

import estimators as es
from estimators import feature_column as fc
from tests.training.models import assert_same, everything

WORDS = fc.embedding_column(fc.categorical_column_with_hash_bucket("word", 1237), 4)
BATCH = {"word": ["a", "b"]}, [0, 1]


def classifier(**options):
    return es.DNNClassifier([4], [WORDS], **options)


def logits(model, features=BATCH[0]):
    return next(model.predict(features, "logits", False))["logits"]


def bags(seed, size):
    random = np.random.default_rng(seed)
    words = [random.integers(500, size=random.integers(1, 2 + seed % 9)) for _ in range(size)]
    return {"word": [list(map(str, own)) for own in words]}, random.integers(2, size=size)


def run_script(text):
    done = subprocess.run([sys.executable, "-c", text], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_importing_and_constructing_start_and_change_nothing(tmp_path):
    run_script(f"""
import logging, os, signal, threading, warnings
import flax.linen, jax, numba, optax, pyarrow
from jax._src import xla_bridge

def settings():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    logs = logging.root.level, list(logging.root.handlers)
    return handlers, logs, dict(jax.config.values), dict(os.environ), threading.active_count()

before = settings()
import estimators as es
from estimators.tables.cpu import heap
heap.reuse = heap.trim = None
column = es.feature_column.numeric_column("x")
es.DNNRegressor([4], [column], model_dir={str(tmp_path / "model")!r})
params = dict(feature_columns=[column], head=es.RegressionHead(), hidden_units=[4])
es.compile_model(es.dnn_model_fn, feature_columns=[column], params=params)
assert settings() == before
assert not xla_bridge.backends_are_initialized()
""")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("tune", [True, False])
def test_only_train_tunes_memory_and_that_can_be_turned_off(tune, monkeypatch, tmp_path):
    calls = set()
    for name in ("reuse", "trim", "use_huge_pages"):
        monkeypatch.setattr(f"estimators.tables.cpu.heap.{name}", lambda *_, n=name: calls.add(n))

    classifier(model_dir=tmp_path, config=es.RunConfig(tune_memory=tune)).train(BATCH, steps=3)
    assert len(calls) == (3 if tune else 0)

    calls.clear()
    es.load(tmp_path).evaluate(BATCH)
    assert not calls


def test_an_export_does_not_change_jaxs_options_for_other_threads(tmp_path):
    seen = set()

    def option():
        return jax.config.jax_traceback_in_locations_limit

    def model_fn(features, labels, mode, params):
        with ThreadPoolExecutor(1) as other:
            seen.add((option(), other.submit(option).result()))
        return es.BinaryClassHead().create_estimator_spec(
            features, mode, es.linear_model(features, [WORDS]), labels
        )

    es.Estimator(model_fn, feature_columns=[WORDS]).train(BATCH).export(tmp_path)

    assert seen == {(option(), option()), (0, option())}


@pytest.mark.parametrize("routing", ["host", "device"])
def test_init_leaks_no_tracer_and_gives_the_same_state_after_it_was_traced(routing):
    def program():
        params = {"feature_columns": [WORDS], "head": es.BinaryClassHead(), "hidden_units": [4]}
        config = es.RunConfig(routing=routing)
        return es.compile_model(
            es.dnn_model_fn, feature_columns=[WORDS], params=params, config=config
        )

    traced, plain, key = program(), program(), jax.random.key(0)
    batch = plain.encode(*BATCH)
    with jax.checking_leaks():
        shapes = jax.eval_shape(traced.init, key, batch)
    state, expected = traced.init(key, batch), plain.init(key, batch)

    assert jax.tree.structure(shapes) == jax.tree.structure(state)
    np.testing.assert_equal(
        jax.device_get(dict(state.variables)), jax.device_get(dict(expected.variables))
    )
    assert traced.train_step(state, batch)[1].loss == plain.train_step(expected, batch)[1].loss


def test_changing_the_optimizer_frees_the_old_tables():
    def tables():
        gc.collect()
        return sum(array.shape == (1237, 4) for array in jax.live_arrays())

    others, model = tables(), classifier(optimizer=optax.adam(0.1)).train(BATCH)
    model.set_optimizer(optax.adam(0.01)).train(BATCH)

    assert tables() - others == 3


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_trains_on_as_the_original_does_and_apart_from_it(duplicate):
    x = fc.numeric_column("x", normalizer_fn=lambda x: x / 2)
    data = BATCH[0] | {"x": [1.0, 3.0]}, BATCH[1]
    model = es.DNNClassifier([4], [WORDS, x], optimizer=optax.adam(0.1), dropout=0.5)
    untrained = duplicate(model)
    before = everything(model.train(data, steps=2))

    other = duplicate(model)
    np.testing.assert_array_equal(logits(other, data[0]), logits(model, data[0]))
    other = duplicate(other).train(data)

    assert type(other) is es.DNNClassifier
    assert_same(everything(model), before)
    assert_same(everything(other), everything(model.train(data)))
    assert_same(everything(untrained.train(data, steps=3)), everything(other))


def test_a_pickled_model_needs_no_folder_and_follows_one_that_it_can_see(tmp_path):
    model = classifier(model_dir=tmp_path / "model").train(BATCH)
    first, pickled = logits(model), pickle.dumps(es.load(tmp_path / "model"))
    second = logits(model.train(BATCH))

    np.testing.assert_array_equal(logits(pickle.loads(pickled)), second)
    shutil.rmtree(tmp_path / "model")
    np.testing.assert_array_equal(logits(pickle.loads(pickled)), first)


def test_a_copy_made_by_a_hook_has_the_steps_that_are_not_yet_saved(tmp_path):
    class Copy(es.Hook):
        def after_step(self, run):
            self.logits = logits(copy.deepcopy(model))

    model = classifier(model_dir=tmp_path).train(BATCH)
    model.train(BATCH, [hook := Copy()])

    np.testing.assert_array_equal(hook.logits, logits(model))


def test_a_pickled_export_predicts_in_a_new_process_without_its_folder(tmp_path):
    x = fc.bucketized_column(fc.numeric_column("x", normalizer_fn=lambda x: x * 2), [1.0])
    features = BATCH[0] | {"x": [0.25, 0.75]}
    model = es.DNNClassifier([4], [WORDS, x]).train((features, BATCH[1]))
    exported = copy.deepcopy(es.load(model.export(tmp_path / "export")))
    (tmp_path / "pickled").write_bytes(pickle.dumps(exported))
    shutil.rmtree(tmp_path / "export")

    printed = run_script(f"""
import pickle
model = pickle.load(open({str(tmp_path / "pickled")!r}, "rb"))
print(*(row["logits"][0] for row in model.predict({features})))
""")

    np.testing.assert_allclose(np.float32(printed.split()), logits(model, features)[:, 0], 1e-5)


def test_threads_that_predict_and_evaluate_at_once_get_their_own_answers(tmp_path):
    trained = classifier(model_dir=tmp_path).train(bags(8, 64))
    inputs = [bags(seed, size) for seed in (0, 8) for size in (9, 64)] * 6

    def answer(model, data):
        return logits(model, data[0]), model.evaluate(data)["average_loss"]

    with ThreadPoolExecutor(8) as threads:
        found = list(threads.map(answer, [es.load(tmp_path)] * len(inputs), inputs))

    for own, data in zip(found, inputs, strict=True):
        for value, expected in zip(own, answer(trained, data), strict=True):
            np.testing.assert_allclose(value, expected, rtol=1e-5, atol=1e-6)


def test_threads_may_read_a_model_while_another_trains_it(tmp_path):
    data, begun, enough = bags(8, 64), threading.Event(), threading.Event()
    model = classifier(model_dir=tmp_path).train(data)

    class StopWhenRead(es.Hook):
        def after_step(self, run):
            if enough.is_set():
                run.request_stop()

    def read(call):
        assert begun.wait(60)
        return [call() for _ in range(10)]

    def train_too():
        with pytest.raises(es.CheckpointError, match="already training"):
            model.train(data)

    class Begin(es.Hook):
        def begin(self, run):
            begun.set()

    calls = [
        lambda: logits(model),
        lambda: model.get_variable_value(WORDS),
        lambda: model.evaluate(data)["global_step"],
        lambda: pickle.dumps(model),
        train_too,
    ]
    with ThreadPoolExecutor(len(calls) + 1) as threads:
        training = threads.submit(model.train, data, [Begin(), StopWhenRead()], 10**8)
        try:
            _, _, steps, *_ = threads.map(read, calls)
        finally:
            enough.set()
        training.result()

    alone = classifier().train(data, steps=int(model.get_variable_value("global_step")))
    assert steps == sorted(steps)
    assert_same(everything(model), everything(alone))


def test_an_applications_own_handler_decides_what_sigterm_does(tmp_path):
    class Terminate(es.Hook):
        def after_step(self, run):
            if run.step == 2:
                os.kill(os.getpid(), signal.SIGTERM)

    saved, model = [], classifier(model_dir=tmp_path)
    before = signal.signal(signal.SIGTERM, lambda *_: saved.append(model.latest_checkpoint()))
    try:
        model.train(BATCH, [Terminate()], steps=50)
    finally:
        signal.signal(signal.SIGTERM, before)

    assert saved == [str(tmp_path / "step-2")]


def test_a_forked_child_gets_an_answer_before_jax_has_started_and_an_error_after(tmp_path):
    printed = run_script(f"""
import multiprocessing, pickle, estimators as es
rows = {{"x": [0.0, 1.0]}}
model = es.DNNRegressor([32], [es.feature_column.numeric_column("x")])

def attempt(call):
    try:
        call()
        print("answer", flush=True)
    except es.ConfigError as error:
        print("error" if "forked" in str(error) else error, flush=True)

def in_child(call):
    child = multiprocessing.get_context("fork").Process(target=attempt, args=[call], daemon=True)
    child.start()
    child.join(30)

train = lambda: model.train((rows, rows["x"]))
in_child(train)
exported = es.load(train().export({str(tmp_path)!r}))
next(begun := model.predict([rows] * 20, yield_single_examples=False))
for call in (
    train,
    lambda: list(model.predict(rows)),
    lambda: list(begun),
    lambda: model.evaluate((rows, rows["x"])),
    lambda: model.get_variable_value("dnn/logits/bias"),
    lambda: pickle.dumps(model),
    lambda: list(exported.predict(rows)),
    lambda: es.load({str(tmp_path)!r}),
):
    in_child(call)
""")

    assert printed.split() == ["answer"] + ["error"] * 8
