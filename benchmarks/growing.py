"""Compares a growing vocabulary with the other ways to train on a second day.

`python -m benchmarks.growing accuracy FOLDER` gives the AUC of each on MovieLens.
`python -m benchmarks.growing speed [ROWS]` times a day of the click log, growing and frozen.
"""

import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path

import optax
import pandas as pd
import pyarrow.parquet

import estimators as es
from benchmarks import clicklog, spec
from estimators import feature_column as fc

KEYS = ("userId", "movieId")
DAYS, BATCH_SIZE = 4, 1024


def two_days(folder):
    """Cuts the ratings in half by time, and holds out every fifth row of the second half."""
    ratings = pd.read_csv(Path(folder) / "ratings.csv.gz").sort_values("timestamp", kind="stable")
    ratings["liked"] = (ratings["rating"] >= 4).astype(int)
    first, second = ratings[: len(ratings) // 2], ratings[len(ratings) // 2 :]
    held_out = second[4::5]
    return first, second.drop(held_out.index), held_out


def accuracy(folder, seed=0):
    """Returns the AUC on the second day's held-out rows, for each way to get there."""
    first, second, held_out = two_days(folder)

    def model(ids, **options):
        return es.DNNLinearCombinedClassifier(
            linear_feature_columns=ids,
            linear_optimizer=optax.adagrad(1.0),
            dnn_feature_columns=[fc.embedding_column(own, 8) for own in ids],
            dnn_optimizer=optax.adagrad(0.1),
            dnn_hidden_units=[16],
            config=es.RunConfig(seed=seed),
            **options,
        )

    def learned(**options):
        return [fc.categorical_column_with_vocabulary(k, dtype="int64", **options) for k in KEYS]

    def data(frame):
        return es.Dataset(frame, "liked", batch_size=256, epochs=3, shuffle=True, seed=seed)

    def listed(frame):
        words = {key: frame[key].unique().tolist() for key in KEYS}
        return [
            fc.categorical_column_with_vocabulary_list(key, words[key], num_oov_buckets=1)
            for key in KEYS
        ]

    with tempfile.TemporaryDirectory() as saved, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* unknown to its frozen vocabulary")
        frozen = model(learned(), model_dir=saved).train(data(first))
        start = es.WarmStartSettings(frozen.latest_checkpoint(), include_slots=True)
        models = {
            "merged by hand": model(listed(pd.concat([first, second])), warm_start_from=start),
            "growing": model(learned(grow=True)).train(data(first)),
            "starting over": model(learned()),
            "frozen": frozen,
        }
        return {
            name: own.train(data(second)).evaluate(data(held_out))["auc"]
            for name, own in models.items()
        }


class Clock(es.Hook):
    def begin(self, run):
        self.began = time.perf_counter()

    def end(self, run):
        assert run.loss > 0
        self.seconds = time.perf_counter() - self.began


def speed(rows, grown_fields):
    """Returns the speed of growing as a share of frozen: in whole calls, and in their steps."""

    def model(grow):
        ids = [
            fc.categorical_column_with_vocabulary(key, spec.BUCKETS, min_count=2, grow=grow)
            for key in spec.WORDS[:grown_fields]
        ]
        hashed = spec.WORDS[grown_fields:]
        ids += [fc.categorical_column_with_hash_bucket(key, spec.BUCKETS) for key in hashed]
        columns = [fc.embedding_column(own, spec.DIMENSION) for own in ids]
        columns += map(fc.numeric_column, spec.NUMBERS)
        return es.DNNClassifier(spec.HIDDEN, columns, optimizer=optax.adagrad(spec.RATE))

    def timed(model, path):
        start, processor, clock = time.perf_counter(), time.process_time(), Clock()
        model.train(es.Dataset(path, "label", batch_size=BATCH_SIZE), [clock])
        return {
            "whole call": time.perf_counter() - start,
            "whole call, by processor time": time.process_time() - processor,
            "steps alone": clock.seconds,
        }

    frozen, growing, ratios = model(False), model(True), []
    with tempfile.TemporaryDirectory() as folder:
        for day in range(DAYS):
            path = Path(folder) / f"{day}.parquet"
            pyarrow.parquet.write_table(clicklog.generate(rows, day), path, row_group_size=65_536)
            base, own = timed(frozen, path), timed(growing, path)
            ratios.append({name: base[name] / own[name] for name in base})
    # The first day compiles, and reads the data twice for both.
    return {name: statistics.median(day[name] for day in ratios[1:]) for name in ratios[0]}


def main(what, argument=None):
    if what == "accuracy":
        runs = [accuracy(argument, seed) for seed in range(3)]
        for name in runs[0]:
            print(f"{name}: AUC", ", ".join(f"{run[name]:.4f}" for run in runs))
        return
    for fields in (2, len(spec.WORDS)):
        for name, ratio in speed(int(argument or 409_600), fields).items():
            print(f"{fields} growing fields, {name}: {ratio:.2f} of the frozen speed")


if __name__ == "__main__":
    main(*sys.argv[1:])
