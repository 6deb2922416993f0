"""Recommends a user's next film from the ones before it, with SASRec.

    python examples/next_film.py FOLDER

FOLDER holds `ratings.csv` (or `ratings.csv.gz`) from GroupLens's `ml-latest-small` (Harper and
Konstan, 2015), which is for research and not for commercial use.
"""

import sys
from pathlib import Path

import estimators as es


def main(folder: Path, epochs: int = 12) -> dict[str, float]:
    ratings = es.Dataset(min(folder.glob("ratings.csv*")), batch_size=1024)
    train, test = ratings.split(1.0, last_of="userId", by="timestamp")
    model = es.SASRecEstimator("userId", "movieId", "timestamp")
    model.train(train.replace(epochs=epochs))

    [picks] = model.recommend({"movieId": [[260, 1196]]}, k=3)
    print("After the first two Star Wars films:", picks["items"])
    return model.evaluate(test)


if __name__ == "__main__":
    metrics = main(Path(sys.argv[1]))
    print(f"Hit rate at 10: {metrics['hit_rate@10']:.3f}")
    print(f"That of the most popular films: {metrics['popularity/hit_rate@10']:.3f}")
