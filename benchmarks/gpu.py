"""Measures the accelerator's path beside PyTorch, and writes the figures to a file.

Run `python -m benchmarks.gpu figures.json`, in an environment whose JAX and PyTorch both see the
GPU. Without a GPU it measures the same path on the CPU.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

from benchmarks import compare, results, spec

PYTORCH = ("pytorch", "EmbeddingBag")
STEP = [("ours", "device step"), PYTORCH]
OTHERS = ["device parquet", "device csv", "device step, bfloat16", "device step, deterministic"]
WRITE = """
import pathlib, sys
from benchmarks import clicklog
clicklog.write_splits(pathlib.Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
"""


def measure(runs, folder, size, tables):
    """Returns the figures of each run, each from a process that has the GPU to itself."""
    os.environ["BENCHMARK_TABLES"] = tables
    if not (folder / "test.npz").exists():
        forms = ["csv", "parquet"] if len(runs) > len(STEP) else []
        rows = str(spec.steps_per_epoch(size) * size)
        subprocess.run([sys.executable, "-c", WRITE, folder, rows, *forms], check=True)
    for name, case in runs:
        yield f"{name}: {case}", compare.measure(sys.executable, name, case, folder, size)


def ratios(figures):
    ours, theirs = (figures.get(f"{name}: {case}") for name, case in STEP)
    found = (
        {"step, of the network alone": ours["speed"] / ours["beside"]["ours: floor"]}
        if ours
        else {}
    )
    return found | (
        {"step, times PyTorch": ours["speed"] / theirs["speed"]} if ours and theirs else {}
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="a JSON file, which is written after each run")
    parser.add_argument("--work", type=Path, default=Path(".benchmarks"), help="for 2 GB of data")
    parser.add_argument("--batch-size", type=int, default=65_536, help="by default 65536")
    parser.add_argument(
        "--large",
        default="2000000x64",
        help="each large table; by default 2000000x64, 27 GB in all",
    )
    options = parser.parse_args()
    size, usual = options.batch_size, f"{spec.BUCKETS}x{spec.DIMENSION}"
    groups = [
        (size, usual, [*STEP, *(("ours", case) for case in OTHERS)]),
        (size, options.large, STEP),
        (1024, usual, STEP),
    ]
    found, failed = {}, []
    for size, tables, runs in groups:
        figures = found[f"batch {size}, tables {tables}"] = {}
        for run, own in measure(runs, options.work / f"gpu-{size}-{tables}", size, tables):
            figures[run], figures["ratios"] = own, ratios(figures | {run: own})
            failed += [] if own else [run]
            options.output.write_text(json.dumps(found, indent=1))
    # Only now, since asking JAX for its device takes most of the GPU's memory.
    options.output.write_text(text := json.dumps({"machine": results.hardware()} | found, indent=1))
    print(text)
    if failed:
        sys.exit(f"These runs failed, as printed above: {'; '.join(failed)}.")


if __name__ == "__main__":
    main()
