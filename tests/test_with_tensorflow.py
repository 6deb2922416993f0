"""Takes TensorFlow's own objects as input, where it is installed."""

import numpy as np
import pytest

import estimators as es
from estimators import feature_column as fc

tf = pytest.importorskip("tensorflow")


def test_a_tf_data_pipeline_trains_as_the_same_lists_do():
    tags = fc.categorical_column_with_hash_bucket("tags", 10, dtype=tf.string)
    columns = [fc.embedding_column(tags, 2), fc.numeric_column("age", dtype=tf.float32)]
    rows = [(["a", "b"], 1.0, 1), ([], 2.0, 0), (["c"], 3.0, 1), (["a"], 4.0, 0)]

    def serialized(words, age, _):
        example = tf.train.Example()
        example.features.feature["tags"].bytes_list.value.extend(map(str.encode, words))
        example.features.feature["age"].float_list.value.append(age)
        return example.SerializeToString()

    def input_fn():
        spec = fc.make_parse_example_spec(columns)
        records = tf.data.Dataset.from_tensor_slices(
            ([serialized(*r) for r in rows], [r[2] for r in rows])
        )
        return records.batch(4).map(lambda x, y: (tf.io.parse_example(x, spec), y)).repeat()

    words, ages, labels = map(list, zip(*rows, strict=True))
    lists = ({"tags": words, "age": ages}, labels)

    theirs, ours = (
        es.DNNClassifier([3], columns, activation_fn=activation).train(given, steps=3)
        for given, activation in ((input_fn, tf.nn.tanh), (lists, "tanh"))
    )

    np.testing.assert_allclose(
        *(m.get_variable_value(columns[0]) for m in (theirs, ours)), atol=1e-6
    )
