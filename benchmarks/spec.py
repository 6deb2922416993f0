"""The model and the measuring that every contestant shares. It needs only Python."""

import json
import os
import resource
import sys
import time
from pathlib import Path

WORDS = [f"C{i}" for i in range(1, 27)]
NUMBERS = [f"I{i}" for i in range(1, 14)]
CROSSES = [(WORDS[i], WORDS[i + 10]) for i in range(10)]
BAGS = [f"B{i}" for i in range(1, 5)]
BUCKETS, DIMENSION = map(int, os.environ.get("BENCHMARK_TABLES", "100000x16").split("x"))
HIDDEN, RATE = (256, 128, 64), 0.05
WIDTH = len(WORDS) * DIMENSION + len(NUMBERS)
LONG = 4
"""How many times the file to predict over repeats the training rows."""


def steps_per_epoch(size):
    return max(409_600 // size, 40)


class Window:
    """Times the middle of an epoch: after compiling, and before reading ahead reaches the end."""

    def __init__(self, steps, size, epoch=0):
        self._first, self._last = epoch * steps + steps // 10, epoch * steps + steps * 8 // 10
        self._size, self._times = size, []

    def after_step(self, step, wait=lambda: None):
        if step in (self._first, self._last):
            wait()
            self._times.append(time.perf_counter())

    @property
    def speed(self):
        start, stop = self._times
        return (self._last - self._first) * self._size / (stop - start)


def report_first_step():
    """Prints the time since the command was given, and leaves at once."""
    print(json.dumps({"seconds": time.time() - float(os.environ["STARTED"])}), flush=True)
    os._exit(0)


def examples_per_second(step, batches, wait, size, seconds=2.0):
    """Runs `step` over the batches again and again. `wait` blocks on what it returned."""
    start, steps, between_waits = time.perf_counter(), 0, max(20_480 // size, 4)
    while time.perf_counter() - start < seconds:
        for batch in batches[steps % len(batches) :][:between_waits]:
            result, steps = step(batch), steps + 1
        wait(result)
    return steps * size / (time.perf_counter() - start)


def median_seconds(function, times=300):
    durations = []
    for _ in range(times):
        start = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start)
    return sorted(durations)[times // 2]


def peak_megabytes():
    # On Linux, `ru_maxrss` starts at the parent's peak.
    status = Path("/proc/self/status")
    if status.exists():
        return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def serve(cases):
    """Runs the case that the command line names, on a data folder and a batch size."""
    case, folder, size = sys.argv[1:]
    figures = cases[case](Path(folder), int(size))
    print(json.dumps(figures | {"peak_mb": peak_megabytes()}))
