"""The files in `configs/`, as they stand, each against its bar."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.impute import SimpleImputer
from sklearn.linear_model import RidgeCV
from sklearn.metrics import mean_squared_error, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import estimators as es

CONFIGS = Path(__file__).parents[2] / "configs"


@pytest.mark.parametrize("routing", ["host", "device"])
def test_flights_reach_an_auc_of_080(tmp_path, routing):
    experiment = es.from_config(CONFIGS / "flights.yaml", f"run.routing={routing}", tmp_path)

    assert experiment.run()["auc"] >= 0.80

    parts = [part for column in experiment.estimator.feature_columns for part in column.walk()]
    used = {key for part in parts for key in getattr(part, "keys", [getattr(part, "key", None)])}
    assert "carrier" in used
    assert not used & {"dep_time", "dep_delay", "arr_time", "air_time", "arr_delay"}


@pytest.mark.usefixtures("shared_data")
def test_adult_reaches_its_accuracy_and_auc(tmp_path):
    metrics = es.from_config(CONFIGS / "adult.yaml", model_dir=tmp_path).run()

    assert metrics["label/mean"] == pytest.approx(3846 / 16281)
    assert metrics["accuracy"] >= 0.855
    assert metrics["auc"] >= 0.91


def test_california_housing_is_a_fifth_below_ridge(shared_data, tmp_path):
    x = pd.get_dummies(pd.read_csv(shared_data / "california_housing" / "housing.csv.gz"))
    y, test = x.pop("median_house_value"), np.arange(len(x)) % 5 == 4
    ridge = make_pipeline(SimpleImputer(), StandardScaler(), RidgeCV()).fit(x[~test], y[~test])
    ridge_error = mean_squared_error(y[test], ridge.predict(x[test])) ** 0.5

    metrics = es.from_config(CONFIGS / "california_housing.yaml", model_dir=tmp_path).run()

    assert metrics["label/mean"] == pytest.approx(y[test].mean())
    assert metrics["average_loss"] ** 0.5 <= 0.8 * ridge_error


# The files hold the trips in different orders, and the Parquet one holds only 10,000 of them.
TRIP = ["trip_start_timestamp", "trip_seconds", "pickup_community_area", "dropoff_community_area"]
TAXI_FILES = ["data.csv.gz", "data.parquet", "data_tfrecord-*.gz"]


def _by_trip(model, source):
    data = es.Dataset(source, batch_size=4096)
    rows = pd.DataFrame(model.predict(data, "logits", keep=TRIP))
    rows[TRIP] = rows[TRIP].replace("", None).apply(pd.to_numeric).fillna(-1).astype(int)
    return rows.drop_duplicates(TRIP, keep=False).set_index(TRIP)["logits"].str[0]


@pytest.mark.parametrize("trained_on", TAXI_FILES)
def test_a_taxi_trip_gets_one_prediction_in_every_format(shared_data, tmp_path, trained_on):
    folder = shared_data / "chicago_taxi"
    overrides = [f"data.train={folder / trained_on}"]
    experiment = es.from_config(CONFIGS / "chicago_taxi.yaml", overrides, tmp_path)
    trips = pd.read_csv(folder / "data.csv.gz")
    by_payment = roc_auc_score(trips["tips"] > 0, trips["payment_type"] == "Credit Card")

    metrics = experiment.run()
    csv, parquet, records = (_by_trip(experiment.estimator, folder / name) for name in TAXI_FILES)

    assert metrics["auc"] > by_payment - 0.01
    for other, least in ((parquet, 9_900), (records, 14_900)):
        shared = csv.index.intersection(other.index)
        assert len(shared) > least
        np.testing.assert_allclose(other[shared], csv[shared], atol=1e-5)
