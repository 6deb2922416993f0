"""Trains one embedding and keeps another as it is, with a learning rate multiplier of 0."""

import estimators as es
from estimators import feature_column as fc

language, wire = columns = [
    fc.embedding_column(fc.categorical_column_with_hash_bucket(key, 10), 1, initializer=0.1)
    for key in ("language", "wire")
]
model = es.Estimator(
    es.dnn_model_fn,
    feature_columns=columns,
    params={
        "feature_columns": columns,
        "head": es.MultiClassHead(2),
        "hidden_units": [1],
        "activation_fn": None,  # A single ReLU is dead from the start for many seeds.
    },
    embedding_lr_multipliers={language: 0.0},
)
features = {"language": ["en", "fr", "zh"], "wire": ["omar", "stringer", "marlo"]}
model.train((features, [[0], [0], [0]]), steps=2)

print("language:", model.get_variable_value(language).ravel())
print("wire:    ", model.get_variable_value(wire).ravel())
