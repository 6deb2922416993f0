"""Calls as a program for `tf.estimator` makes them."""

import functools

import numpy as np
import pytest

import estimators as es
from estimators import feature_column as fc

COLUMNS, PAIR = [fc.numeric_column("x")], ({"x": [1.0, 2.0]}, [1.0, 3.0])


@pytest.fixture(scope="module")
def model():
    return es.LinearRegressor(COLUMNS).train(PAIR)


def test_an_input_fn_gets_the_mode_params_and_config(model, tmp_path):
    modes = []

    def input_fn(params, mode, config):
        assert (params, config) == (model.params, model.config)
        modes.append(mode)
        return PAIR

    model.train(input_fn)
    assert model.evaluate(input_fn) == model.evaluate(PAIR)
    assert len(list(model.predict(input_fn))) == 2
    es.train_and_evaluate(model, es.TrainSpec(input_fn), es.EvalSpec(input_fn, steps=1))
    assert modes == ["train", "eval", "infer", "train", "eval"]

    exported = es.load(model.export(tmp_path))
    assert len(list(exported.predict(lambda mode: {"infer": PAIR}[mode]))) == 2


def test_arguments_that_are_already_given_stay(model):
    def input_fn(params):
        return params

    supplied = functools.wraps(input_fn)(lambda *args: input_fn(PAIR))
    for own in (functools.partial(input_fn, params=PAIR), lambda params=PAIR: params, supplied):
        assert model.evaluate(own) == model.evaluate(PAIR)


def test_another_argument_of_an_input_fn_is_named(model):
    with pytest.raises(es.ConfigError, match=r"`batch_size`.*functools.partial"):
        model.train(lambda mode, batch_size: PAIR)


def head_spec(head, **keywords):
    return head.create_estimator_spec({}, "infer", np.zeros((1, 1)), **keywords)


SPEC = functools.partial(es.EstimatorSpec, "train", loss=1.0)
MULTI_HEAD = es.MultiHead([es.RegressionHead(name="y")])


@pytest.mark.parametrize(
    ("call", "argument", "advice"),
    [
        (lambda m, **k: m.evaluate(PAIR, **k), "hooks", "EvalSpec"),
        (lambda m, **k: m.predict(PAIR, **k), "hooks", "what the call returns"),
        (lambda _, **k: es.DNNRegressor([], COLUMNS, **k), "input_layer_partitioner", "devices"),
        (lambda _, **k: SPEC(**k), "train_op", "optimizer="),
        (lambda _, **k: SPEC(**k), "training_hooks", "`train`"),
        (lambda _, **k: SPEC(**k), "export_outputs", "`predictions`"),
        (lambda _, **k: SPEC(**k), "scaffold", "warm_start_from"),
        (lambda _, **k: head_spec(es.RegressionHead(), **k), "optimizer", "optimizer="),
        (lambda _, **k: head_spec(MULTI_HEAD, **k), "trainable_variables", "optimizer="),
    ],
)
def test_an_argument_of_tensorflow_alone_gets_advice_unless_unset(model, call, argument, advice):
    with pytest.raises(es.ConfigError, match=f"takes no `{argument}`.*{advice}"):
        call(model, **{argument: [object()]})
    for unset in (None, []):
        assert call(model, **{argument: unset}) is not None


def test_such_an_argument_gets_advice_in_tensorflows_position_too(model):
    with pytest.raises(es.ConfigError, match="`hooks`"):
        model.evaluate(PAIR, None, [es.Hook()])
    with pytest.raises(es.ConfigError, match="`train_op`"):
        es.EstimatorSpec("train", None, 1.0, object())


def test_tensorflows_activations_that_are_not_jaxs_do_not_pass_in_silence():
    def leaky_relu(x): ...

    leaky_relu.__module__ = "tensorflow.python.ops.nn_ops"
    layer = type("ReLU", (), {"__module__": "keras.src.layers", "__call__": leaky_relu})()

    with pytest.warns(UserWarning, match="negative_slope=0.2"):
        es.DNNRegressor([2], COLUMNS, activation_fn=leaky_relu)
    with pytest.raises(es.ConfigError, match="Did you mean 'relu'"):
        es.DNNRegressor([2], COLUMNS, activation_fn=layer)
