"""Searches in which `x` tells the order within a query, on a scale that differs by query."""

import numpy as np
import pandas as pd
from sklearn.metrics import ndcg_score

from estimators import feature_column as fc

COLUMNS = [fc.numeric_column("x"), fc.numeric_column("noise")]


def searches(queries=40, seed=0):
    random = np.random.default_rng(seed)
    numbers = np.arange(queries).repeat(random.integers(2, 12, queries))
    merit = random.normal(size=len(numbers))
    labels = np.digitize(merit + 0.3 * random.normal(size=len(numbers)), [0, 1])
    return pd.DataFrame(
        {
            "query": [f"q{number}" for number in numbers],
            "x": (merit + random.normal(size=queries)[numbers]).round(3),
            "noise": random.normal(size=len(numbers)).round(3),
            "y": labels,
            "clicked": (labels > 0).astype(int),
        }
    )


def ndcg_of(frame, scores, label="y", by="query"):
    gains = 2.0 ** frame[label].to_numpy() - 1
    scores = np.ravel(scores)
    groups = frame.groupby(by).indices.values()
    return np.mean([ndcg_score([gains[rows]], [scores[rows]], k=10) for rows in groups])
