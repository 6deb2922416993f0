"""The rivals of `benchmarks.recommending`, and how all are scored. It needs no JAX."""

import json
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

PUBLISHED = (0.092, 0.053)
"""A well-tuned SASRec's hit rate and NDCG at 10 on Beauty."""


def quality(picks, folder):
    last = pd.read_csv(folder / "last.csv")
    ranks = last.merge(picks, on=["user", "item"])["rank"]
    return len(ranks) / len(last), (1 / np.log2(ranks + 1)).sum() / len(last)


def race(name, epochs, recommend, folder, limit):
    """Trains until the published quality, or until another epoch would pass the limit."""
    seconds = 0.0
    start = time.process_time()
    for epoch, trained in enumerate(epochs, 1):
        took = time.process_time() - start
        seconds += took
        hit_rate, ndcg = quality(recommend(*trained), folder)
        scores = f"hit rate {hit_rate:.4f}, NDCG {ndcg:.4f}"
        print(f"{name}: pass {epoch}, {seconds:.1f} s of training, {scores}", flush=True)
        if (hit_rate >= PUBLISHED[0] and ndcg >= PUBLISHED[1]) or seconds + took > limit:
            return
        start = time.process_time()


def rectools_events(folder):
    from rectools.dataset import Dataset

    log = pd.read_csv(folder / "events.csv")
    times = pd.to_datetime(log.time, unit="s")
    return Dataset.construct(
        pd.DataFrame({"user_id": log.user, "item_id": log.item, "weight": 1.0, "datetime": times})
    )


def rectools_epochs(events):
    from rectools.models import SASRecModel

    model = SASRecModel(
        n_blocks=1,
        n_heads=1,
        n_factors=64,
        dropout_rate=0.2,
        loss="sampled_softmax",
        n_negatives=256,
        session_max_len=50,
    )
    while True:
        model.fit_partial(events, min_epochs=1, max_epochs=1)
        yield model, events


def als_epochs(events):
    """All of its 15 iterations count as one pass."""
    from implicit.cpu.als import AlternatingLeastSquares
    from rectools.models import ImplicitALSWrapperModel

    als = AlternatingLeastSquares(factors=64, regularization=10, alpha=40, random_state=0)
    yield ImplicitALSWrapperModel(als).fit(events), events


def rectools_picks(model, events):
    picks = model.recommend(events.user_id_map.external_ids, events, 10, filter_viewed=True)
    return picks.rename(columns={"user_id": "user", "item_id": "item"})


def time_search(search, prepare=lambda items: items):
    """Returns by number of queries the best clock and processor seconds, and the picks."""
    random = np.random.default_rng(0)
    items = prepare(random.standard_normal((1_000_000, 64), np.float32))
    found = {}
    for size in (1, 32, 1024):
        queries = random.standard_normal((size, 64), np.float32)
        times = []
        for _ in range(3):
            start = np.array([time.perf_counter(), time.process_time()])
            ids = search(queries, items)
            times.append([time.perf_counter(), time.process_time()] - start)
        found[str(size)] = [*np.min(times, axis=0), ids.tolist()]
    return found


def faiss_index(items):
    import faiss

    index = faiss.IndexFlatIP(items.shape[1])
    index.add(items)
    return index


def main(rival, folder=".", limit=0):
    if rival == "faiss":
        print(json.dumps(time_search(lambda own, index: index.search(own, 10)[1], faiss_index)))
        return
    epochs = {"als": als_epochs, "rectools": rectools_epochs}[rival]
    race(rival, epochs(rectools_events(Path(folder))), rectools_picks, Path(folder), float(limit))


if __name__ == "__main__":
    main(*sys.argv[1:])
