"""The speed of an epoch from an S3 server on loopback, as a share of that from a local file.

Run `python -m benchmarks.stores`, with `minio` on the PATH. Every epoch opens the file anew and
caches nothing. The server runs on the same cores, so its own work counts against the store.
"""

import argparse
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import estimators as es
from benchmarks import clicklog, steps
from benchmarks.spec import HIDDEN
from estimators.data import Pass, as_input
from estimators.estimator import manager_of
from estimators.files import as_path
from tests.stores import server

BATCH_SIZE = 8192


def workloads():
    """Returns a function that only reads and encodes a data set, and one that trains on it."""
    model = es.DNNClassifier(HIDDEN, steps.columns())
    first = clicklog.generate(8)
    with manager_of(model.train((first, first["label"]))).opened(es.ModeKeys.TRAIN) as loaded:
        pass

    def read(data):
        encoded = loaded.encoded(as_input(data), labelled=True)
        for _ in loaded.feeder.for_training(encoded, Pass(training=True), None):
            pass

    return {"read": read, "train": model.train}


def seconds(work, source, shuffle):
    """Returns the time that an epoch takes, and this process's processor time."""
    data = es.Dataset(source, "label", batch_size=BATCH_SIZE, shuffle=shuffle, cache_bytes=0)
    wall = time.perf_counter()
    processor = time.process_time()
    work(data)
    return time.perf_counter() - wall, time.process_time() - processor


def compare(work, file, url, shuffle, rounds):
    """Returns the local seconds, and the store's share of the speed by either clock."""
    times = []
    for _ in range(rounds + 1):
        os.utime(file)  # Neither side may keep the index of the last round.
        copy = as_path(url) / f"{time.time_ns()}{file.suffix}"
        copy.copy_from(file)
        times.append((seconds(work, file, shuffle), seconds(work, copy, shuffle)))
        copy.unlink()
    del times[0]  # It compiled.
    shares = [statistics.median(local[i] / far[i] for local, far in times) for i in (0, 1)]
    return statistics.median(local[0] for local, _ in times), *shares


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path(".benchmarks"), help="for the data")
    parser.add_argument("--rows", type=int, default=2**19, help="by default 524,288")
    parser.add_argument("--rounds", type=int, default=3, help="by default 3")
    parser.add_argument("--only", choices=["read", "train"])
    options = parser.parse_args()
    program = shutil.which("minio") or parser.error("minio is not on the PATH")
    chosen = {name: own for name, own in workloads().items() if options.only in (None, name)}
    with tempfile.TemporaryDirectory() as folder, server.minio(program, folder) as port:
        for name in server.inherited_settings():
            del os.environ[name]
        os.environ.update(server.settings(port))
        print(
            "| Work | Format | Shuffled | Local seconds | Share of speed | By our processor time |"
        )
        print("|---|---|---|---|---|---|")
        for name, work in chosen.items():
            for form in ("parquet", "csv"):
                file = clicklog.table_file(options.work, options.rows, form)
                for shuffle in (False, True):
                    found = compare(work, file, f"s3://{server.BUCKET}", shuffle, options.rounds)
                    cells = [name, form, "yes" if shuffle else "no", *(f"{x:.2f}" for x in found)]
                    print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
