"""An untouched config on public data, beside scikit-learn's gradient boosting."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pandas as pd
from sklearn import ensemble, metrics

from benchmarks import starter


def test_an_untouched_config_beats_gradient_boosting_on_houses(shared_data, monkeypatch):
    table = starter.TABLES["california"]
    frame = table.read(shared_data, 0)[:8000]
    x = pd.get_dummies(frame.drop(columns=table.label))
    y = starter.labels_of(table, frame)
    test = starter.is_test(frame)
    boosting = ensemble.HistGradientBoostingRegressor(random_state=0).fit(x[~test], y[~test])
    # This trains for long, so it is compiled as a user's would be, in a process of its own.
    monkeypatch.delenv("XLA_FLAGS")
    monkeypatch.setenv("JAX_NUMPY_RANK_PROMOTION", "raise")

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        ours = process.submit(starter.ours, table, frame, 0).result()

    theirs = boosting.predict(x[test])
    assert metrics.mean_squared_error(y[test], ours) < metrics.mean_squared_error(y[test], theirs)
