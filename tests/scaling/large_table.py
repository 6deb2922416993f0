"""Takes a large table through its life on 8 devices, and records every program that is compiled."""

import json
import math
import re
import sys
import tracemalloc
from pathlib import Path

import jax
import numpy as np
import optax
from jax._src import compiler

import estimators as es
from estimators import feature_column as fc
from estimators.checkpoint import arrays, writer
from estimators.feeding.training_data import TrainingData
from estimators.tables import devices
from estimators.tables.stack import Stack, Stacked
from estimators.tables.variables import Variable

ROWS, WIDTH, DEVICES, BATCH, BLOCK_BYTES = 1_000_003, 16, 8, 512, 2**20
COLLECTIVE = re.compile(
    r"= (.*?) (?:all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(?:-start)?\("
)
VECTORS = np.random.default_rng(0).random((40_003, WIDTH), np.float32)
programs = []


def traffic(text):
    """Returns the bytes that a program's collectives deliver to one device."""
    shapes = re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", " ".join(COLLECTIVE.findall(text)))
    return sum(
        int(bits or 8) // 8 * math.prod(int(size) for size in sizes.split(",") if size)
        for bits, sizes in shapes
    )


def recording(compile_program):
    def record(*arguments, **options):
        executable = compile_program(*arguments, **options)
        stats, [module] = executable.get_compiled_memory_stats(), executable.hlo_modules()
        held = stats.argument_size_in_bytes + stats.output_size_in_bytes - stats.alias_size_in_bytes
        programs.append(
            {
                "name": module.name,
                "held": held,
                "temporary": stats.temp_size_in_bytes,
                "traffic": traffic(module.to_string()),
            }
        )
        return executable

    return record


def model(rows, model_dir=None, initializer=None, optimizer=None, **options):
    ids = fc.categorical_column_with_identity("id", rows)
    return es.DNNRegressor(
        hidden_units=[8],
        feature_columns=[fc.embedding_column(ids, WIDTH, initializer=initializer)],
        model_dir=model_dir,
        optimizer=optimizer or optax.adagrad(0.1),
        config=es.RunConfig(devices=DEVICES),
        **options,
    )


def batch(size):
    # A vocabulary's first rows, which are its most frequent.
    return {"id": np.arange(size)}, np.ones(size, np.float32)


def step_of(estimator, size):
    estimator.train(batch(size))
    return last_step()


def last_step():
    return [p for p in programs if p["name"] == "jit_train_step"][-1]


def step_with_fixed_shares(count):
    """Each device has as many examples, and rows of each large table, whatever their number."""
    sizes = {
        "id": 100_000 * count,
        "bag": 100_000 * count,
        "dense": 100_000 * count,
        "copied": 5000,
    }
    ids = {key: fc.categorical_column_with_identity(key, size) for key, size in sizes.items()}
    columns = {key: fc.embedding_column(own, WIDTH) for key, own in ids.items()}
    estimator = es.DNNRegressor(
        [8],
        columns.values(),
        table_optimizers={columns["dense"]: optax.lamb(0.1)},
        config=es.RunConfig(devices=count),
    )
    own = np.arange(BATCH * count)
    estimator.train((dict.fromkeys(sizes, own) | {"bag": np.c_[own, own + 1]}, own * 0.0))
    return last_step()


def same_as_on_one_device(initializer, dense):
    """Each device makes its rows in three blocks, of which the last overlaps the second."""
    table, key = Variable("table", VECTORS.shape, 0, initializer), jax.random.key(0)
    tables, whole = devices.choose(DEVICES, 2, "auto"), table.create(key)
    stack = Stack.of([table], DEVICES, dense)
    stored = Stacked({"table": tables.create(stack, {"table": table}, key)}, [stack])
    return np.array_equal(tables.reader(stored, "table", whole), whole)


def compiled(estimator):
    return estimator._manager._steps.get({}, es.ModeKeys.PREDICT, None, TrainingData())


def main(folder, name):
    compiler.compile_or_get_cached = recording(compiler.compile_or_get_cached)
    arrays.BLOCK_BYTES = writer.BLOCK_BYTES = BLOCK_BYTES
    first = model(ROWS, folder / "model")
    found = {"step": step_of(first, BATCH), "larger batch": step_of(first, 4 * BATCH)}
    slot = jax.tree.leaves(first._manager._loaded.state.slots)[-1]
    shards = [np.array(shard.data) for shard in slot.addressable_shards]
    found["touched"] = [int((shard != shard[-1]).any(-1).sum()) for shard in shards]
    del slot, shards
    found["smaller table"] = step_of(model(ROWS // 8), BATCH)

    tracemalloc.start()
    list(model(ROWS, folder / "model").predict(batch(BATCH)))
    model(ROWS, folder / "model").train(batch(4 * BATCH))
    model(ROWS, warm_start_from=folder / "model").evaluate(batch(BATCH))
    found["host peak"] = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    found["programs"], programs[:] = list(programs), []

    normal = jax.nn.initializers.truncated_normal(0.1)
    steps = compiled(model(ROWS, initializer=normal)).steps
    steps.create_variables(jax.random.key(0), steps.sample)
    found["custom"], programs[:] = list(programs), []

    def dense():
        return model(ROWS, folder / "dense", sparse_updates=False)

    jax.clear_caches()  # So that the programs which both kinds of table share are recorded again.
    found["dense step"] = step_of(dense(), BATCH)
    dense().train(batch(BATCH)).evaluate(batch(BATCH))
    found["dense"] = list(programs)
    found["fixed shares"] = [step_with_fixed_shares(count) for count in (2, 4, 8)]
    found["in blocks"] = [
        same_as_on_one_device(initializer, dense)
        for initializer in (jax.nn.initializers.he_normal(), jax.nn.initializers.constant(VECTORS))
        for dense in (False, True)
    ]
    for optimizer in (
        optax.lbfgs(0.1, linesearch=None),
        optax.contrib.galore(0.1),
        optax.lamb(0.1),
    ):
        compiled(model(ROWS, optimizer=optimizer)).steps.storage  # noqa: B018
    (folder / f"{name}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
