"""Columns of every kind, and rows for them."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np

import estimators as es
from estimators import feature_column as fc

WORDS = ["ash", "birch", "cedar", "élm", "fir"]


def pooled_columns(vocabulary_file):
    vocabulary_file.write_text("ash\nbirch\ncedar\n")
    word = fc.categorical_column_with_vocabulary_list("word", WORDS[:3])
    tags = fc.categorical_column_with_hash_bucket("tags", 11)
    number = fc.categorical_column_with_identity("id", 6, default_value=1)
    age = fc.bucketized_column(fc.numeric_column("age", normalizer_fn="log1p"), num_quantiles=4)
    tenths = fc.numeric_column("count", normalizer_fn=lambda x: (x - 3) / 8)
    categorical = [
        word,
        tags,
        number,
        fc.categorical_column_with_hash_bucket("big", 13, dtype="int64"),
        fc.categorical_column_with_vocabulary_list("code", [3, 5], num_oov_buckets=3),
        fc.categorical_column_with_vocabulary_list("other", WORDS[:2], default_value=1),
        fc.categorical_column_with_vocabulary_file("listed", vocabulary_file, num_oov_buckets=2),
        fc.categorical_column_with_vocabulary("learned"),
        fc.categorical_column_with_hash_bucket("zip", 7),
        fc.sparse_column_with_integerized_feature("turn", 4),
        fc.crossed_column(["raw", word, age, "tags"], 17),
        fc.crossed_column(["zip", "big", "digits"], 19, hash_key=7),
    ]
    return [
        *(fc.embedding_column(column, 2, "sqrtn") for column in categorical),
        *fc.shared_embeddings([fc.categorical_column_with_hash_bucket(k, 5) for k in "ab"], 2),
        fc.embedding_column(fc.weighted_categorical_column(tags, "weights"), 2, max_norm=0.5),
        fc.indicator_column(word),
        age,
        fc.bucketized_column(tenths, [0.25, 0.5, 0.75]),
        fc.bucketized_column(fc.numeric_column("pair", 2, 0.5, normalizer_fn="min_max"), [0.3, 1]),
        fc.numeric_column("pair", 2, default_value=[1, 2]),
        fc.numeric_column("price", normalizer_fn="standard"),
        fc.numeric_column("count", normalizer_fn=jnp.tanh),
        fc.piecewise_linear_column(fc.numeric_column("price", normalizer_fn="robust"), 2, 4),
    ]


def sequence_columns():
    clicks = fc.sequence_categorical_column_with_vocabulary_list("clicks", WORDS[:4])
    return [fc.embedding_column(clicks, 2), fc.sequence_numeric_column("dwell", 2, 0.5)]


def every_kind_model_fn(features, labels, mode, params):
    steps, lengths = es.sequence_input_layer(features, params["sequences"])
    present = jnp.arange(steps.shape[1])[None, :, None] < lengths[:, None, None]
    order = jnp.arange(1, steps.shape[1] + 1)[None, :, None]
    history = jnp.where(present, steps / order, 0).sum(axis=1)
    x = jnp.concatenate([es.input_layer(features, params["pooled"]), history], axis=1)
    score = nn.Dense(1)(x)
    loss = None if labels is None else jnp.square(score.ravel() - labels.ravel())
    return es.EstimatorSpec(mode, {"inputs": x, "score": score}, loss)


def every_kind_model(folder, **options):
    pooled, sequences = pooled_columns(folder / "words.txt"), sequence_columns()
    model = es.Estimator(
        every_kind_model_fn,
        feature_columns=[*pooled, *sequences],
        params={"pooled": pooled, "sequences": sequences},
        **options,
    )
    return model.train((features(32, seed=0), np.linspace(0, 1, 32)), steps=1)


def features(size, seed, *, wild=False):
    """With `wild`, single-valued fields have several values or none, and lists are longer."""
    rng = np.random.default_rng(seed)

    def lists(choices, lengths):
        return [[choices[i] for i in rng.integers(len(choices), size=n)] for n in lengths]

    def some(choices):
        return lists(choices, rng.integers(0, 4, size) if wild else [1] * size)

    def numbers(lengths):
        return [rng.uniform(0.1, 2, n).astype(np.float32).tolist() for n in lengths]

    words = [*WORDS, ""] if wild else WORDS
    tags, clicks = (rng.integers(0, 12 if wild else 3, size) for _ in range(2))
    odd_zips = ["007", "x1", "-1", "-5", "9223372036854775807", "9223372036854775808"]
    return {
        **{key: some(words) for key in ("word", "other", "listed", "learned", "raw", "a", "b")},
        "tags": lists(words, tags),
        "weights": numbers(tags),
        "id": some([0, 2, 5, 9, -1, -4]),
        "big": some([2**62 + 1, -7, 3, -1]),
        "code": some([3, 5, 8, 13, -1]),
        "turn": some([1, 6, -3, -1]),
        "digits": some([4, 44, -1]),
        "zip": some(["10001", "94110", "0", *(odd_zips if wild else [])]),
        "age": rng.integers(0, 9, size).astype(float).tolist(),
        "count": rng.integers(0, 12, size).astype(float).tolist(),
        "pair": numbers(rng.integers(0, 2, size) * 2 if wild else [2] * size),
        "price": numbers(rng.integers(0, 2, size) if wild else [1] * size),
        "clicks": lists(WORDS, clicks),
        "dwell": numbers(2 * clicks),
    }


def predictions(model, inputs):
    batches = list(model.predict(inputs, yield_single_examples=False))
    return {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for key, values in expected.items():
        if np.asarray(values).dtype.kind == "f":
            np.testing.assert_allclose(found[key], values, rtol=1e-5, atol=1e-5, equal_nan=False)
        else:
            np.testing.assert_array_equal(found[key], values)
