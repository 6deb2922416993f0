"""Runs us, TensorFlow and PyTorch on one click log, interleaved, and prints ratios.

Run `python -m benchmarks.compare`. It builds each peer's environment under `--work`, from Python
3.11, which TensorFlow 2.15 needs.
"""

import argparse
import itertools
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import clicklog, results, spec
from benchmarks.contestants.ours import CASES

INSTALLS = {
    "tf_estimator": [["tensorflow-cpu==2.15.1"]],
    "pytorch": [["torch==2.13.0", "numpy"], ["--no-deps", "fbgemm-gpu-cpu==1.8.0"]],
}
# Each of a peer's cases runs straight after the one of ours that it is compared with.
RIVALS = {
    "step": [("pytorch", "EmbeddingBag"), ("pytorch", "FBGEMM")],
    "csv, later epoch": [("tf_estimator", "cached")],
    **{
        case: [("tf_estimator", case)]
        for case in (
            "csv",
            "tfrecord",
            "wide and deep",
            "bags",
            "start",
            "predict file",
            "predict row",
        )
    },
}
# The case that leaves each contestant's model for the `predict` cases.
TRAINS = {"ours": "memory", "tf_estimator": "csv"}


def environment(name, work, base_python):
    """Returns the interpreter of a contestant, after building its environment if need be."""
    if name == "ours":
        return sys.executable
    python, done = work / name / "bin" / "python", work / name / "installed"
    if not done.exists():
        print(f"Installing {name} in {work / name}.", file=sys.stderr)
        subprocess.run([base_python, "-m", "venv", work / name], check=True)
        for packages in INSTALLS[name]:
            subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
        done.touch()
    return python


def measure(python, name, case, folder, size):
    shutil.rmtree(folder / "start", ignore_errors=True)  # Not on the next contestant's clock.
    settings = {"STARTED": str(time.time()), "TF_CPP_MIN_LOG_LEVEL": "3"}
    command = [python, "-m", f"benchmarks.contestants.{name}", case, folder, str(size)]
    start = time.perf_counter()
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    if done.returncode:
        print(f"{name}, {case} failed:\n{done.stderr[-2000:]}", file=sys.stderr)
        return None
    figures = {"seconds": time.perf_counter() - start} | json.loads(done.stdout.splitlines()[-1])
    print(f"{name}, {case}: {figures}", file=sys.stderr, flush=True)
    return figures


def needed_first(runs):
    """Returns the trainings whose models the `predict` runs need, unless a run before has them."""
    earlier = list(itertools.takewhile(lambda run: not run[1].startswith("predict"), runs))
    needed = {(name, TRAINS[name]) for name, case in runs if case.startswith("predict")}
    return sorted(needed - set(earlier))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--work", type=Path, default=Path(".benchmarks"), help="for environments and data"
    )
    parser.add_argument("--python", default="python3.11", help="builds the peers' environments")
    parser.add_argument("--rounds", type=int, default=3, help="of every case; by default 3")
    parser.add_argument("--batch-size", type=int, default=1024, help="by default 1024")
    parser.add_argument(
        "--peers", nargs="*", default=list(INSTALLS), choices=INSTALLS, help="given alone, none"
    )
    listed = "; ".join(CASES)
    parser.add_argument(
        "--cases", nargs="*", default=list(CASES), choices=CASES, metavar="CASE", help=listed
    )
    options = parser.parse_args()

    size, work = options.batch_size, options.work.resolve()
    folder = work / f"data-{size}"
    pythons = {name: environment(name, work, options.python) for name in ["ours", *options.peers]}
    if not (folder / "bags.csv").exists():
        print(f"Writing the data for all cases, a gigabyte or more, in {folder}.", file=sys.stderr)
        clicklog.write(folder, spec.steps_per_epoch(size) * size)
    if "tf_estimator" in pythons and not (folder / "train.tfrecord").exists():
        measure(pythons["tf_estimator"], "tf_estimator", "write tfrecord", folder, size)
    cases = [c for c in options.cases if c != "tfrecord" or (folder / "train.tfrecord").exists()]
    if cases != options.cases:
        print("The tfrecord case is left out: TensorFlow writes its file.", file=sys.stderr)
    if "start" in cases:
        print("This first start fills the caches, and does not count.", file=sys.stderr)
        measure(sys.executable, "ours", "start", folder, size)

    runs = [run for case in cases for run in [("ours", case), *RIVALS.get(case, [])]]
    runs, rounds = [(name, case) for name, case in runs if name in pythons], []
    for name, case in needed_first(runs):
        print(f"This trains a model for {name} to predict with.", file=sys.stderr)
        measure(pythons[name], name, case, folder, size)
    for _ in range(options.rounds):
        rounds.append(
            {f"{n}: {case}": measure(pythons[n], n, case, folder, size) for n, case in runs}
        )
        (work / "results.json").write_text(json.dumps(rounds, indent=1))
    print(results.report(rounds, size))
    if failed := {run for own in rounds for run, figures in own.items() if figures is None}:
        sys.exit(f"These runs failed, as printed above: {'; '.join(sorted(failed))}.")


if __name__ == "__main__":
    main()
