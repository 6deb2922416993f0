import pickle
import re

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.compose import make_column_transformer
from sklearn.metrics import r2_score
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import estimator_checks_generator

import estimators as es
from estimators.sklearn import Classifier, Regressor

SMALL = {"hidden_units": [16], "settings": {"model.members": 2, "train.max_steps": 100}}
# These compile no model. `benchmarks/sklearn_checks.py` runs the others too.
QUICK = re.compile(
    "clone|tags|repr|_init|params_inv|default_con|unfitted|complex|empty|sparse|one_label|no_nan"
    "|regression_target|1sample|fit1d|y_none"
)
CHECKS = [
    pytest.param(estimator, check, id=f"{type(model).__name__}-{check.func.__name__}")
    for model in (Classifier(**SMALL), Regressor(**SMALL))
    for estimator, check in estimator_checks_generator(model)
    if QUICK.search(check.func.__name__)
]


@pytest.mark.parametrize(("estimator", "check"), CHECKS)
def test_scikit_learns_quick_checks(estimator, check):
    check(estimator)


@pytest.fixture(scope="module")
def shops():
    """Each field has a part in the score. Neighbouring codes have opposite effects."""
    random, size = np.random.default_rng(0), 600
    code, zone = random.integers(12, size=size), random.integers(10, size=size)
    frame = pd.DataFrame(
        {
            "price": np.where(random.random(size) < 0.1, np.nan, random.normal(size=size)),
            "code": pd.Categorical(code),
            "zone": [str(100 + i) for i in zone],
            "label": random.choice(["NA", "south", None], size),
            "band": pd.cut(random.random(size), [0, 0.5, 1]),
            "open": pd.array(random.choice([True, False, None], size), "boolean"),
        }
    )
    score = frame.price.fillna(0) + code % 2 * 2 + zone % 2 * 2 + (frame.label == "NA")
    return frame, score + frame.band.cat.codes


def test_a_regressor_learns_from_text_categories_and_blanks(shops):
    frame, score = shops

    model = Regressor(hidden_units=[32], settings={"model.members": 2}).fit(
        frame[:500], score[:500]
    )

    predictions = model.predict(frame[500:])
    assert r2_score(score[500:], predictions) > 0.9
    numbers = {
        f.key for own in model.model_.feature_columns for f in own.fields if f.kind == "float"
    }
    assert "price" in numbers
    assert not numbers & {"code", "zone"}
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(model)).predict(frame[500:]), predictions
    )
    named, blank = model.predict(frame.iloc[[0, 0]].assign(label=["NA", None]))
    assert named - blank == pytest.approx(1, abs=0.5)
    unseen = frame[:2].assign(code=pd.Categorical([99, None]), label=["west", None])
    assert np.isfinite(model.predict(unseen)).all()


def test_a_classifier_works_in_a_pipeline_under_cross_validation(shops):
    frame, score = shops
    scaling = make_column_transformer((StandardScaler(), ["price"]), remainder="passthrough")
    pipeline = make_pipeline(scaling.set_output(transform="pandas"), Classifier(**SMALL))

    labels = np.where(score > 3, "high", "low")
    scores = cross_val_score(pipeline, frame, labels, cv=2, scoring="roc_auc", error_score="raise")

    assert scores.min() > 0.85


def test_a_grid_search_in_two_processes_finds_the_rate_that_learns(shops):
    frame, score = shops
    grid = {"learning_rate": np.array([1e-6, 0.02])}

    search = GridSearchCV(Classifier(**SMALL), grid, scoring="roc_auc", cv=2, n_jobs=2, refit=False)
    search.fit(frame, score > 3)

    assert search.best_params_ == {"learning_rate": 0.02}
    assert search.best_score_ > 0.85 > search.cv_results_["mean_test_score"][0]


@pytest.mark.filterwarnings("ignore:.* the label away")
def test_fit_trains_the_config_that_it_shows_on_all_the_rows(tmp_path):
    x = np.arange(60)
    model = Regressor(**SMALL).fit(x[:, None], x**2)

    (tmp_path / "config.yaml").write_text(model.config_)
    pl.DataFrame({"x0": x, "label": x**2.0}).write_parquet(tmp_path / "data.parquet")
    experiment = es.from_config(tmp_path / "config.yaml")
    experiment.run()

    again = [own["predictions"][0] for own in experiment.estimator.predict({"x0": x})]
    np.testing.assert_allclose(model.predict(x[:, None]), again, atol=0.01)
    assert experiment.eval_data is None


def test_a_mistaken_argument_is_named(shops):
    with pytest.raises(es.ConfigError, match="Did you mean 'code'"):
        Regressor(categories=["cod"]).fit(*shops)
    with pytest.raises(es.ConfigError, match="Did you mean 'max_steps'"):
        Regressor(settings={"train.max_step": 1}).fit(*shops)


@pytest.mark.filterwarnings("ignore:.* the label away")
@pytest.mark.parametrize("classes", [["NA", 'p"äss 🙂'], [-1, 2, 10]])
def test_the_estimator_within_takes_the_labels_that_fit_took(classes):
    frame = pd.DataFrame(np.random.default_rng(0).random((300, 2)), columns=["noise", "score"])
    labels = np.array(classes)[(frame.score**0.5 * len(classes)).astype(int)]
    model = Classifier(**SMALL, learning_rate=0.03).fit(frame, labels)

    accuracy = model.model_.evaluate((frame, labels))["accuracy"]

    assert accuracy == pytest.approx(model.score(frame, labels))
    assert accuracy > 0.85
    assert list(es.importance(model.model_, (frame, labels))) == ["score", "noise"]
    with pytest.raises(es.ConfigError, match=r"`\.model_`"):
        es.importance(model, (frame, labels))
    with pytest.raises(es.ConfigError, match=r"`\.model_`"):
        es.explain(model, frame)
