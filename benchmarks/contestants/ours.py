"""Our cases. Each runs in a process of its own, as the peers' do."""

import json
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import spec
from benchmarks.spec import BAGS, BUCKETS, CROSSES, DIMENSION, HIDDEN, NUMBERS, RATE, WORDS

_FLOORS = ("floor", "floor with input gradient")
_STEPS = {
    "floor": ("floor", {}),
    "floor with input gradient": ("floor", {"input_gradient": True}),
    "plain dense": ("plain_dense", {}),
    "step": ("ours", {}),
    "step, bfloat16": ("ours", {"precision": "bfloat16"}),
    "device step": ("ours", {"routing": "device"}),
    "device step, bfloat16": ("ours", {"routing": "device", "precision": "bfloat16"}),
    "device step, deterministic": ("ours", {"routing": "device", "deterministic": True}),
    "step, 10x buckets": ("ours", {"buckets": 10 * BUCKETS}),
    "step, Adam": ("ours", {"optimizer": "adam"}),
    "step, Adam, 10x buckets": ("ours", {"optimizer": "adam", "buckets": 10 * BUCKETS}),
    "step, 10x columns": ("ours", {"words": [f"C{i}" for i in range(10 * len(WORDS))]}),
}


def _contestant(name, size):
    from benchmarks import steps

    maker, options = _STEPS[name]
    return getattr(steps, maker)(size, **options)


def _step(name, *rivals):
    """Takes short turns with the rivals, since a shared machine's speed drifts within seconds."""

    def case(folder, size):
        from benchmarks import steps

        contestants = {own: _contestant(own, size) for own in (name, *rivals)}
        speeds = steps.race(contestants, *((16, 0.15) if rivals else (2, 1.0)))
        own, *others = map(statistics.mean, speeds.values())
        beside = {f"ours: {rival}": speed for rival, speed in zip(rivals, others, strict=True)}
        compiling = contestants[name].compile_seconds
        return {"speed": own, "beside": beside, "compile_seconds": compiling}

    return case


def _between_floors(path, **options):
    """Trains on a file, and times the floors just before and just after."""

    def case(folder, size):
        from benchmarks import steps

        floors = {f"ours: {name}": _contestant(name, size) for name in _FLOORS}
        speeds = {name: [] for name in floors}

        def time_floors():
            for name, own in steps.race(floors, 4, 0.25).items():
                speeds[name] += own

        figures = train(deep(), folder / path, size, around=time_floors, **options)
        return figures | {"beside": {name: statistics.mean(own) for name, own in speeds.items()}}

    return case


def deep(model_dir=None, words=WORDS, **config):
    import optax

    import estimators as es
    from benchmarks import steps

    options = {"optimizer": optax.adagrad(RATE), "config": es.RunConfig(**config)}
    return es.DNNClassifier(HIDDEN, steps.columns(words), model_dir, **options)


