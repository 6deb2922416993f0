"""This checkout's speed on the CPU, beside that of an earlier commit.

Run `python -m benchmarks.regression COMMIT`. The two take short turns, each in a process of its
own, since a shared machine's speed drifts within seconds.
"""

import argparse
import contextlib
import io
import statistics
import subprocess
import sys
import tarfile
from pathlib import Path

from benchmarks import spec

ROOT, SIZE = Path(__file__).parents[1], 1024
TURNS = {"step": 40, "csv": 5, "parquet": 5, "cached": 5}
PAIRS = 5
"""Where a process's tables land in memory changes its speed, so several pairs are started."""


def take_turns(case, path):
    """Answers each line of input with a speed."""
    from benchmarks import steps
    from benchmarks.contestants import ours

    contestant = steps.ours(SIZE) if case == "step" else ours.deep()
    for _ in sys.stdin:
        if case == "step":
            speed = contestant.speed(0.15)
        else:
            options = {"epochs": 2, "shuffle": True} if case == "cached" else {"cache_bytes": 0}
            speed = ours.train(contestant, Path(path), SIZE, **options)["speed"]
        print(speed, flush=True)


def race(case, path, sources):
    """Returns, for each turn, the speed of the first source over that of the second."""
    with contextlib.ExitStack() as stack:
        workers = []
        for source in sources:
            program = f"import sys; sys.path[:0] = {[str(source), str(ROOT)]}; "
            program += "from benchmarks import regression; regression.take_turns(*sys.argv[1:])"
            command = [sys.executable, "-c", program, case, path]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            workers.append(stack.enter_context(subprocess.Popen(command, **pipes)))

        def speed(worker):
            print(file=worker.stdin, flush=True)
            return float(worker.stdout.readline())

        for worker in workers * 2:  # These turns compile.
            speed(worker)
        return [speed(workers[0]) / speed(workers[1]) for _ in range(TURNS[case])]


def main():
    from benchmarks import clicklog

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--work", type=Path, default=Path(".benchmarks"), help="for code and data")
    parser.add_argument("--cases", nargs="+", default=list(TURNS), choices=TURNS)
    options = parser.parse_args()
    earlier = options.work.resolve() / f"commit-{options.commit}"
    archive = subprocess.check_output(["git", "archive", options.commit, "estimators"], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(earlier, filter="data")
    for case in options.cases:
        rows = spec.steps_per_epoch(SIZE) * SIZE
        path = clicklog.table_file(options.work, rows, "parquet" if case == "parquet" else "csv")
        ratios = [ratio for _ in range(PAIRS) for ratio in race(case, path, [ROOT, earlier])]
        low, median, high = statistics.quantiles(ratios)
        print(
            f"{case}: {median:.3f} times as fast (quartiles {low:.3f} and {high:.3f})", flush=True
        )


if __name__ == "__main__":
    main()
