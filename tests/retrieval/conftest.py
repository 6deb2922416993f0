import numpy as np
import pandas as pd
import pytest

import estimators as es
from estimators import feature_column as fc

ITEMS = 30
QUIET = es.RunConfig(save_summary_steps=None)


def walks(users=120, seed=0):
    """Each user walks round a ring of items, a few steps or many. The rows are in no order."""
    random = np.random.default_rng(seed)
    rows = [
        (f"u{user}", f"i{(start + step) % ITEMS}", step)
        for user, start in enumerate(random.integers(ITEMS, size=users))
        for step in range(random.integers(3, 14))
    ]
    return pd.DataFrame(rows, columns=["user", "item", "time"]).sample(frac=1, random_state=0)


def sasrec(**options):
    sizes = {"dimension": 16, "max_length": 6, "negatives": 16, "topn": [1, 5], "config": QUIET}
    return es.SASRecEstimator("user", "item", "time", **sizes | options)


def dataset(frame, **options):
    return es.Dataset(frame, **{"batch_size": 64} | options)


def embedded(key):
    return fc.embedding_column(fc.categorical_column_with_vocabulary(key), 8)


@pytest.fixture(scope="session")
def log():
    return walks()


@pytest.fixture(scope="session")
def sides(log):
    """All but each user's last event, and those."""
    last = log.time == log.groupby("user").time.transform("max")
    return log[~last], log[last]


@pytest.fixture(scope="session")
def walker(sides, tmp_path_factory):
    model = sasrec(model_dir=tmp_path_factory.mktemp("walker"), blocks=2, heads=2)
    return model.train(dataset(sides[0], epochs=12))


@pytest.fixture(scope="session")
def films():
    return pd.DataFrame({"film": range(40), "genre": [f"g{i % 4}" for i in range(40)]})


@pytest.fixture(scope="session")
def views():
    """Each user keeps to one genre."""
    random = np.random.default_rng(0)
    rows = [(f"u{u}", 4 * i + u % 4) for u in range(60) for i in random.permutation(10)[:5]]
    return pd.DataFrame(rows, columns=["user", "film"])


@pytest.fixture(scope="session")
def towers(views, films, tmp_path_factory):
    model = es.TwoTowerEstimator(
        [embedded("user")],
        [embedded("genre")],
        "film",
        dimension=8,
        negatives=16,
        model_dir=tmp_path_factory.mktemp("towers"),
        config=QUIET,
    )
    return model.train(dataset(views, join={"film": films}, epochs=20))
