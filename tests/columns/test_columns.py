import gzip
import struct

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.stats

import estimators as es
from estimators import feature_column as fc
from tests import recorded

KEY = jax.random.key(0)
ABC = fc.categorical_column_with_vocabulary_list("w", ["a", "b", "c"])
TABLE = np.array([[1.0], [10.0], [100.0]], np.float32)


def dense(column, features, table=None, learn_from=None):
    columns = es.compile_columns([column], learn_from=learn_from)
    return np.asarray(columns.apply({column.name: table}, columns.encode(features)))


def ids(column, features, learn_from=None):
    return es.compile_columns([column], learn_from=learn_from).ids(features)[column.name]


def test_an_identity_id_past_the_end_is_an_error_with_its_row():
    with pytest.raises(es.DataError, match=r"row 2: 'k' is 5.*0 to 4.*default_value"):
        ids(fc.categorical_column_with_identity("k", 5), {"k": [[0, 1], [], [4, 5]]})


def test_an_unknown_word_drops_out_with_its_weight():
    column = fc.embedding_column(fc.weighted_categorical_column(ABC, "v"), 1)

    output = dense(column, {"w": [["a", "?!", "c"]], "v": [[1.0, 50.0, 3.0]]}, TABLE)

    np.testing.assert_allclose(output, [[(1 + 300) / 4]])


@pytest.mark.parametrize("weights", [[1.0], [1.0, 2.0, 3.0], [1.0, np.nan]])
def test_weights_that_do_not_match_their_values_are_an_error(weights):
    column = fc.indicator_column(fc.weighted_categorical_column(ABC, "v"))

    with pytest.raises(es.DataError, match=r"row 1.*one finite weight"):
        dense(column, {"w": [["a"], ["a", "b"]], "v": [[1.0], weights]})


def test_empty_bags_at_the_end_of_a_batch_give_zeros():
    output = dense(fc.embedding_column(ABC, 1), {"w": [["a", "b"], [], []]}, TABLE)

    np.testing.assert_array_equal(output, [[5.5], [0], [0]])


@pytest.mark.parametrize("combiner", ["mean", "sqrtn"])
def test_weights_that_sum_to_zero_give_zeros_and_a_finite_gradient(combiner):
    column = fc.embedding_column(fc.weighted_categorical_column(ABC, "v"), 1, combiner, max_norm=1)
    columns = es.compile_columns([column])
    batch = columns.encode({"w": [["a", "b"]], "v": [[0.0, 0.0]]})

    value, gradient = jax.value_and_grad(lambda t: columns.apply({column.name: t}, batch).sum())(
        TABLE
    )

    assert value == 0
    np.testing.assert_array_equal(gradient, 0)


def test_min_count_counts_across_blocks():
    blocks = [{"w": ["rare", "twice", "often", "often"]}, {"w": ["twice", "often", ""]}]
    column = fc.categorical_column_with_vocabulary("w", min_count=2)

    assert ids(column, {"w": ["often", "twice", "rare", ""]}, blocks) == [[0], [1], [2], []]


def test_a_learned_vocabulary_keeps_the_most_frequent_and_breaks_ties_by_word():
    column = fc.categorical_column_with_vocabulary("w", max_size=2, num_oov_buckets=0)

    assert ids(column, {"w": ["a", "b", "c"]}, {"w": ["c", "c", "b", "a"]}) == [[1], [-1], [0]]


def test_shared_embeddings_learn_one_vocabulary_over_all_their_fields():
    learned = [fc.categorical_column_with_vocabulary(key) for key in ("item", "seen")]
    features = {"item": ["x", "y"], "seen": [["y", "z"], ["y", "z"]]}

    columns = es.compile_columns(fc.shared_embeddings(learned, 2), learn_from=features)

    assert columns.ids(features) == {"item": [[2], [0]], "seen": [[0, 1], [0, 1]]}
    assert columns.init(KEY)["item_seen_shared_embedding"].shape == (4, 2)


def test_quantiles_fill_their_buckets_equally():
    x = {"x": np.random.default_rng(0).lognormal(size=1000)}

    output = dense(fc.bucketized_column(fc.numeric_column("x"), num_quantiles=4), x, learn_from=x)

    np.testing.assert_array_equal(output.sum(axis=0), [250] * 4)


def test_quantiles_of_mostly_zeros_are_fewer_and_keep_the_zeros_apart():
    x = {"x": np.r_[np.zeros(90), 1:11]}

    output = dense(fc.bucketized_column(fc.numeric_column("x"), num_quantiles=5), x, learn_from=x)

    np.testing.assert_array_equal(output.sum(axis=0), [90, 10])


@pytest.mark.parametrize(
    ("normalizer", "expected"),
    [
        ("standard", lambda x: (x - x.mean(0)) / x.std(0)),
        ("min_max", lambda x: (x - x.min(0)) / np.ptp(x, axis=0)),
        ("log1p", lambda x: np.sign(x) * np.log1p(abs(x))),
        (lambda x: x[:, ::-1] * 2, lambda x: x[:, ::-1] * 2),
    ],
)
def test_normalizers_match_numpy(normalizer, expected):
    x = np.random.default_rng(0).normal(5, 30, (300, 2))
    blocks = [{"x": part} for part in np.split(x, [7, 200])]

    output = dense(fc.numeric_column("x", 2, normalizer_fn=normalizer), {"x": x}, learn_from=blocks)

    np.testing.assert_allclose(output, expected(x), rtol=1e-5, atol=1e-5)


