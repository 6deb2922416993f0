"""The models of TensorFlow's canned estimators, with its variable names."""

from typing import Any

import jax
import jax.numpy as jnp

from estimators.heads import EstimatorSpec, ModeKeys
from estimators.layers.features import inputs_of
from estimators.layers.inputs import input_with_product, linear_model
from estimators.models.parts import Params, dense, hidden_layers, require
from estimators.registry import register
from estimators.tables.variables import Variable


@register("model")
def dnn_model_fn(features: Any, labels: Any, mode: ModeKeys, params: Params) -> EstimatorSpec:
    """A feed-forward network.

    `params` holds `feature_columns`, `head` and `hidden_units`, and may hold `activation_fn`
    (ReLU if absent, none if `None`), `dropout` and `batch_norm`.
    """
    columns, head = require(params, "feature_columns", "head")
    logits = _deep(features, columns, mode, params)
    return head.create_estimator_spec(features, mode, logits, labels)


@register("model")
def linear_model_fn(features: Any, labels: Any, mode: ModeKeys, params: Params) -> EstimatorSpec:
    """A linear model. `params` holds `feature_columns`, `head` and maybe `sparse_combiner`."""
    columns, head = require(params, "feature_columns", "head")
    return head.create_estimator_spec(features, mode, _wide(features, columns, params), labels)


@register("model")
def dnn_linear_combined_model_fn(
    features: Any, labels: Any, mode: ModeKeys, params: Params
) -> EstimatorSpec:
    """The sum of a linear model and a network (Cheng et al., 2016, "Wide & Deep Learning").

    `params` holds `linear_feature_columns`, `dnn_feature_columns`, and the others of those two.
    """
    wide, deep, head = require(params, "linear_feature_columns", "dnn_feature_columns", "head")
    logits: Any = _wide(features, wide, params) if wide else 0
    logits += _deep(features, deep, mode, params) if deep else 0
    return head.create_estimator_spec(features, mode, logits, labels)


@register("model")
def baseline_model_fn(features: Any, labels: Any, mode: ModeKeys, params: Params) -> EstimatorSpec:
    """A bias alone, which learns the labels' average. `params` holds `head`."""
    (head,) = require(params, "head")
    inputs = inputs_of(features)
    bias = inputs.variable(Variable("baseline/bias", (head.logits_dimension,)))
    logits = jnp.broadcast_to(bias, (inputs.batch.size, head.logits_dimension))
    return head.create_estimator_spec(features, mode, logits, labels)


def _deep(features: Any, columns: Any, mode: ModeKeys, params: Params) -> jax.Array:
    x, product = input_with_product(features, columns)
    x = hidden_layers(x, mode, params, product=product)
    return dense(x, params["head"].logits_dimension, "dnn/logits")


def _wide(features: Any, columns: Any, params: Params) -> jax.Array:
    combiner = params.get("sparse_combiner", "sum")
    return linear_model(features, columns, params["head"].logits_dimension, combiner)
