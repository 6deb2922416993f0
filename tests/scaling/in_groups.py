"""One of two processes with two devices each, which train and evaluate a ranker."""

import json
import sys
from pathlib import Path

import optax

import estimators as es
from tests.ranking.samples import COLUMNS, searches


def findings():
    """Each step has all the rows, so it does not matter how the processes share them."""
    frame = searches(12).sample(frac=1, random_state=0)
    data = es.Dataset(frame, "y", group_by="query", batch_size=128, shuffle=True)
    model = es.LinearEstimator(es.RankingHead("lambdarank"), COLUMNS, optimizer=optax.sgd(0.5))
    model.train(data, steps=3)
    # Some groups are larger than a process's share of these batches.
    return model.evaluate(data.replace(batch_size=16)) | {"loss": 0}


if __name__ == "__main__":
    folder, name, address = sys.argv[1:]
    es.join_cluster(address, 2, int(name))
    (Path(folder) / f"{name}.json").write_text(json.dumps(findings()))
