"""Our step on encoded batches, beside the floor and beside plain dense flax and optax.

Run `python -m benchmarks.steps [BATCH_SIZE]`.
"""

import functools
import statistics
import sys
import time

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import estimators as es
from benchmarks import clicklog, spec
from benchmarks.spec import BUCKETS, DIMENSION, HIDDEN, NUMBERS, RATE, WIDTH, WORDS
from estimators import feature_column as fc


def columns(words=WORDS, buckets=BUCKETS):
    hashed = [fc.categorical_column_with_hash_bucket(key, buckets) for key in words]
    return [*(fc.embedding_column(c, DIMENSION) for c in hashed), *map(fc.numeric_column, NUMBERS)]


class Contestant:
    """A jitted `step(state, batch) -> state, loss`, with its state and its batches."""

    def __init__(self, step, state, batches, size, **options):
        self._step, self._state = jax.jit(step, donate_argnums=0, **options), state
        self._batches, self._size = jax.device_put(batches), size
        start = time.perf_counter()
        jax.block_until_ready(self._run(self._batches[0]))
        self.compile_seconds = time.perf_counter() - start

    def _run(self, batch):
        self._state, loss = self._step(self._state, batch)
        return loss

    def speed(self, seconds=2.0):
        wait = jax.block_until_ready
        return spec.examples_per_second(self._run, self._batches, wait, self._size, seconds)


def _count(size):
    return max(61_440 // size, 4)


def program(words=WORDS, buckets=BUCKETS, optimizer="adagrad", **config):
    used = columns(words, buckets)
    return es.compile_model(
        es.dnn_model_fn,
        feature_columns=used,
        params={"feature_columns": used, "head": es.BinaryClassHead(), "hidden_units": HIDDEN},
        optimizer=getattr(optax, optimizer)(RATE),
        config=es.RunConfig(**config),
    )


def ours(size, words=WORDS, **settings):
    model = program(words, **settings)
    parts = clicklog.generate(_count(size) * size, words=words).to_batches(size)
    for _ in range(2):  # The second pass gives every batch the capacities that the first found.
        batches = [model.encode(part, part["label"]) for part in parts]
    state = model.init(jax.random.key(0), batches[0])
    options = {"compiler_options": model.compiler_options} if settings.get("deterministic") else {}
    return Contestant(model.train_step, state, batches, size, **options)


class _Network(nn.Module):
    @nn.compact
    def __call__(self, x, ids=None):
        if ids is not None:
            rows = [nn.Embed(BUCKETS, DIMENSION)(ids[:, i]) for i in range(len(WORDS))]
            x = jnp.concatenate([*rows, x], axis=1)
        for units in HIDDEN:
            x = nn.relu(nn.Dense(units)(x))
        return nn.Dense(1)(x)[:, 0]


def _plain(batches, size, input_gradient=False):
    network, tx = _Network(), optax.adagrad(RATE)

    def loss(params, x, ids, labels):
        return optax.sigmoid_binary_cross_entropy(network.apply(params, x, ids), labels).mean()

    def step(state, batch):
        params, slots = state
        value, (gradients, by_input) = jax.value_and_grad(loss, (0, 1))(params, *batch)
        updates, slots = tx.update(gradients, slots)
        return (optax.apply_updates(params, updates), slots), by_input if input_gradient else value

    params = jax.jit(network.init)(jax.random.key(0), *batches[0][:2])
    return Contestant(step, (params, tx.init(params)), batches, size)


def floor(size, input_gradient=False):
    """The same network on ready-made inputs, with no tables at all.

    Any model with embeddings must also multiply out the gradient of the first layer's input,
    which adds a third to the arithmetic. `input_gradient` makes the floor do so too.
    """
    random = np.random.default_rng(0)
    batches = [
        (random.normal(0, 0.25, (size, WIDTH)).astype("f"), None, random.random(size, "f").round())
        for _ in range(4)
    ]
    return _plain(batches * 5, size, input_gradient)


def plain_dense(size):
    arrays = clicklog.prepared(clicklog.generate(4 * size)).values()
    return _plain(list(zip(*(np.split(array, 4) for array in arrays), strict=True)), size)


def race(contestants, rounds=5, seconds=1.0):
    """Returns each contestant's examples per second in each of several interleaved rounds."""
    for contestant in contestants.values():
        contestant.speed(0.5)
    speeds = [{name: c.speed(seconds) for name, c in contestants.items()} for _ in range(rounds)]
    return {name: [own[name] for own in speeds] for name in contestants}


def main(size=1024):
    makers = {
        "floor": floor,
        "floor with input gradient": functools.partial(floor, input_gradient=True),
        "ours": ours,
        "ours, routed on the device": functools.partial(ours, routing="device"),
        "plain dense": plain_dense,
    }
    speeds = race({name: make(size) for name, make in makers.items()})
    print(f"Batch {size:,} on {jax.devices()[0].device_kind}; examples a second, median and range")
    for name, own in speeds.items():
        ratio = statistics.median(a / b for a, b in zip(speeds["ours"], own, strict=True))
        spread = f"{min(own):,.0f} to {max(own):,.0f}"
        print(f"{name:26} {statistics.median(own):>9,.0f}  ({spread})  ours is {ratio:.2f} times")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
