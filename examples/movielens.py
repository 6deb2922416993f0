"""Predicts a user's rating of a film, and whether they liked it, with a `model_fn` of two heads.

    python examples/movielens.py FOLDER

FOLDER holds `ratings.csv` (or `ratings.csv.gz`) and `movies.csv` from GroupLens's `ml-latest-small`
(Harper and Konstan, 2015), which is for research and not for commercial use.
"""

import sys
from pathlib import Path

import flax.linen as nn
import numpy as np
import optax
import pyarrow.csv

import estimators as es
from estimators import feature_column as fc

user = fc.categorical_column_with_vocabulary("userId")
film = fc.categorical_column_with_vocabulary("movieId")
WIDE = [user, film, fc.crossed_column(["userId", "day"], 100_000)]
DEEP = [
    fc.embedding_column(user, 16, initializer=nn.initializers.normal(0.05)),
    fc.embedding_column(film, 16, initializer=nn.initializers.normal(0.05)),
    # A genre has one vector, whether it is this film's or that of the one rated before it.
    *fc.shared_embeddings(
        [fc.categorical_column_with_vocabulary(key) for key in ("genres", "previous_genres")], 16
    ),
]
HEAD = es.MultiHead(
    [
        es.RegressionHead(name="rating", label_normalizer="standard"),
        es.BinaryClassHead(name="liked"),
    ]
)


def model_fn(features, labels, mode, params):
    hidden = nn.relu(nn.Dense(64)(es.input_layer(features, DEEP)))
    logits = nn.Dense(2)(hidden) + es.linear_model(features, WIDE, units=2)
    return HEAD.create_estimator_spec(features, mode, logits, labels)


def read(folder: Path) -> es.Dataset:
    """Returns the ratings in the order of their file, each with its film's genres."""
    ratings = pyarrow.csv.read_csv(min(folder.glob("ratings.csv*")))
    films = pyarrow.csv.read_csv(folder / "movies.csv")
    users, ids, stars, times = (column.to_numpy() for column in ratings.columns)
    genres = films["genres"].to_numpy()[np.searchsorted(films["movieId"], ids)]

    order = np.lexsort((times, users))
    same_user = users[order[1:]] == users[order[:-1]]
    previous = np.full(len(genres), None)
    previous[order[1:][same_user]] = genres[order[:-1][same_user]]

    return es.Dataset(
        {
            "userId": users,
            "movieId": ids,
            "day": times // 86_400,
            "genres": genres,
            "previous_genres": previous,
            "rating": stars,
            "liked": stars >= 4,
        },
        label=["rating", "liked"],
        separators={"genres": "|", "previous_genres": "|"},
        batch_size=512,
    )


def main(folder: Path) -> dict[str, float]:
    train, test = read(folder).split(0.2)
    model = es.Estimator(
        model_fn,
        feature_columns=WIDE + DEEP,
        optimizer=optax.adam(0.003),
        table_optimizers={"linear/*": optax.adagrad(0.2, initial_accumulator_value=1e-4)},
    )
    return model.train(train.replace(epochs=4, shuffle=True)).evaluate(test)


if __name__ == "__main__":
    metrics = main(Path(sys.argv[1]))
    print(f"Error of the rating: {metrics['average_loss/rating'] ** 0.5:.4f} stars")
    print(f"AUC of liking: {metrics['auc/liked']:.4f}")
