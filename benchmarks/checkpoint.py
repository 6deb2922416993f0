"""Saves and restores a model through its estimator, beside writing and reading its raw bytes.

Run `python -m benchmarks.checkpoint [GIGABYTES]` on the disk to measure. Each round is a new
process. Reads start from a cold page cache, where the system allows that.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np
import optax

import estimators as es
from benchmarks import spec
from estimators import feature_column as fc

KEYS, WIDTH, ROUNDS = "abcd", 32, 3
BATCH = ({key: ["x", "y"] for key in KEYS}, [0, 1])


def estimator(folder, size):
    """Four tables, with a slot each."""
    rows = size // (2 * len(KEYS) * WIDTH * 4)
    hashed = [fc.categorical_column_with_hash_bucket(key, rows) for key in KEYS]
    columns = [fc.embedding_column(ids, WIDTH) for ids in hashed]
    config = es.RunConfig(keep_checkpoint_max=1)
    return es.DNNClassifier([], columns, folder, optimizer=optax.adagrad(0.1), config=config)


class Clock(es.Hook):
    def begin(self, run):
        self.began = time.perf_counter()

    def end(self, run):
        assert np.isfinite(run.loss)
        self.ended = time.perf_counter()


def evict(folder):
    for file in folder.rglob("*"):
        if file.is_file() and hasattr(os, "posix_fadvise"):
            with file.open("rb") as stream:
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def ours(folder, size):
    """Restores, takes a step and saves. A tiny model first pays for imports and kernels."""
    estimator(folder / "tiny", 10**4).train(BATCH)
    evict(folder)
    idle, start, clock = spec.peak_megabytes(), time.perf_counter(), Clock()
    estimator(folder / "model", size).train(BATCH, [clock])
    times = {"save": time.perf_counter() - clock.ended, "restore": clock.began - start}
    return times | {"idle": idle, "peak": spec.peak_megabytes()}


def raw(folder, size):
    content, file = np.random.default_rng(0).random(size // 4, np.float32), folder / "raw"
    start = time.perf_counter()
    with file.open("wb") as stream:
        stream.write(content.data)
        stream.flush()
        os.fsync(stream.fileno())
    written = time.perf_counter()
    evict(folder)
    evicted = time.perf_counter()
    np.fromfile(file, np.float32)
    times = {"save": written - start, "restore": time.perf_counter() - evicted}
    file.unlink()
    return times


def main(gigabytes="2"):
    size = int(float(gigabytes) * 1e9)
    with tempfile.TemporaryDirectory(dir=".") as folder:

        def measure(case):
            command = [sys.executable, "-m", __spec__.name, case, folder, str(size)]
            return json.loads(subprocess.check_output(command))

        measure("ours")  # This one starts the model.
        rounds = [(measure("ours"), measure("raw")) for _ in range(ROUNDS)]
    for kind in ("save", "restore"):
        pairs = [(own[kind], other[kind]) for own, other in rounds]
        each = ", ".join(f"{own:.1f} s beside {other:.1f} s" for own, other in pairs)
        print(f"{kind}: {statistics.median(a / b for a, b in pairs):.2f} times raw ({each})")
    peak, idle = max((own["peak"], own["idle"]) for own, _ in rounds)
    above = (peak - idle) * 1e6 / size
    print(f"memory: {above:.2f} times the model (peak {peak:,.0f} MB; {idle:,.0f} MB without it)")


if __name__ == "__main__":
    if len(sys.argv) == 4:
        spec.serve({"ours": ours, "raw": raw})
    else:
        main(*sys.argv[1:])
