"""Recommends films with two towers, including films that nobody has rated yet.

    python examples/two_towers.py FOLDER

FOLDER holds `ratings.csv` (or `ratings.csv.gz`) and `movies.csv` from GroupLens's `ml-latest-small`
(Harper and Konstan, 2015), which is for research and not for commercial use.
"""

import sys
from pathlib import Path

import estimators as es
from estimators import feature_column as fc


def embedded(key: str, dimension: int) -> fc.Column:
    # A word that training never saw adds nothing, so a new film is known by its genres alone.
    words = fc.categorical_column_with_vocabulary(key, num_oov_buckets=0)
    return fc.embedding_column(words, dimension)


def main(folder: Path, epochs: int = 6) -> dict[str, float]:
    ratings = es.Dataset(
        min(folder.glob("ratings.csv*")),
        join={"movieId": folder / "movies.csv"},
        separators={"genres": "|"},
        batch_size=1024,
    )
    train, test = ratings.split(1.0, last_of="userId", by="timestamp")
    model = es.TwoTowerEstimator(
        query_columns=[embedded("userId", 64)],
        item_columns=[embedded("movieId", 64), embedded("genres", 16)],
        item_key="movieId",
        time_key="timestamp",
    )
    model.train(train.replace(epochs=epochs))

    new = {"movieId": ["cartoon", "shocker"], "genres": ["Animation|Children", "Horror"]}
    for picks in model.recommend({"userId": [20, 571]}, items=new, candidates=new["movieId"]):
        print(f"Of two new films, user {picks['user']} would rather see the {picks['items'][0]}.")
    return model.evaluate(test)


if __name__ == "__main__":
    metrics = main(Path(sys.argv[1]))
    print(f"Hit rate at 10: {metrics['hit_rate@10']:.3f}")
    print(f"That of the most popular films: {metrics['popularity/hit_rate@10']:.3f}")
