"""The host's work to feed an accelerator, beside Arrow only reading the same file.

Run `python -m benchmarks.input`. It runs no step, so it needs no accelerator. With `--serial` it
also measures the share of the work that only one thread can do, on Linux with `py-spy`.
"""

import argparse
import collections
import os
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from unittest import mock

import pyarrow.csv
import pyarrow.parquet

import estimators as es
from benchmarks import clicklog, steps
from benchmarks.spec import HIDDEN, WORDS
from estimators.data import Pass, as_input
from estimators.estimator import manager_of

ROWS = 2**20


def arrow_parquet(path):
    with pyarrow.parquet.ParquetFile(path, read_dictionary=WORDS) as file:
        collections.deque(file.iter_batches(use_threads=False), maxlen=0)


def arrow_csv(path):
    options = pyarrow.csv.ReadOptions(use_threads=False)
    collections.deque(pyarrow.csv.open_csv(path, options), maxlen=0)


ARROW = {"parquet": arrow_parquet, "csv": arrow_csv}


def feeder(path, size, shuffle):
    """Returns a function that takes an epoch's batches as a train loop does, and drops them."""
    model = es.DNNClassifier(HIDDEN, steps.columns(), config=es.RunConfig(routing="device"))
    first = clicklog.generate(8)
    with manager_of(model.train((first, first["label"]))).opened(es.ModeKeys.TRAIN) as loaded:
        feeder = loaded.feeder

    def feed():
        data = es.Dataset(path, "label", batch_size=size, shuffle=shuffle, cache_bytes=0)
        encoded = loaded.encoded(as_input(data), labelled=True)
        batches = feeder.for_training(encoded, Pass(training=True), None)
        assert sum(fed.batch.size for fed in batches) == ROWS

    feed()
    return feed


def milliseconds(function, *arguments):
    """Returns the processor time of all threads, for each 1,024 rows."""
    start = time.process_time()
    function(*arguments)
    return (time.process_time() - start) * 1000 * 1024 / ROWS


def serial_shares(feed, seconds=20, rate=400):
    """Returns two shares of the processor time, neither of which more cores can divide.

    The first is that of the loop's thread and of the one that plans the reads. The second is the
    time for which the other threads hold Python's lock. The feed runs on one core, without
    preemption on waking, and py-spy samples the lock from another core.
    """
    cores, planning, run = sorted(os.sched_getaffinity(0)), [], threading.Thread.run

    def timed(thread):
        run(thread)
        planning.append(time.thread_time() if thread.name == "estimators-input" else 0)

    with tempfile.NamedTemporaryFile("r") as samples, mock.patch("threading.Thread.run", timed):
        command = [Path(sys.executable).with_name("py-spy"), "record", "--gil", "--threads"]
        command += ["--nonblocking", "-r", rate, "-d", seconds, "-f", "raw", "-o", samples.name]
        os.sched_setaffinity(0, cores[1:])
        spy = subprocess.Popen([*map(str, command), "-p", str(os.getpid())], stdout=subprocess.PIPE)
        os.sched_setaffinity(0, cores[:1])
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        wall, total, loop = time.perf_counter(), time.process_time(), time.thread_time()
        while spy.poll() is None:
            feed()
        wall, total = time.perf_counter() - wall, time.process_time() - total
        loop = time.thread_time() - loop
        os.sched_setaffinity(0, cores)
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
        stacks = [line.rpartition(" ") for line in samples]
    held = sum(int(count) for stack, _, count in stacks if "concurrent/futures/thread.py" in stack)
    # A sample that was taken while the stack changed is lost, but that thread held the lock.
    lost = int(re.search(rb"Errors: (\d+)", spy.stdout.read())[1])
    return (loop + sum(planning)) / total, (held + lost) / (rate * seconds) * wall / total


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path(".benchmarks"), help="for the data")
    parser.add_argument("--batch-size", type=int, default=8192, help="by default 8192")
    parser.add_argument("--rounds", type=int, default=7, help="by default 7")
    parser.add_argument("--formats", nargs="+", default=list(ARROW), choices=ARROW)
    parser.add_argument("--shuffle", action="store_true")
    parser.add_argument("--serial", action="store_true")
    options = parser.parse_args()
    for form in options.formats:
        arrow = ARROW[form]
        path = clicklog.table_file(options.work, ROWS, form)
        feed = feeder(path, options.batch_size, options.shuffle)
        rounds = [(milliseconds(feed), milliseconds(arrow, path)) for _ in range(options.rounds)]
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        ratios = sorted(a / b for a, b in rounds)
        print(
            f"{form}: {ours:.2f} ms for 1,024 rows, and Arrow {theirs:.2f}: "
            f"{statistics.median(ratios):.2f} times ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        )
        if options.serial:
            single, locked = serial_shares(feed)
            print(
                f"{form}: {single:.1%} is on single threads, and {locked:.1%} holds Python's lock"
            )


if __name__ == "__main__":
    main()
