"""Untouched `estimators init --group` and `train`, beside LightGBM's default ranker.

    pip install ".[dev]" lightgbm
    python -m benchmarks.ranking FOLDER [--seeds 0 1 2]

FOLDER holds `rank.train.gz`, `rank.test.gz` and their `.query` files, from LightGBM's `lambdarank`
example. Both models train on the first and are scored on the second, by scikit-learn's NDCG@10.
The status is 1 if `init` trails by more than two standard errors of the difference over queries.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.datasets import load_svmlight_file
from sklearn.metrics import ndcg_score

FEATURES = [f"f{number}" for number in range(1, 301)]


def read(folder: Path, side: str) -> pd.DataFrame:
    path = folder / f"rank.{side}.gz"
    features, labels = load_svmlight_file(path, n_features=len(FEATURES), zero_based=False)
    sizes = np.loadtxt(folder / f"rank.{side}.query", int)
    keys = {"query": np.arange(len(sizes)).repeat(sizes), "relevance": labels.astype(int)}
    return pd.DataFrame(keys | dict(zip(FEATURES, features.toarray().T, strict=True)))


def ours(train: pd.DataFrame, test: pd.DataFrame, seed: int) -> np.ndarray:
    import estimators as es
    from estimators.starter import starter_config

    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        train.to_csv(work / "train.csv", index=False)
        test.to_csv(work / "test.csv", index=False)
        config = work / "config.yaml"
        config.write_text(starter_config(work / "train.csv", "relevance", group="query"), "utf-8")
        settings = [f"run.seed={seed}", f"data.eval={work / 'test.csv'}"]
        experiment = es.from_config(config, settings, model_dir=work / "model")
        experiment.run()
        return np.ravel([row["score"] for row in experiment.estimator.predict(work / "test.csv")])


def lightgbm(train: pd.DataFrame, test: pd.DataFrame, seed: int) -> np.ndarray:
    import lightgbm

    model = lightgbm.LGBMRanker(random_state=seed, n_jobs=1, verbose=-1)
    model.fit(train[FEATURES], train["relevance"], group=train.groupby("query").size())
    return model.predict(test[FEATURES])


def ndcg_by_query(test: pd.DataFrame, scores: np.ndarray) -> np.ndarray:
    gains = 2.0 ** test["relevance"].to_numpy() - 1
    queries = test.groupby("query").indices.values()
    return np.array([ndcg_score([gains[rows]], [scores[rows]], k=10) for rows in queries])


def standard_error(values: np.ndarray) -> float:
    return values.std(ddof=1) / len(values) ** 0.5


def main() -> bool:
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    given = parser.parse_args()
    train = read(given.folder, "train")
    test = read(given.folder, "test")
    print("| Model | NDCG@10 | By seed | Seconds a run |\n|---|---|---|---|")
    means = []
    for model in (ours, lightgbm):
        start = time.perf_counter()
        runs = np.array([ndcg_by_query(test, model(train, test, seed)) for seed in given.seeds])
        seconds = (time.perf_counter() - start) / len(runs)
        by_seed = ", ".join(f"{run.mean():.3f}" for run in runs)
        print(f"| {model.__name__} | {runs.mean():.3f} | {by_seed} | {seconds:.0f} |", flush=True)
        means.append(runs.mean(axis=0))
    leads = means[0] - means[1]
    print(f"`init` leads by {leads.mean():+.3f} ± {standard_error(leads):.3f}.")
    return leads.mean() >= -2 * standard_error(leads)


if __name__ == "__main__":
    raise SystemExit(not main())
