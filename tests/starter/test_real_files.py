"""An untouched config on public data, beside scikit-learn's linear model."""

import pytest

from benchmarks import starter


@pytest.mark.parametrize("name", ["covertype", "california"])
def test_an_untouched_config_beats_the_linear_model(shared_data, name):
    case = starter.CASES[name]

    assert starter.beats(case, starter.ours(case, shared_data), starter.linear(case, shared_data))
