"""A `model_fn` that looks across the examples of a batch sees only those that it was given."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import estimators as es
from estimators import feature_column as fc
from estimators.estimator import manager_of
from estimators.step.model import Model
from estimators.step.steps import Steps

X = fc.numeric_column("x", 2)
ROWS = np.array([[1.0, -2.0], [0.5, 3.0], [-4.0, 0.25]], np.float32)

ACROSS = {
    "softmax": lambda x: jax.nn.softmax(x, axis=0),
    "centred": lambda x: x - x.mean(0, keepdims=True),
    "size": lambda x: x / x.shape[0],
    "size as a number": lambda x: x / int(x.shape[0]),
    "running sum from the end": lambda x: jax.lax.cumsum(x, 0, reverse=True),
    "reversed": lambda x: x[::-1],
    "sorted": lambda x: jnp.sort(x, axis=0),
    "rolled": lambda x: jnp.roll(x, 1, axis=0),
    "shifted": lambda x: jax.lax.pad(x, 0.0, [(-1, 1, 0), (0, 0, 0)]),
    "last": lambda x: x - x[-1:],
    "attention": lambda x: (x @ x.T) @ x,
    "reshaped": lambda x: x.T.reshape(-1, 2),
    "gathered": lambda x: x[-(x[:, 0] > 0).astype(int)],
    "scanned": lambda x: jax.lax.scan(lambda c, r: (c + r, c), jnp.zeros(2), x, reverse=True)[1],
    "in a branch": lambda x: jax.lax.cond(True, lambda x: x[::-1], lambda x: x, x),
    "convolved": lambda x: jax.lax.conv(x.T[:, None], jnp.ones((1, 1, 3)), (1,), "SAME")[:, 0].T,
}
WITHIN = {
    "softmax": lambda x: jax.nn.softmax(x, axis=1),
    "sorted": lambda x: jnp.sort(x, axis=1)[:, ::-1].cumsum(1),
    "picked": lambda x: jnp.take_along_axis(x, x.argmax(1, keepdims=True), 1) * x[:, [1, 0]],
    "pairs": lambda x: jnp.einsum("bi,bj->bij", x, x).reshape(x.shape[0], 4)[:, 1:3],
    "recurrent": lambda x: jax.lax.scan(lambda c, v: (c * v, c), x[:, 0], x.T)[1].T,
    "unused loss": lambda x: (x.mean(), jnp.tanh(x))[1],
}


def model_of(function, traced_sizes=None):
    def model_fn(features, labels, mode, params):
        x = features["x"]
        if traced_sizes is not None and mode == es.ModeKeys.PREDICT:
            traced_sizes.append(x.shape[0])
        return es.EstimatorSpec(mode, {"y": function(x)}, loss=nn.Dense(1)(x) ** 2)

    return es.Estimator(model_fn, feature_columns=[X]).train(({"x": ROWS[:2]}, [0, 1]))


def predict(model, rows=ROWS):
    return next(model.predict({"x": rows}, yield_single_examples=False))["y"]


@pytest.mark.parametrize("function", ACROSS.values(), ids=ACROSS)
def test_a_model_that_looks_across_examples_sees_no_padding(function):
    np.testing.assert_allclose(predict(model_of(function)), function(jnp.array(ROWS)), rtol=1e-5)


@pytest.mark.parametrize("function", WITHIN.values(), ids=WITHIN)
def test_a_model_that_does_not_is_still_padded_to_spare_compiles(function):
    sizes = []
    found = predict(model_of(function, sizes))

    np.testing.assert_allclose(found, function(jnp.array(ROWS)), rtol=1e-5)
    assert sizes[-1] == 4


def test_a_normalizer_that_looks_across_examples_sees_no_padding():
    x = fc.numeric_column("x", 2, normalizer_fn=lambda x: x - x.mean(0, keepdims=True))
    model = es.LinearRegressor([x]).train(({"x": ROWS}, [1.0, 2.0, 4.0]))

    found = next(model.predict({"x": ROWS}, yield_single_examples=False))["predictions"]

    weights, bias = model.get_variable_value(x), model.get_variable_value("linear/bias")
    np.testing.assert_allclose(found, (ROWS - ROWS.mean(0)) @ weights + bias, rtol=1e-5)


def test_its_export_sees_no_padding_either(tmp_path):
    exported = es.load(model_of(ACROSS["softmax"]).export(tmp_path))

    np.testing.assert_allclose(predict(exported), jax.nn.softmax(ROWS, axis=0), rtol=1e-5)


def test_an_export_for_one_batch_size_refuses_a_batch_that_padding_would_change(tmp_path):
    exported = es.load(
        model_of(lambda x: x - x.sum(0, keepdims=True) / int(x.shape[0])).export(tmp_path)
    )
    whole = np.resize(ROWS, (64, 2))

    np.testing.assert_allclose(predict(exported, whole), whole - whole.mean(0), atol=1e-5)
    with pytest.raises(es.DataError, match="only for batches of 64, but this one has 3"):
        predict(exported)


IDS = fc.categorical_column_with_identity("id", 5)
ITEM, SEEN = fc.shared_embeddings([IDS, fc.sequence_categorical_column_with_identity("seen", 5)], 4)
WEIGHTED = fc.embedding_column(fc.weighted_categorical_column(IDS, "w"), 4, max_norm=1.0)
DENSE = [ITEM, WEIGHTED, fc.indicator_column(IDS), fc.numeric_column("w", normalizer_fn="log1p")]
BINARY = es.BinaryClassHead()
TWO_HEADS = es.MultiHead([es.MultiClassHead(3, name="a"), es.PoissonRegressionHead(name="b")])


def usual_layers(features, labels, mode, params):
    x, lengths = es.sequence_input_layer(features, [SEEN])
    x = nn.LayerNorm()(nn.MultiHeadAttention(2)(nn.Conv(4, [2])(x)))
    x = nn.RNN(nn.LSTMCell(4))(x, seq_lengths=lengths)
    return BINARY.create_estimator_spec(features, mode, nn.Dense(1)(x.max(1)), labels)


MODELS = {
    "baseline": lambda: es.BaselineClassifier(),
    "linear": lambda: es.LinearClassifier([IDS, *DENSE], n_classes=3),
    "network": lambda: es.DNNRegressor([4], DENSE, dropout=0.5, batch_norm=True),
    "bfloat16": lambda: es.DNNClassifier([4], DENSE, config=es.RunConfig(precision="bfloat16")),
    "DeepFM": lambda: es.DeepFMEstimator(BINARY, [4], DENSE),
    "DCN": lambda: es.DCNEstimator(es.MultiLabelHead(2), [4], DENSE),
    "DLRM": lambda: es.DLRMEstimator(BINARY, [4], DENSE),
    "MMoE": lambda: es.MMoEEstimator(TWO_HEADS, [4], DENSE),
    "DIN": lambda: es.DINEstimator(BINARY, [4], candidate_columns=[ITEM], history_columns=[SEEN]),
    "usual layers": lambda: es.Estimator(usual_layers, feature_columns=[SEEN]),
}


@pytest.mark.parametrize("build", MODELS.values(), ids=MODELS)
def test_the_ready_made_models_and_the_usual_layers_are_proved_independent(build):
    model = Model(manager_of(build()).definition, {}, build().config.precision)

    steps = Steps(model, es.RunConfig(), model.blank_batch(), es.ModeKeys.PREDICT)

    assert steps.examples_are_independent
