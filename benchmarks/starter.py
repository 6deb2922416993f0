"""Untouched `estimators init` configs beside scikit-learn, on five public data sets.

    python benchmarks/starter.py FOLDER [NAME ...]

FOLDER holds the files that `CASES` names. Every model trains on the same rows, and is measured on
every fifth row. The status is 1 if a config fails to beat the linear model.
"""

import dataclasses
import sys
import tempfile
from pathlib import Path

import pandas as pd
from sklearn import ensemble, linear_model, metrics
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import estimators as es
from estimators.starter import starter_config


@dataclasses.dataclass(frozen=True)
class Case:
    """A file, the metric to compare by, and all that `init` is told."""

    file: str
    metric: str
    label: str
    names: list[str] | None = None
    threshold: float | None = None
    ignore: tuple[str, ...] = ()


ADULT = """age workclass fnlwgt education education_num marital_status occupation relationship race
    sex capital_gain capital_loss hours_per_week native_country income"""
LETTERS = ["letter", *(f"measure_{i}" for i in range(16))]
AFTER_TAKEOFF = ("dep_time", "dep_delay", "arr_time", "air_time")
CASES = {
    "adult": Case("adult/adult.data.gz", "auc", "income", ADULT.split()),
    "flights": Case("nycflights13/flights.csv.zip", "auc", "arr_delay", None, 15, AFTER_TAKEOFF),
    "california": Case("california_housing/housing.csv.gz", "rmse", "median_house_value"),
    "letters": Case("letter/letter-recognition.data", "accuracy", "letter", LETTERS),
    "covertype": Case("covertype/covtype-1.csv.gz", "accuracy", "Cover_Type"),
}


def ours(case: Case, folder: Path) -> float:
    options = {"names": case.names, "threshold": case.threshold, "ignore": case.ignore}
    with tempfile.TemporaryDirectory() as work:
        config = Path(work, "config.yaml")
        config.write_text(starter_config(folder / case.file, case.label, **options), "utf-8")
        measured = es.from_config(config, model_dir=Path(work, "model")).run()
    return measured["average_loss"] ** 0.5 if case.metric == "rmse" else measured[case.metric]


def _by_type(for_numbers, for_text):
    return make_column_transformer(
        (for_numbers, make_column_selector(dtype_include="number")),
        (for_text, make_column_selector(dtype_exclude="number")),
    )


def linear(case: Case, folder: Path) -> float:
    """Ridge or logistic regression, on scaled numbers and one-hot text."""
    numbers = make_pipeline(SimpleImputer(), StandardScaler())
    model = linear_model.LogisticRegression(max_iter=1000)
    model = linear_model.Ridge() if case.metric == "rmse" else model
    columns = _by_type(numbers, OneHotEncoder(handle_unknown="ignore"))
    return _score(make_pipeline(columns, model), case, folder)


def boosting(case: Case, folder: Path) -> float:
    """Default settings. Text with more values than it takes as categories goes in by rank."""
    kind = "Regressor" if case.metric == "rmse" else "Classifier"
    return _score(getattr(ensemble, f"HistGradientBoosting{kind}")(random_state=0), case, folder)


def _score(model, case: Case, folder: Path) -> float:
    frame = pd.read_csv(folder / case.file, names=case.names, skipinitialspace=True, na_values="?")
    x = frame.drop(columns=list(case.ignore)).dropna(subset=case.label)
    y, test = x.pop(case.label), x.index % 5 == 4
    y = y if case.threshold is None else y > case.threshold
    if not hasattr(model, "steps"):
        for key in x.select_dtypes(exclude="number"):
            x[key] = x[key].astype("category")
            x[key] = x[key].cat.codes if x[key].nunique() > 255 else x[key]
    model.fit(x[~test], y[~test])
    if case.metric == "auc":
        return metrics.roc_auc_score(y[test], model.predict_proba(x[test])[:, 1])
    score = metrics.root_mean_squared_error if case.metric == "rmse" else metrics.accuracy_score
    return score(y[test], model.predict(x[test]))


def beats(case: Case, score: float, other: float) -> bool:
    return score < other if case.metric == "rmse" else score > other


def main(folder: Path, names: list[str]) -> bool:
    print("| Data | Metric | `init` | Linear | Boosting |\n|---|---|---|---|---|")
    passed = True
    for name in names or CASES:
        case = CASES[name]
        scores = [measure(case, folder) for measure in (ours, linear, boosting)]
        cells = [f"{score:,.0f}" if score > 100 else f"{score:.4f}" for score in scores]
        print("|", " | ".join([name, case.metric, *cells]), "|", flush=True)
        passed &= beats(case, *scores[:2])
    return passed


if __name__ == "__main__":
    sys.exit(not main(Path(sys.argv[1]), sys.argv[2:]))
