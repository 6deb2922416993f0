"""The loop of `examples/daily.py`, against a model that is fitted anew on all earlier days."""

import itertools

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import estimators as es
from examples import daily

DAYS = 10


def flown(folder):
    flights = pd.read_parquet(folder / "lake").dropna(subset="arr_delay")
    return flights.assign(late=flights.arr_delay > 15)


def refitted_auc(flights, day):
    before, unseen = flights[flights.day < day], flights[flights.day == day]
    keys = ["tailnum", "carrier", "origin", "dest", "hour"]
    model = make_pipeline(OneHotEncoder(handle_unknown="ignore"), LogisticRegression(max_iter=500))
    scores = model.fit(before[keys], before.late).decision_function(unseen[keys])
    return roc_auc_score(unseen.late, scores)


def test_a_day_at_a_time_is_as_good_as_fitting_anew_and_pushes_little(tmp_path):
    results = list(itertools.islice(daily.main(tmp_path), DAYS))

    flights = flown(tmp_path)
    unseen = flights[flights.day == DAYS + 1]
    refitted = [refitted_auc(flights, day) for day in range(2, DAYS + 2)]
    assert np.mean([own["metrics"]["auc"] for own in results]) > np.mean(refitted) - 0.01
    assert results[-1]["metrics"]["label/mean"] == pytest.approx(unseen.late.mean())

    counts = flights[flights.day <= DAYS].tailnum.value_counts()
    words = es.load(tmp_path / "model").get_vocabulary(daily.COLUMNS[0])
    assert set(counts.index[counts >= 2]) <= set(words)
    planes = pd.read_parquet(tmp_path / "lake").query(f"day == {DAYS + 1}").tailnum.dropna()
    assert results[-1]["drift"]["tailnum"]["unknown"] == pytest.approx(
        1 - planes.isin(words).mean()
    )

    assert max(own["bytes"] for own in results[1:]) < results[0]["bytes"] / 4
    # The last delta, which looks up each plane itself, gives the scores that were evaluated.
    exported = es.load(tmp_path / "exports")
    scores = [own["logits"][0] for own in exported.predict(unseen)]
    assert roc_auc_score(unseen.late, scores) == pytest.approx(
        results[-1]["metrics"]["auc"], abs=2e-3
    )
