"""A model whose every number can be worked out by hand."""

import flax.linen as nn
import jax.numpy as jnp
import optax

import estimators as es
from estimators import feature_column as fc


def _model_fn(features, labels, mode, params):
    place = nn.Dense(1, kernel_init=nn.initializers.zeros, name="walker")(0 * features["x"])
    loss = -place if mode == es.ModeKeys.TRAIN else jnp.abs(place[:, 0] - labels)
    return es.EstimatorSpec(mode, place, loss, {"accuracy": -loss})


def walker(model_dir=None, optimizer=None, **config):
    """Walks up from 0 by the learning rate, 1. In evaluation, its loss is its way to the label."""
    return es.Estimator(
        _model_fn,
        feature_columns=[fc.numeric_column("x")],
        optimizer=optimizer or optax.sgd(1.0),
        model_dir=model_dir,
        config=es.RunConfig(**config),
    )


def place(model):
    return model.get_variable_value("walker/bias").item()


def target(label):
    return {"x": [0.0, 0.0]}, [float(label)] * 2


def road(steps=50, **options):
    return es.Dataset(
        {"x": [0.0] * 2 * steps, "y": [0.0] * 2 * steps}, "y", batch_size=2, **options
    )


class Crash(es.Hook):
    """Ends a run without a last checkpoint."""

    class Error(es.NanLossError):
        pass

    def __init__(self, step):
        self._step = step

    def after_step(self, run):
        if run.step == self._step:
            raise Crash.Error
