"""The programs in `examples/` that read public data, each against its bar."""

import itertools

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score, root_mean_squared_error
from sklearn.preprocessing import OneHotEncoder

from examples import letters, movielens, next_film, ranking, two_towers


def test_letters_reach_95_percent(shared_data):
    assert letters.main(shared_data / "letter")["accuracy"] >= 0.95


def test_the_ranker_is_near_lightgbms(shared_data):
    # LightGBM gets 0.736, and 50 queries leave a standard error of about 0.02 in a difference.
    assert ranking.main(shared_data / "lambdarank")["ndcg@10"] > 0.736 - 2 * 0.02


def _means(train, test, shrinkage):
    """Predicts a mean plus a user's and a film's offset, fitted together and shrunk toward 0."""
    ids = OneHotEncoder(handle_unknown="ignore").fit(train[["userId", "movieId"]])
    scales = scipy.sparse.diags(np.repeat(np.power(shrinkage, -0.5), [*map(len, ids.categories_)]))
    x_train, x_test = (
        ids.transform(part[["userId", "movieId"]]) @ scales for part in (train, test)
    )
    return Ridge().fit(x_train, train["rating"]).predict(x_test).clip(0.5, 5)


def _split(frame):
    held_out = np.arange(len(frame)) % 5 == 4
    return frame[~held_out], frame[held_out]


def test_movielens_beats_user_and_item_means(shared_data):
    train, test = _split(pd.read_csv(shared_data / "movielens_small" / "ratings.csv.gz"))
    fit, check = _split(train)
    shrinkage = min(
        itertools.product([2, 5, 15], repeat=2),
        key=lambda pair: root_mean_squared_error(check["rating"], _means(fit, check, pair)),
    )
    means = _means(train, test, shrinkage)

    metrics = movielens.main(shared_data / "movielens_small")

    assert np.isclose(metrics["label/mean/rating"], test["rating"].mean())
    assert metrics["average_loss/rating"] ** 0.5 < root_mean_squared_error(test["rating"], means)
    assert metrics["auc/liked"] > roc_auc_score(test["rating"] >= 4, means)


@pytest.mark.parametrize("example", [next_film, two_towers])
def test_recommenders_beat_popularity_within_a_few_epochs(example, shared_data):
    metrics = example.main(shared_data / "movielens_small", epochs=3)

    assert metrics["events"] == 610
    assert metrics["ndcg@10"] > metrics["popularity/ndcg@10"]
