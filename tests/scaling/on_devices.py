"""Trains one model on 1, 2, 4 and 8 simulated devices."""

import json
import sys
from pathlib import Path

import jax
import numpy as np

import estimators as es
from estimators.tables.stack import Stacked
from tests.scaling.models import BATCH, logits_of, mixed, pair, sequential, skewed, state_of, table

# 20 steps, of which the last has 7 rows.
DATA = table(19 * BATCH + 7)
TRAIN = es.Dataset(DATA, "y", batch_size=BATCH)
compiled = []


class Start(es.Hook):
    def __init__(self, estimator):
        self.estimator = estimator

    def begin(self, run):
        self.state = state_of(self.estimator)


def note_compile(event, seconds, fun_name="", **_):
    if event.endswith("backend_compile_duration"):
        compiled.append(fun_name)


def train(folder, devices):
    compiled.clear()
    estimator = mixed(folder / str(devices), devices=devices)
    estimator.train(TRAIN, [start := Start(estimator)])
    loaded = estimator._manager._loaded
    return {
        "start": start.state,
        "end": state_of(estimator),
        "metrics": estimator.evaluate(pair(DATA, 0, 40), slice_by="shop"),
        "logits": logits_of(estimator, pair(DATA, 0, 13)),
        "compiles": sum("train_step" in name for name in compiled),
        "shards": {
            name: [shard.data.shape[0] for shard in array.addressable_shards]
            for name, array in Stacked.of(loaded.state.variables).arrays.items()
        },
    }


def train_on_sequences(devices):
    estimator = sequential(devices=devices).train(TRAIN)
    return {"end": state_of(estimator), "logits": logits_of(estimator, pair(DATA, 0, 13))}


def train_on_skewed_ids():
    """Each batch needs several rounds, and the norm that it is clipped to covers all of them."""
    random, size = np.random.default_rng(0), 64
    kinds = {
        "all in one shard": lambda: random.integers(100, size=size) * 8,
        "all the same": lambda: np.full(size, random.integers(800)),
        "in one device's examples": lambda: np.r_[random.permutation(800)[:8], [-1] * (size - 8)],
    }
    found = {kind: {} for kind in kinds}
    batches = {
        kind: [
            ({"id": (own := ids()), "copied": own // 2}, random.normal(size=size)) for _ in "abc"
        ]
        for kind, ids in kinds.items()
    }
    for devices in (1, 2, 4, 8):
        estimator = skewed(devices=devices)
        for kind, own in batches.items():
            found[kind][devices] = state_of(estimator.train(own))
    return found


def reopen(folder, written_on, devices):
    estimator = mixed(folder / str(written_on), devices=devices)
    estimator.train(TRAIN, [start := Start(estimator)], max_steps=20)
    return start.state


def warm_start(folder):
    source = es.WarmStartSettings(str(folder / "2"), include_slots=True)
    estimator = mixed(warm_start_from=source, devices=8)
    estimator.train(TRAIN, [start := Start(estimator)], max_steps=20)
    return start.state


def main(folder, name):
    jax.monitoring.register_event_duration_secs_listener(note_compile)
    found = {devices: train(folder, devices) for devices in (1, 2, 4, 8)}
    found["reopened"] = [[a, reopen(folder, a, b)] for a, b in [(8, 1), (1, 4), (4, 8)]]
    found["sequences"] = [train_on_sequences(devices) for devices in (1, 4)]
    found["skewed"] = train_on_skewed_ids()
    found["warm"] = warm_start(folder)
    (folder / f"{name}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
