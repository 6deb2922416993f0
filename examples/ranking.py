"""Orders the documents of each query by relevance.

    python examples/ranking.py FOLDER

FOLDER holds `rank.train.gz`, `rank.test.gz` and their `.query` files: the `lambdarank` example of
LightGBM's repository (MIT), with the data gzipped.
"""

import gzip
import sys
from pathlib import Path

import numpy as np
import optax

import estimators as es
from estimators import feature_column as fc

FEATURES = 300


def read(folder: Path, side: str) -> es.Dataset:
    """A line is a label and some `number:value` pairs. Another file has each query's size."""
    with gzip.open(folder / f"rank.{side}.gz", "rt") as file:
        lines = [line.split() for line in file]
    features = np.zeros((len(lines), FEATURES), np.float32)
    for row, line in enumerate(lines):
        for number, value in (pair.split(":") for pair in line[1:]):
            features[row, int(number) - 1] = float(value)
    sizes = np.loadtxt(folder / f"rank.{side}.query", int)
    table = {
        "query": np.arange(len(sizes)).repeat(sizes),
        "features": features,
        "relevance": [int(line[0]) for line in lines],
    }
    return es.Dataset(table, "relevance", group_by="query", batch_size=128)


def main(folder: Path) -> dict[str, float]:
    train, validation = read(folder, "train").split(0.2)
    model = es.DNNEstimator(
        head=es.RankingHead("lambdarank", topn=[3, 10]),
        hidden_units=[64],
        feature_columns=[fc.numeric_column("features", FEATURES, normalizer_fn="robust")],
        optimizer=optax.adam(0.001),
        dropout=0.3,
    )
    stopping = es.EarlyStopping("ndcg@10", patience=5)
    es.train_and_evaluate(
        model,
        es.TrainSpec(train.replace(shuffle=True, epochs=50), hooks=[stopping]),
        es.EvalSpec(validation, every_epochs=1),
    )
    return model.evaluate(read(folder, "test"))


if __name__ == "__main__":
    print(f"NDCG@10: {main(Path(sys.argv[1]))['ndcg@10']:.3f}")
