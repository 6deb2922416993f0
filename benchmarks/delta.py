"""Pushes a model to a server in full and as a delta, after training changed 1% of its table.

Run `python -m benchmarks.delta [GIGABYTES]` on the disk to measure. A push is timed from the call
to `export` until the server answers with that version, without the wait for its next poll.
"""

import contextlib
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

import estimators as es
from estimators import feature_column as fc
from estimators.serving.protocol import parse
from estimators.serving.watcher import Watcher

WIDTH, CHANGED, ROUNDS = 32, 0.01, 3


def processor_seconds():
    used = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(own.ru_utime + own.ru_stime for own in used)


def timed(function, *arguments, **options):
    """Returns the seconds on the clock, and those of the processor."""
    start = np.array([time.perf_counter(), processor_seconds()])
    function(*arguments, **options)
    return np.array([time.perf_counter(), processor_seconds()]) - start


def answer(watcher):
    servable = watcher.current
    return servable.answer([parse(b'{"instances": [7]}', "predict", servable.required)])[0]


@contextlib.contextmanager
def asking(watcher, waits):
    """Sends a request every 5 ms, and notes how long each took."""
    done = threading.Event()

    def ask():
        while not done.wait(0.005):
            waits.append(timed(answer, watcher)[0])

    thread = threading.Thread(target=ask)
    thread.start()
    yield
    done.set()
    thread.join()


def by_load(model_dir, path, delta):
    es.load(model_dir).export(path, delta=delta)


def by_command(model_dir, path, delta):
    """Does the same in a new process, whose start is part of the time."""
    arguments = ["export", model_dir, path, *["--delta"] * delta]
    subprocess.run(
        [sys.executable, "-m", "estimators", *arguments], check=True, stdout=subprocess.DEVNULL
    )


def size_of(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def main(gigabytes="2"):
    rows = int(float(gigabytes) * 1e9) // (4 * WIDTH)
    random = np.random.default_rng(0)
    column = fc.embedding_column(fc.categorical_column_with_identity("id", rows), WIDTH)
    times = {name: [] for name in ("written", "live", "from a checkpoint", "by the command")}
    waits = []
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        folder = Path(scratch).absolute()
        config = es.RunConfig(keep_checkpoint_max=1)
        model = es.DNNClassifier([64], [column], folder / "model", optimizer="SGD", config=config)

        def train():
            ids = random.choice(rows, int(CHANGED * rows), replace=False)
            model.train(es.Dataset({"id": ids, "y": ids % 2}, label="y", batch_size=4096))

        train()
        for name in ("delta", "full"):
            model.export(folder / name)
        delta, full = (Watcher(folder / name, 1) for name in ("delta", "full"))
        for version in map(str, range(2, ROUNDS + 2)):
            train()
            for name, export in [("from a checkpoint", by_load), ("by the command", by_command)]:
                copy = shutil.copytree(folder / "delta", folder / "copy", copy_function=os.link)
                times[name].append(
                    [timed(export, model.model_dir, copy, own) for own in (True, False)]
                )
                shutil.rmtree(copy)
            written = (
                timed(model.export, folder / "delta", delta=True),
                timed(model.export, folder / "full"),
            )
            with asking(delta, waits):
                applied = timed(delta.refresh)
            times["live"].append((written[0] + applied, written[1] + timed(full.refresh)))
            times["written"].append(written)
            assert delta.current.number == full.current.number == int(version)
            assert answer(delta)["logits"] == answer(full)["logits"]
            sizes = [size_of(folder / name / version) / 1e6 for name in ("delta", "full")]
            shutil.rmtree(folder / "full" / str(int(version) - 1))
    print(f"size: {sizes[0]:,.1f} MB beside {sizes[1]:,.0f} MB")
    for name, pairs in times.items():
        clock, processor = np.median([own / other for own, other in pairs], axis=0)
        each = ", ".join(f"{own[0]:.2f} s beside {other[0]:.2f} s" for own, other in pairs)
        print(f"{name}: {clock:.3f} of a full export, {processor:.3f} by processor time ({each})")
    usual, longest = (1000 * of(waits) for of in (statistics.median, max))
    print(f"requests while a delta is applied: {usual:.1f} ms as a rule, {longest:.0f} ms at most")


if __name__ == "__main__":
    main(*sys.argv[1:])