def train(model, path, size, epochs=1, share=1, around=lambda: None, **options):
    import estimators as es

    windows = [spec.Window(spec.steps_per_epoch(size) // share, size, e) for e in range(epochs)]

    class Timer(es.Hook):
        def begin(self, run):
            around()

        def end(self, run):
            around()

        def after_step(self, run):
            for window in windows:
                window.after_step(run.step - run.first_step, lambda: run.loss)

    model.train(es.Dataset(path, "label", batch_size=size, epochs=epochs, **options), [Timer()])
    return {"speed": windows[-1].speed}


def _held_out(model, folder):
    import estimators as es

    test = es.Dataset(folder / "test.csv", "label", batch_size=1024)
    return {"loss": model.evaluate(test)["average_loss"]}


def _memory(path, **options):
    """Trains, saves and evaluates, so that its peak memory covers all three."""

    def case(folder, size):
        shutil.rmtree(folder / "ours", ignore_errors=True)
        model = deep(folder / "ours")
        return train(model, folder / path, size, **options) | _held_out(model, folder)

    return case


def _on_device(form, seconds=5):
    """Trains for an epoch with ids routed on the device, and then times it on a longer input.

    An accelerator would finish one file before the threads that read ahead had settled.
    """

    def case(folder, size):
        import estimators as es

        class Timer(es.Hook):
            first = None

            def after_step(self, run):
                if run.step == run.first_step + 40:
                    self.first = (run.loss, run.examples, time.perf_counter())
                elif self.first and time.perf_counter() > self.first[2] + seconds:
                    run.request_stop()

            def end(self, run):
                last = (run.loss, run.examples, time.perf_counter())
                self.speed = (last[1] - self.first[1]) / (last[2] - self.first[2])

        model, path, timer = deep(routing="device"), folder / f"train.{form}", Timer()
        figures = _held_out(model.train(es.Dataset(path, "label", batch_size=size)), folder)
        with tempfile.TemporaryDirectory() as copies:
            for number in range(32):
                Path(copies, f"{number}.{form}").symlink_to(path.resolve())
            model.train(es.Dataset(copies, "label", batch_size=size), [timer])
        return figures | {"speed": timer.speed}

    return case


def wide_and_deep(folder, size):
    import optax

    import estimators as es
    from benchmarks import steps
    from estimators import feature_column as fc

    model = es.DNNLinearCombinedClassifier(
        linear_feature_columns=[fc.crossed_column(keys, BUCKETS) for keys in CROSSES],
        linear_optimizer=es.optimizers.ftrl(RATE),
        dnn_feature_columns=steps.columns(),
        dnn_optimizer=optax.adagrad(RATE),
        dnn_hidden_units=HIDDEN,
    )
    return train(model, folder / "train.csv", size) | _held_out(model, folder)


def bags(folder, size):
    separators = dict.fromkeys(BAGS, "|")
    return train(deep(words=BAGS), folder / "bags.csv", size, share=2, separators=separators)


def _command(*arguments):
    from estimators.cli import main

    sys.argv = ["estimators", *map(str, arguments)]
    try:
        main()
    except SystemExit as stop:
        if stop.code:
            raise


def start(folder, size):
    from estimators.training.hooks import LoggingHook

    hashed = {"type": "hash_bucket", "hash_bucket_size": BUCKETS}
    config = {
        "data": {"train": "train.csv", "label": "label", "batch_size": size},
        "columns": {
            "words": {
                "for_each": WORDS,
                "type": "embedding",
                "categorical_column": hashed,
                "dimension": DIMENSION,
            },
            "numbers": {"for_each": NUMBERS, "type": "numeric"},
        },
        "model": {
            "type": "DNNClassifier",
            "hidden_units": HIDDEN,
            "optimizer": {"type": "adagrad", "learning_rate": RATE},
        },
    }
    (folder / "start.yaml").write_text(json.dumps(config))
    LoggingHook.after_step = lambda _, run: (run.loss, spec.report_first_step())
    _command("train", folder / "start.yaml", "--model-dir", folder / "start")


def predict_file(folder, size):
    paths = (folder / "ours", folder / "long.csv", "-o", folder / "predicted.csv")
    _command("predict", *paths, "--only", "logistic")
    return {}


def predict_row(folder, size):
    import estimators as es

    model = es.load(folder / "ours")
    row = {key: ["0badcafe"] for key in WORDS} | {key: [0.5] for key in NUMBERS}
    return {"seconds": spec.median_seconds(lambda: next(model.predict(row)))}


def help_(folder, size):
    _command("--help")
    return {}


CASES = {
    "floor": _step("floor"),
    "step": _step("step", *_FLOORS),
    "plain dense": _step("plain dense"),
    "step, bfloat16": _step("step, bfloat16", "step"),
    "device step": _step("device step", "floor"),
    "device step, bfloat16": _step("device step, bfloat16", "device step"),
    "device step, deterministic": _step("device step, deterministic", "device step"),
    "step, 10x buckets": _step("step, 10x buckets", "step"),
    "step, Adam, 10x buckets": _step("step, Adam, 10x buckets", "step, Adam"),
    "step, 10x columns": _step("step, 10x columns", "step"),
    "memory, two epochs": _memory("train.csv", epochs=2, shuffle=True),
    "memory, parquet": _memory("train.parquet"),
    "memory": _memory("train.csv"),
    "csv": _between_floors("train.csv"),
    "csv, later epoch": _between_floors("train.csv", epochs=2, shuffle=True),
    "parquet": _between_floors("train.parquet"),
    "device csv": _on_device("csv"),
    "device parquet": _on_device("parquet"),
    "tfrecord": lambda folder, size: train(deep(), folder / "train.tfrecord", size),
    "wide and deep": wide_and_deep,
    "bags": bags,
    "start": start,
    "help": help_,
    "predict file": predict_file,
    "predict row": predict_row,
}

if __name__ == "__main__":
    spec.serve(CASES)
