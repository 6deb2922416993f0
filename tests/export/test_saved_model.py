import json
import os
import subprocess
import sys

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest

import estimators as es
from estimators import feature_column as fc
from tests.export.samples import assert_same, features, predictions

tf = pytest.importorskip("tensorflow")

X = [fc.numeric_column("x")]
ROWS = {"x": [0.5, -1.0, 2.0]}


def serialize(columns):
    def feature(values):
        values = values if isinstance(values, list) else [values]
        if not values:
            return tf.train.Feature()
        if isinstance(values[0], str):
            return tf.train.Feature(bytes_list={"value": [v.encode() for v in values]})
        kind = "int64_list" if isinstance(values[0], int) else "float_list"
        return tf.train.Feature(**{kind: {"value": values}})

    rows = (zip(columns, row, strict=True) for row in zip(*columns.values(), strict=True))
    examples = ({"feature": {key: feature(value) for key, value in row}} for row in rows)
    return [tf.train.Example(features=example).SerializeToString() for example in examples]


def load(model, folder):
    return tf.saved_model.load(model.export(folder, format="saved_model"))


def run(loaded, columns, signature="predict"):
    found = loaded.signatures[signature](tf.constant(serialize(columns)))
    decode = np.vectorize(bytes.decode)
    return {k: decode(v.numpy()) if v.dtype == tf.string else v.numpy() for k, v in found.items()}


@pytest.fixture(scope="module")
def path(every_kind, tmp_path_factory):
    return every_kind.export(tmp_path_factory.mktemp("saved"), format="saved_model")


@pytest.fixture(scope="module")
def saved(path):
    return tf.saved_model.load(path)


def test_tensorflow_alone_runs_it_in_a_session_as_its_server_does(every_kind, path):
    """`OLD_TENSORFLOW_PYTHON` may name an interpreter that has another release."""
    rows = features(20, seed=4, wild=True)
    script = """if True:
        import json, sys, tensorflow.compat.v1 as tf
        with tf.Graph().as_default(), tf.Session() as session:
            own = tf.saved_model.load(session, ["serve"], sys.argv[1]).signature_def["predict"]
            fed = {own.inputs["examples"].name: [bytes.fromhex(line) for line in sys.stdin]}
            found = session.run({key: out.name for key, out in own.outputs.items()}, fed)
        print(json.dumps({key: values.tolist() for key, values in found.items()}))
    """
    command = [os.environ.get("OLD_TENSORFLOW_PYTHON", sys.executable), "-c", script, path]
    lines = "\n".join(example.hex() for example in serialize(rows))

    printed = subprocess.check_output(command, input=lines, text=True)

    assert_same(json.loads(printed), predictions(every_kind, rows))


@pytest.mark.parametrize(("size", "wild"), [(1, False), (60, True)])
def test_every_column_kind_gives_the_trained_predictions(every_kind, saved, size, wild):
    rows = features(size, seed=3, wild=wild)

    assert_same(run(saved, rows), predictions(every_kind, rows))


@pytest.mark.parametrize(
    ("key", "value"), [("count", []), ("pair", [1.0]), ("weights", []), ("dwell", [1.0] * 40)]
)
def test_a_bad_example_fails_and_names_its_field(saved, key, value):
    rows = features(1, seed=0) | {"tags": [["ash"]], "weights": [[1.0]], key: [value]}

    with pytest.raises(tf.errors.InvalidArgumentError, match=f"'{key}"):
        run(saved, rows)


def test_signatures_are_those_of_an_estimator(tmp_path):
    head = es.MultiHead(
        [
            es.BinaryClassHead(label_vocabulary=["no", "sí"], name="a"),
            es.MultiLabelHead(3, name="b"),
            es.RegressionHead(name="c"),
        ]
    )
    labels = {"a": ["no", "sí", "no"], "b": np.eye(3), "c": [1.0, 2.0, 3.0]}
    model = es.LinearEstimator(head, X).train((ROWS, labels), steps=2)
    expected = predictions(model, ROWS)

    loaded = load(model, tmp_path)

    assert_same(run(loaded, ROWS), {"/".join(key): value for key, value in expected.items()})
    classified = {"classes": [["no", "sí"]] * 3, "scores": expected["a", "probabilities"]}
    assert_same(run(loaded, ROWS, "serving_default"), classified)
    assert_same(run(loaded, ROWS, "a/regression"), {"outputs": expected["a", "logistic"]})
    assert_same(run(loaded, ROWS, "c"), {"outputs": expected["c", "predictions"]})
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        found = tf.compat.v1.saved_model.load(session, ["serve"], str(tmp_path / "1")).signature_def
    assert {name: (found[name].method_name, *found[name].inputs) for name in "abc"} == {
        "a": ("tensorflow/serving/classify", "inputs"),
        "b": ("tensorflow/serving/classify", "inputs"),
        "c": ("tensorflow/serving/regress", "inputs"),
    }
    assert list(found["predict"].inputs) == ["examples"]


def test_text_is_read_as_the_training_file_was(tmp_path):
    file = tmp_path / "train.csv"
    file.write_text("genres,town,y\na | b,NA,0\nb|?,rome,1\n,?,2\nc,oslo,1\n")
    columns = [fc.categorical_column_with_hash_bucket(key, 2) for key in ("genres", "town")]
    data = es.Dataset(file, "y", separators={"genres": "|"})
    model = es.LinearClassifier(columns, n_classes=3).train(data)
    rows = {"genres": ["a | b", "b|?", "", "c"], "town": ["NA", "rome", "?", "oslo"]}

    loaded = load(model, tmp_path / "saved")

    assert set(loaded.signatures) == {"serving_default", "classification", "predict"}
    assert_same(run(loaded, rows), predictions(model, data))


def test_a_model_that_needs_a_fixed_batch_size_takes_any(tmp_path):
    words = fc.indicator_column(fc.categorical_column_with_vocabulary_list("w", ["a", "b"]))

    def model_fn(features, labels, mode, params):
        x = es.input_layer(features, [words])
        y = nn.Dense(1)(x + jnp.asarray(np.zeros((len(x), 1))))
        return es.EstimatorSpec(mode, y, jnp.square(y))

    model = es.Estimator(model_fn, feature_columns=[words]).train(({"w": ["a"]}, [0]))
    rows = {"w": ["a", "b", "c"] * 30}

    assert_same(run(load(model, tmp_path), rows, "serving_default"), predictions(model, rows))


def test_a_part_of_a_date_is_refused(tmp_path):
    model = es.LinearRegressor([fc.numeric_column("sold", date_part="month")])
    model.train(({"sold": ["2024-01-31"]}, [1.0]), steps=1)

    with pytest.raises(es.ConfigError, match=r"cannot read dates.*'month\(sold\)'"):
        model.export(tmp_path, format="saved_model")
    assert not list(tmp_path.iterdir())


def test_target_statistics_are_looked_up_in_the_graph(tmp_path):
    rows = {"x": [i / 7 for i in range(40)], "tags": [[*"abcde"[i % 3 : i % 5]] for i in range(40)]}
    ids = fc.categorical_column_with_hash_bucket("tags", 10**9)
    columns = [*X, fc.target_statistics_column(ids)]
    model = es.EnsembleEstimator(es.heads.BinaryClassHead(), [4], columns, members=2)
    model.train((rows, np.arange(40) % 5 // 3), steps=3)
    asked = {"x": [0.0] * 4, "tags": [["a"], ["b", "d"], ["new"], []]}

    found = run(load(model, tmp_path), asked)

    np.testing.assert_allclose(found["logits"], predictions(model, asked)["logits"], atol=1e-5)