def test_standard_scaling_of_a_constant_gives_zeros():
    x = {"x": np.full(7, 0.1)}

    np.testing.assert_array_equal(
        dense(fc.numeric_column("x", normalizer_fn="standard"), x, None, x), 0
    )


def test_buckets_are_taken_of_the_normalized_number():
    column = fc.bucketized_column(fc.numeric_column("x", normalizer_fn=lambda x: x / 10), [1.0])

    assert ids(column, {"x": [9.0, 10.0]}) == [[0], [1]]


def test_a_blank_number_is_the_default_else_the_mean_else_an_error():
    frame = pd.DataFrame({"x": [1.0, None, 3.0]})

    assert dense(fc.numeric_column("x", default_value=9), frame)[1] == 9
    assert dense(fc.numeric_column("x", normalizer_fn="min_max"), frame, None, frame)[1] == 0.5
    with pytest.raises(es.DataError, match=r"row 1.*'x' is missing.*default_value.*standard"):
        dense(fc.numeric_column("x"), frame)


def test_empty_lists_in_examples_take_the_default():
    column = fc.numeric_column("age", default_value=9.0)
    model = es.LinearRegressor(
        [column], warm_start_from={"linear/age": [[1.0]], "linear/bias": [0.0]}
    )

    for name in ("empty_list", "no_kind"):
        (row,) = model.predict(es.Dataset(recorded.FOLDER / "tfrecord" / f"{name}.tfrecord"))
        assert row["predictions"] == 9


def test_two_vocabulary_files_for_one_key_are_refused():
    first, second = (fc.categorical_column_with_vocabulary_file("w", name) for name in "ab")

    with pytest.raises(es.ConfigError, match="different vocabulary files"):
        es.compile_columns([fc.indicator_column(first), fc.embedding_column(second, 2)])


def test_learning_needs_data():
    with pytest.raises(es.ConfigError, match=r"vocabulary of w.*learn_from"):
        es.compile_columns([fc.categorical_column_with_vocabulary("w")])


def test_a_table_starts_as_tensorflows_truncated_normal():
    column = fc.embedding_column(fc.categorical_column_with_identity("k", 4000), 16)

    table = np.asarray(es.compile_columns([column]).init(KEY)["k_embedding"])

    assert (
        scipy.stats.kstest(table.ravel(), scipy.stats.truncnorm(-2, 2, scale=0.25).cdf).pvalue
        > 0.01
    )
    assert abs(np.corrcoef(table.T) - np.eye(16)).max() < 0.07
    assert abs(np.corrcoef(table[:-1].ravel(), table[1:].ravel())[0, 1]) < 0.02


def test_a_jax_initializer_sees_the_whole_shape():
    column = fc.embedding_column(ABC, 3, initializer=jax.nn.initializers.orthogonal())

    table = es.compile_columns([column]).init(KEY)["w_embedding"]

    np.testing.assert_allclose(table @ table.T, np.eye(3), atol=1e-5)


def test_the_older_spellings_declare_the_same_columns():
    assert fc.sparse_column_with_keys("w", ["a", "b", "c"]) == ABC
    assert fc.one_hot_column(ABC) == fc.indicator_column(ABC)
    assert fc.real_valued_column("x", 2) == fc.numeric_column("x", [2])
    assert fc.sparse_column_with_hash_bucket("w", 5) == fc.categorical_column_with_hash_bucket(
        "w", 5
    )
    assert fc.shared_embedding_columns([ABC], 2) == fc.shared_embeddings([ABC], 2)
    assert ids(fc.sparse_column_with_integerized_feature("k", 5), {"k": [3, 7]}) == [[3], [2]]


@pytest.mark.parametrize("dtype", ["int32", np.int64, np.dtype("uint8"), int])
def test_any_spelling_of_an_integer_type_will_do(dtype):
    assert fc.categorical_column_with_hash_bucket("k", 5, dtype).dtype == "int64"


@pytest.mark.parametrize(
    ("content", "file_format"),
    [
        ("a\r\né\r\n\r\n".encode("utf-8-sig"), None),
        ("a\né".encode("utf-16"), None),
        (
            gzip.compress(
                b"".join(
                    struct.pack("<QI", len(w), 0) + w + bytes(4) for w in (b"a", "é".encode())
                ),
                mtime=0,  # The bytes name the test, and every worker must find the same name.
            ),
            "tfrecord_gzip",
        ),
    ],
)
def test_a_vocabulary_file_reads_however_it_was_saved(tmp_path, content, file_format):
    (tmp_path / "words").write_bytes(content)

    column = fc.categorical_column_with_vocabulary_file(
        "w", tmp_path / "words", file_format=file_format
    )

    assert ids(column, {"w": ["é", "a", "b"]}) == [[1], [0], [-1]]


@pytest.mark.parametrize("seed", range(3))
def test_a_row_encodes_the_same_alone_and_in_any_batch(seed):
    random = np.random.default_rng(seed)
    features = {
        "w": [random.choice([*"abcd", ""], random.integers(4)).tolist() for _ in range(9)],
        "k": random.integers(-1, 300, 9).tolist(),
    }
    hashed = fc.categorical_column_with_hash_bucket("k", 7, "int64")
    columns = es.compile_columns(
        [*map(fc.indicator_column, [ABC, hashed, fc.crossed_column([ABC, hashed], 5)])]
    )

    together = columns.apply({}, columns.encode(features))

    alone = [columns.encode({k: v[i : i + 1] for k, v in features.items()}) for i in range(9)]
    np.testing.assert_array_equal(
        together, np.vstack([jax.jit(columns.apply)({}, b) for b in alone])
    )
