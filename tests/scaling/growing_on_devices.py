"""Grows vocabularies on 1 and on 4 simulated devices: in place, and into larger tables."""

import json
import sys
from pathlib import Path

import numpy as np
import optax

import estimators as es
from estimators import feature_column as fc
from tests.scaling.models import state_of


def three_days(devices):
    user = fc.categorical_column_with_vocabulary("user", max_size=10, dtype="int64", grow=True)
    item = fc.categorical_column_with_vocabulary("item", dtype="int64", grow=True)
    columns = [fc.embedding_column(user, 2), fc.embedding_column(item, 2)]
    config = es.RunConfig(devices=devices, min_sharded_rows=2)
    model = es.DNNClassifier([], columns, optimizer=optax.adagrad(0.5), config=config)
    for day in range(3):
        ids = np.arange(8) + 6 * day
        model.train(({"user": ids, "item": ids}, ids % 3 == 0))
    return state_of(model)


if __name__ == "__main__":
    folder, name = sys.argv[1:3]
    (Path(folder) / f"{name}.json").write_text(json.dumps([three_days(1), three_days(4)]))
