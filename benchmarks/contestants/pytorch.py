"""PyTorch on prepared batches: one stacked sparse `EmbeddingBag`, or FBGEMM's fused tables."""

import itertools
import sys

import numpy as np
import torch
from torch import nn

from benchmarks import spec
from benchmarks.spec import BUCKETS, DIMENSION, HIDDEN, RATE, WIDTH, WORDS

# The build of FBGEMM that is installed has no CUDA kernels.
DEVICE = "cuda" if torch.cuda.is_available() and "FBGEMM" not in sys.argv else "cpu"
if DEVICE == "cuda":  # TensorFloat-32, which is what JAX multiplies `float32` in on a GPU.
    torch.set_float32_matmul_precision("high")
ADAGRAD = {"lr": RATE, "initial_accumulator_value": 0.1}


def _start(table):
    deviation = DIMENSION**-0.5
    nn.init.trunc_normal_(table, std=deviation, a=-2 * deviation, b=2 * deviation)


def _stacked():
    rows = len(WORDS) * BUCKETS
    table = nn.EmbeddingBag(rows, DIMENSION, mode="sum", sparse=True, device=DEVICE)
    _start(table.weight)

    def arrange(ids):
        ids = (ids.long() + torch.arange(0, rows, BUCKETS, device=DEVICE)).ravel()
        return ids, torch.arange(len(ids), device=DEVICE)

    def look_up(*arranged):
        return table(*arranged).view(-1, len(WORDS) * DIMENSION)

    return arrange, look_up, [torch.optim.Adagrad(table.parameters(), **ADAGRAD)]


def _fused():
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

    place = (ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU)
    tables = ops.SplitTableBatchedEmbeddingBagsCodegen(
        [(BUCKETS, DIMENSION, *place)] * len(WORDS),
        optimizer=ops.OptimType.EXACT_ADAGRAD,
        learning_rate=RATE,
        bounds_check_mode=ops.BoundsCheckMode.NONE,
    )
    states = tables.split_optimizer_states()
    for table, (accumulator,) in zip(tables.split_embedding_weights(), states, strict=True):
        _start(table)
        accumulator.fill_(ADAGRAD["initial_accumulator_value"])
    return lambda ids: (ids.long().T.ravel(), torch.arange(ids.numel() + 1)), tables, []


def _network():
    layers = []
    for fan_in, fan_out in itertools.pairwise((WIDTH, *HIDDEN, 1)):
        layers += [linear := nn.Linear(fan_in, fan_out), nn.ReLU(inplace=True)]
        nn.init.xavier_uniform_(linear.weight), nn.init.zeros_(linear.bias)
    return nn.Sequential(*layers[:-1]).to(DEVICE)


def _run(embeddings, folder, size):
    (arrange, look_up, optimizers), network = embeddings(), _network()
    optimizers.append(torch.optim.Adagrad(network.parameters(), fused=DEVICE == "cpu", **ADAGRAD))

    def batches(name, size):
        stored = np.load(folder / f"{name}.npz")
        parts = [
            torch.from_numpy(stored[k]).to(DEVICE).split(size) for k in ("ids", "numbers", "labels")
        ]
        return [(arrange(ids), *rest) for ids, *rest in zip(*parts, strict=True)]

    def loss(ids, numbers, labels):
        logits = network(torch.cat([look_up(*ids), numbers], dim=1))[:, 0]
        return nn.functional.binary_cross_entropy_with_logits(logits, labels)

    window = spec.Window(spec.steps_per_epoch(size), size)
    for step, batch in enumerate(batches("train", size), 1):
        (value := loss(*batch)).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        window.after_step(step, value.item)
    with torch.no_grad():
        held_out = np.mean([loss(*batch).item() for batch in batches("test", 1024)])
    return {"speed": window.speed, "loss": held_out}


if __name__ == "__main__":
    spec.serve(
        {
            "EmbeddingBag": lambda folder, size: _run(_stacked, folder, size),
            "FBGEMM": lambda folder, size: _run(_fused, folder, size),
        }
    )
