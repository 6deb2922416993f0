"""Small models and data that the training tests share."""

import numpy as np

import estimators as es
from estimators import feature_column as fc

USER = fc.embedding_column(fc.categorical_column_with_hash_bucket("user", 50), 3)
TAGS = fc.embedding_column(fc.categorical_column_with_identity("tags", 9), 2)
AGE = fc.numeric_column("age")
COLUMNS = [USER, TAGS, AGE]


def table(rows=64, seed=0):
    random = np.random.default_rng(seed)
    user, age = random.integers(20, size=rows), random.normal(size=rows).round(3)
    return {
        "user": [f"u{i}" for i in user],
        "tags": [random.integers(9, size=random.integers(4)).tolist() for _ in range(rows)],
        "age": age,
        "y": (age + user % 2 > 0.5).astype(int),
    }


def pair(rows=16, seed=0):
    features = table(rows, seed)
    return features, features.pop("y")


def classifier(model_dir=None, columns=COLUMNS, **options):
    return es.DNNClassifier([4], columns, model_dir, activation_fn="tanh", **options)


def everything(model):
    """Returns all variables and slots."""
    names = model.get_variable_names()
    slots = [(name, slot) for name in [None, *names] for slot in model.get_slot_names(name)]
    return {name: model.get_variable_value(name) for name in names} | {
        key: model.get_slot(*key) for key in slots
    }


def assert_same(actual, expected, **tolerances):
    assert actual.keys() == expected.keys()
    compare = np.testing.assert_allclose if tolerances else np.testing.assert_array_equal
    for key, value in expected.items():
        compare(actual[key], value, err_msg=str(key), **tolerances)
