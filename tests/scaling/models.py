"""One small model with all that a layout could get wrong, and its data."""

import flax.linen as nn
import jax
import numpy as np
import optax

import estimators as es
from estimators import feature_column as fc

BATCH = 16


def table(size, seed=0):
    rng = np.random.default_rng(seed)

    def words(count):
        return [f"w{i}" for i in rng.integers(0, count, size)]

    data = {
        "id": [str(i) for i in range(size)],
        "x": rng.normal(size=size).astype(np.float32),
        "user": rng.integers(0, 101, size),
        "seen": [rng.integers(0, 37, n).tolist() for n in rng.integers(0, 4, size)],
        "item": rng.integers(0, 37, size),
        "word": words(23),
        "shop": words(3),
        "y": rng.integers(0, 2, size),
    }
    return data | {"secs": [rng.uniform(0.5, 2, len(seen)).tolist() for seen in data["seen"]]}


def pair(data, start=0, stop=None):
    return {key: values[start:stop] for key, values in data.items()}, data["y"][start:stop]


def mixed(model_dir=None, warm_start_from=None, **config):
    """No device count divides a table's rows, and `shop` is too small to be sharded."""
    user = fc.categorical_column_with_identity("user", 101)
    items = [fc.categorical_column_with_identity(key, 37) for key in ("item", "seen")]
    users = fc.embedding_column(user, 4, initializer=jax.nn.initializers.glorot_uniform())
    words = fc.embedding_column(fc.categorical_column_with_vocabulary("word"), 3)
    shops = fc.embedding_column(fc.categorical_column_with_hash_bucket("shop", 5), 2)
    timed = fc.weighted_categorical_column(items[1], "secs")
    pretrained = np.linspace(-1, 1, 37 * 2).reshape(37, 2)
    dense = fc.embedding_column(timed, 2, "sqrtn", initializer=lambda *_: pretrained)
    number = fc.numeric_column("x", normalizer_fn="standard")
    return es.DNNLinearCombinedClassifier(
        model_dir,
        linear_feature_columns=[user, items[1], timed],
        linear_optimizer="Ftrl",
        dnn_feature_columns=[number, users, words, shops, dense, *fc.shared_embeddings(items, 4)],
        dnn_optimizer=optax.adagrad(0.05),
        dnn_hidden_units=[8],
        dnn_dropout=0.1,
        batch_norm=True,
        table_optimizers={users: optax.adam(0.01), dense: optax.lamb(0.01, weight_decay=0.1)},
        embedding_lr_multipliers={words: 3.0},
        gradient_multipliers={users: 0.5},
        gradient_clip_norm=0.5,
        warm_start_from=warm_start_from,
        config=es.RunConfig(min_sharded_rows=10, **config),
    )


def sequential(**config):
    """Sequences, an initializer that needs its whole table, and statistics over a table's rows."""
    seen = fc.sequence_categorical_column_with_identity("seen", 37)
    orthogonal = fc.embedding_column(seen, 3, initializer=jax.nn.initializers.orthogonal())
    steps = [orthogonal, fc.indicator_column(seen), fc.sequence_numeric_column("secs")]
    users = fc.embedding_column(fc.categorical_column_with_identity("user", 101), 4)

    def model_fn(features, labels, mode, params):
        values, lengths = es.sequence_input_layer(features, steps)
        place = np.arange(values.shape[1])[None]
        recent = (values * ((place < lengths[:, None]) * (1 + place))[..., None]).sum(1)
        logits = nn.Dense(1)(nn.tanh(nn.Dense(4)(recent)) * es.input_layer(features, [users]))
        return es.BinaryClassHead().create_estimator_spec(features, mode, logits, labels)

    return es.Estimator(
        model_fn,
        feature_columns=[*steps, users],
        optimizer=optax.adagrad(0.05),
        table_optimizers={users: optax.adafactor(0.05, min_dim_size_to_factor=2)},
        config=es.RunConfig(min_sharded_rows=10, **config),
    )


def skewed(**config):
    """One table that is sharded, and one that is copied."""
    sizes = {"id": 800, "copied": 400}
    ids = [fc.categorical_column_with_identity(key, size) for key, size in sizes.items()]
    return es.DNNRegressor(
        [4],
        [fc.embedding_column(own, 2) for own in ids],
        optimizer=optax.chain(optax.clip_by_global_norm(0.01), optax.sgd(5.0, momentum=0.5)),
        config=es.RunConfig(min_sharded_rows=500, **config),
    )


def state_of(estimator):
    """Returns every variable and slot, as JSON."""
    state = {}
    for name in estimator.get_variable_names():
        state[name] = estimator.get_variable_value(name).tolist()
        for slot in estimator.get_slot_names(name):
            state[f"{name}: {slot}"] = estimator.get_slot(name, slot).tolist()
    return state


def logits_of(estimator, data):
    return [float(found["logits"][0]) for found in estimator.predict(data)]


def assert_close(actual, expected, tolerance=1e-5):
    assert actual.keys() == expected.keys()
    for key, value in expected.items():
        if isinstance(value, dict):
            assert_close(actual[key], value, tolerance)
        else:
            np.testing.assert_allclose(actual[key], value, tolerance, tolerance, err_msg=key)
