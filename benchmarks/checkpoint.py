"""Saves and restores a model, against writing and reading its raw bytes.

    python benchmarks/checkpoint.py --gigabytes 2

Reads start from a cold page cache where the system allows it, unless `--warm` is given.
"""

import argparse
import os
import resource
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from estimators.checkpoint import Checkpoint, Store, row_blocks, slot_key

Model = dict[str, np.ndarray]
WIDTH = 32


def make_model(size: int) -> Model:
    """Returns four tables with a slot each."""
    tables = [f"embeddings/table_{index}" for index in range(4)]
    names = [*tables, *(slot_key(table, "sum_of_squares") for table in tables)]
    shape = (size // (len(names) * WIDTH * 4), WIDTH)
    rng = np.random.default_rng(0)
    return {name: rng.random(shape, np.float32) for name in names}


def write_raw(file: Path, model: Model) -> None:
    with file.open("wb") as stream:
        for array in model.values():
            stream.write(array.data)
        stream.flush()
        os.fsync(stream.fileno())


def read_raw(file: Path, model: Model) -> None:
    with file.open("rb") as stream:
        for array in model.values():
            stream.readinto(array.data)


def read_checkpoint(checkpoint: Checkpoint, model: Model) -> None:
    for name, array in checkpoint.arrays.items():
        for rows in row_blocks(array):
            model[name][rows] = array[rows]


def evict(folder: Path) -> None:
    for file in folder.rglob("*"):
        if file.is_file() and hasattr(os, "posix_fadvise"):
            with file.open("rb") as stream:
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def seconds(function: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def peak_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def measure(folder: Path, model: Model, warm: bool) -> dict[str, float]:
    """Returns the seconds that each part of one round takes."""
    with Store(folder).writing() as store:
        times = {"raw write": seconds(write_raw, folder / "raw", model)}
        times["save returns"] = seconds(store.save, 1, model, {})
        times["save"] = times["save returns"] + seconds(store.wait)
    if not warm:
        evict(folder)
    times["raw read"] = seconds(read_raw, folder / "raw", model)
    expected = [array.sum() for array in model.values()]
    for array in model.values():
        array.fill(0)
    times["restore"] = seconds(store.restore, lambda saved: read_checkpoint(saved, model))
    if [array.sum() for array in model.values()] != expected:
        raise SystemExit("The restored model differs from the saved one.")
    shutil.rmtree(folder)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=2.0)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", default=".", help="a folder on the disk to measure")
    parser.add_argument("--warm", action="store_true", help="read from the page cache")
    options = parser.parse_args()
    size = int(options.gigabytes * 1e9)

    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        folder = Path(name) / "model"
        first = measure(folder, make_model(10**5), True)["save"]
        small = measure(folder, make_model(10**5), True)["save"]
        idle = peak_bytes()
        model = make_model(size)
        rounds = [measure(folder, model, options.warm) for _ in range(options.repeats)]

    median = {key: statistics.median(times[key] for times in rounds) for key in rounds[0]}
    print(f"{options.gigabytes} GB, median of {options.repeats}")
    for ours, raw in (("save", "raw write"), ("restore", "raw read")):
        ratio = median[ours] / median[raw]
        print(f"{ours}: {median[ours]:.2f} s, {ratio:.2f} x the {raw} ({median[raw]:.2f} s)")
    print(f"save returns after {median['save returns']:.2f} s")
    print(f"peak memory above the idle process: {(peak_bytes() - idle) / size:.2f} x the model")
    print(f"100 kB: {small * 1000:.0f} ms; {first:.1f} s the first time, which imports Orbax")


if __name__ == "__main__":
    main()
