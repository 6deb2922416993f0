"""The pure level under `eval_shape`, `grad`, `vmap` and `scan`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn

import estimators as es
from tests.training.models import COLUMNS, TAGS, USER, pair

TABLE = "embeddings/user_embedding"


def model_fn(features, labels, mode, params):
    logits = nn.Dense(1)(jnp.tanh(es.input_layer(features, COLUMNS)))
    return es.BinaryClassHead().create_estimator_spec(features, mode, logits, labels)


def compiled(routing):
    config = es.RunConfig(routing=routing)
    optimizer = optax.sgd(0.5, momentum=0.5)
    return es.compile_model(model_fn, feature_columns=COLUMNS, optimizer=optimizer, config=config)


@pytest.fixture(autouse=True)
def no_leaks():
    with jax.checking_leaks():
        yield


@pytest.fixture(params=["host", "device"])
def program(request):
    """A new program, so that its first trace happens under the transformation."""
    return compiled(request.param)


@pytest.fixture(params=[lambda function: function, jax.jit], ids=["eager", "jitted"])
def maybe_jit(request):
    return request.param


def batches_of(encode, count=3):
    """Returns batches of one shape: the first round lets the buffers grow."""
    return [[encode(*pair(seed=seed)) for seed in range(count)] for _ in range(2)][1]


def stack(trees):
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def assert_close(actual, expected):
    def numbers(leaf):
        is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return jax.random.key_data(leaf) if is_key else leaf

    close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)
    jax.tree.map(lambda a, b: close(numbers(a), numbers(b)), actual, expected)


def assert_gradient_matches_differences(function, point, gradient):
    random = np.random.default_rng(0)
    direction = jax.tree.map(lambda x: random.normal(size=x.shape).astype(x.dtype), point)
    ahead, behind = (function(optax.tree.add_scale(point, h, direction)) for h in (3e-3, -3e-3))
    slope = optax.tree.vdot(gradient, direction)
    assert abs(slope) > 1e-3
    assert float(slope) == pytest.approx(float(ahead - behind) / 6e-3, rel=0.02, abs=1e-4)


def test_eval_shape_gives_the_shapes_of_a_real_run(program, maybe_jit):
    def run(key, batch):
        state, info = program.train_step(program.init(key, batch), batch)
        return state, info, program.eval_step(state, batch), program.predict_step(state, batch)

    arguments = jax.random.key(0), program.encode(*pair())

    shapes = jax.eval_shape(maybe_jit(run), *arguments)

    real = jax.jit(run)(*arguments)
    assert jax.tree.all(
        jax.tree.map(lambda a, b: (a.shape, a.dtype) == (b.shape, b.dtype), shapes, real)
    )


def test_the_gradient_of_the_loss_is_that_of_dense_jax(program, maybe_jit):
    features, labels = pair()
    batch = program.encode(features, labels)
    state = program.init(jax.random.key(0), batch)
    ids = es.compile_columns([USER]).ids(features)["user"]
    tags = np.array([np.bincount(bag, minlength=9) / max(len(bag), 1) for bag in features["tags"]])

    def dense_loss(v):
        x = [features["age"][:, None], tags @ v["embeddings/tags_embedding"]]
        x = jnp.tanh(jnp.concatenate([*x, v[TABLE][np.ravel(ids)]], axis=1))
        logits = (x @ v["Dense_0/kernel"])[:, 0] + v["Dense_0/bias"]
        return optax.sigmoid_binary_cross_entropy(logits, labels).mean()

    def loss(variables):
        return program.eval_step(state._replace(variables=variables), batch)[0]

    gradient = maybe_jit(jax.grad(loss))(state.variables)

    assert np.any(gradient[TABLE])
    assert_close(dict(gradient), jax.grad(dense_loss)(dict(state.variables)))


def test_grad_goes_through_training_steps_and_a_prediction(program, maybe_jit):
    first, second, third = batches_of(program.encode)
    state = program.init(jax.random.key(0), first)

    def later_logits(variables):
        trained, _ = program.train_step(state._replace(variables=variables), first)
        trained, _ = program.train_step(trained, second)
        return jnp.square(program.predict_step(trained, third)["logits"]).mean()

    gradient = maybe_jit(jax.grad(later_logits))(state.variables)

    assert np.any(gradient[TABLE])
    assert_gradient_matches_differences(jax.jit(later_logits), state.variables, gradient)


def test_vmap_trains_an_ensemble_as_a_loop_does(program, maybe_jit):
    def run(key, batch):
        state, info = program.train_step(program.init(key, batch), batch)
        return state, info, program.eval_step(state, batch), program.predict_step(state, batch)

    keys, batches = jax.random.split(jax.random.key(0), 3), batches_of(program.encode)

    together = maybe_jit(jax.vmap(run))(keys, stack(batches))

    assert_close(together, stack(list(map(jax.jit(run), keys, batches))))


def test_scan_takes_the_steps_of_a_loop(program, maybe_jit):
    def step(state, batch):
        state, info = program.train_step(state, batch)
        return state, (info, program.eval_step(state, batch), program.predict_step(state, batch))

    batches = batches_of(program.encode)
    state = program.init(jax.random.key(0), batches[0])

    scanned = maybe_jit(functools.partial(jax.lax.scan, step))(state, stack(batches))

    outputs, jitted = [], jax.jit(step)
    for batch in batches:
        state, output = jitted(state, batch)
        outputs.append(output)
    assert_close(scanned, (state, stack(outputs)))


@pytest.mark.parametrize("method", ["apply", "apply_linear", "apply_sequence"])
def test_compiled_columns_under_each_transformation(method, maybe_jit):
    fc = es.feature_column
    history = fc.embedding_column(fc.sequence_categorical_column_with_identity("tags", 9), 2)
    own = {"apply_linear": [TAGS.categorical_column], "apply_sequence": [history]}
    columns = es.compile_columns(own.get(method, COLUMNS))
    batches = batches_of(lambda features, _: columns.encode(features))
    keys = jax.random.split(jax.random.key(0), 3)

    def init(key):
        weights = {"tags": jax.random.normal(key, (9, 1)), "bias": jnp.ones(1)}
        return weights if method == "apply_linear" else columns.init(key)

    def output(tables, batch):
        return jnp.sin(jax.tree.leaves(getattr(columns, method)(tables, batch))[0])

    def run(key, batch):
        return output(init(key), batch)

    def total(tables):
        return output(tables, batches[0]).mean()

    shape = jax.eval_shape(maybe_jit(run), keys[0], batches[0])
    mapped = maybe_jit(jax.vmap(run))(keys, stack(batches))
    scanned = jax.lax.map(lambda both: maybe_jit(run)(*both), (keys, stack(batches)))
    gradient = maybe_jit(jax.grad(total))(init(keys[0]))

    looped = stack(list(map(run, keys, batches)))
    assert shape.shape == looped.shape[1:]
    assert_close((mapped, scanned), (looped, looped))
    assert_gradient_matches_differences(total, init(keys[0]), gradient)
