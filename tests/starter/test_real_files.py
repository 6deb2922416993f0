"""An untouched config on public data, beside scikit-learn's linear model."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from benchmarks import starter


@pytest.mark.parametrize("name", ["covertype", "california"])
def test_an_untouched_config_beats_the_linear_model(shared_data, name, monkeypatch):
    case = starter.CASES[name]
    # These train for long, so they are compiled as a user's would be, in a process of their own.
    monkeypatch.delenv("XLA_FLAGS")
    monkeypatch.setenv("JAX_NUMPY_RANK_PROMOTION", "raise")

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        ours = process.submit(starter.ours, case, shared_data).result()

    assert starter.beats(case, ours, starter.linear(case, shared_data))
