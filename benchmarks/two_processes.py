"""Trains, saves and restores one large table over two processes, and prints their peak memory.

    python benchmarks/two_processes.py [--gigabytes 8] [--folder DIR]

The table and its Adagrad slot are half of the gigabytes each. The folder needs room for two
checkpoints. The restore runs in new processes, and must predict what the first ones did.
"""

import argparse
import json
import resource
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WIDTH, BATCH, STEPS = 64, 4096, 20


def peak_gigabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def work(stage: str, folder: str, rows: int, address: str, process: int) -> None:
    import numpy as np
    import optax

    import estimators as es
    from estimators import feature_column as fc

    es.join_cluster(address, 2, process)
    rng = np.random.default_rng(0)
    table = {"id": rng.integers(0, rows, BATCH * STEPS), "y": rng.integers(0, 2, BATCH * STEPS)}
    column = fc.embedding_column(fc.categorical_column_with_identity("id", rows), WIDTH)
    model = es.DNNClassifier([64], [column], f"{folder}/model", optimizer=optax.adagrad(0.05))
    sample = es.Dataset({"id": table["id"][:64]})
    phases, sums, since = [], {}, time.perf_counter()

    def note(phase: str) -> None:
        nonlocal since
        phases.append([phase, peak_gigabytes(), time.perf_counter() - since])
        since = time.perf_counter()

    class Notes(es.Hook):
        def begin(self, run: es.Run) -> None:
            sums["begin"] = float(sum(found["logits"][0] for found in model.predict(sample)))
            note(stage)

        def end(self, run: es.Run) -> None:
            sums["end"] = float(sum(found["logits"][0] for found in model.predict(sample)))
            note(f"{STEPS} steps")

    note("import")
    model.train(es.Dataset(table, "y", batch_size=BATCH), [Notes()])
    note("save")
    Path(folder, f"{stage}-{process}.json").write_text(json.dumps([phases, sums]))


def run_stage(stage: str, folder: str, rows: int) -> dict[str, float]:
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    jobs = [json.dumps([stage, folder, rows, address, process]) for process in (0, 1)]
    workers = [
        subprocess.Popen([sys.executable, __file__, "--work", job], stdout=subprocess.DEVNULL)
        for job in jobs
    ]
    if any(statuses := [worker.wait() for worker in workers]):
        sys.exit(f"The processes ended with {statuses}.")
    (first, sums), (second, _) = (
        json.loads(Path(folder, f"{stage}-{process}.json").read_text()) for process in (0, 1)
    )
    for (phase, one, seconds), (_, other, _) in zip(first, second, strict=True):
        print(f"{phase:<10}{one:>12.2f}{other:>12.2f}{seconds:>10.1f}", flush=True)
    return sums


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gigabytes", type=float, default=8)
    parser.add_argument("--folder")
    parser.add_argument("--work", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.work:
        return work(*json.loads(arguments.work))
    rows = int(arguments.gigabytes * 1e9 / (2 * 4 * WIDTH))
    print(f"{rows:,} rows of {WIDTH}: {arguments.gigabytes:g} GB with the slot. Peak GB so far:")
    print(f"{'after':<10}{'process 0':>12}{'process 1':>12}{'seconds':>10}", flush=True)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        saved, restored = (run_stage(stage, folder, rows) for stage in ("start", "restore"))
    if not saved["begin"] != saved["end"] == restored["begin"]:
        sys.exit(f"The restored model predicts otherwise: {saved}, then {restored}.")


if __name__ == "__main__":
    main()
