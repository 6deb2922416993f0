"""The search, the loss and the split, each against a plain answer."""

import jax
import numpy as np
import pandas as pd
import pytest

import estimators as es
from estimators.data import Field, Pass, Ragged
from estimators.retrieval import search
from estimators.retrieval.batches import Labels, Sampling, TrainingEvents
from estimators.retrieval.events import Keys
from estimators.retrieval.networks import sampled_softmax


@pytest.mark.parametrize(("count", "k"), [(1, 3), (70, 80), (500, 7)])
def test_search_equals_a_stable_sort_across_blocks_ties_and_exclusions(count, k, monkeypatch):
    monkeypatch.setattr(search, "_SCORES_IN_A_BLOCK", 600)
    monkeypatch.setattr(search, "_QUERIES_IN_A_BLOCK", 4)
    random = np.random.default_rng(count)
    queries, items = (random.integers(-2, 3, (n, 3)).astype(np.float32) for n in (9, count))
    barred = random.random((9, count)) < 0.3
    excluded = Ragged.from_lengths(np.nonzero(barred)[1], barred.sum(axis=1))

    picks = search.top_k(queries, items, k, excluded)

    for scores, out, ids, found in zip(queries @ items.T, barred, *picks, strict=True):
        best = [i for i in np.argsort(-scores, kind="stable") if not out[i]][:k]
        assert ids.tolist() == best + [-1] * (k - len(best))
        assert found[: len(best)].tolist() == scores[best].tolist()


def test_the_loss_corrects_for_popularity_and_masks_accidental_hits():
    random = np.random.default_rng(0)
    table, queries = random.normal(size=(5, 3)), random.normal(size=(4, 3))
    shares = np.array([0.5, 0.2, 0.1, 0.1, 0.1])
    item, user = np.array([0, 0, 1, 2, 3, 0, 4, 4]), np.array([0, 1, 1, 2, 0, 0, 0, 0])
    rows = Labels(None, user, item, shares[item], np.full(8, 0.2))

    loss = jax.jit(sampled_softmax)(queries, table[item], rows, np.array([1, 1, 1, 0], bool))

    expected = 3 * shares + 4 * 0.2
    losses = []
    # The fourth row is padding.
    for row, negatives in enumerate([[1, 3, 4, 4], [3, 4, 4], [0, 3, 0, 4, 4]]):
        weights = np.exp(table @ queries[row])
        own = (weights / (1 - np.exp(-expected)))[item[row]]
        losses.append(-np.log(own / (own + (weights / expected)[negatives].sum())))
    assert loss == pytest.approx(np.mean(losses), rel=1e-5)


def test_an_epoch_predicts_each_event_but_a_users_first_once_from_the_one_before(log):
    source = TrainingEvents(es.Dataset(log, batch_size=32), Sampling(Keys(*log), 4, 3, {"item"}))
    fields = [Field("user", "string"), Field("time", "integer"), Field("position", "number", True)]

    def frame(records):
        return pd.DataFrame({field.key: records.columns[field].to_pylist() for field in fields})

    batches = [own for own, _ in source.batches(fields, frame, Pass(training=True))]

    rows = pd.concat(batches, ignore_index=True)
    targets, before = rows[rows.position > 0], rows.shift()[rows.position > 0]
    assert len(targets.drop_duplicates(["user", "time"])) == len(targets) == (log.time > 0).sum()
    assert (targets.user == before.user).all()
    assert (targets.time == before.time + 1).all()
    assert rows.position.max() == 4
    assert (rows.position >= 0).sum() > 0.9 * 32 * (len(batches) - 1)


def rows_of(dataset):
    field = Field("row", "integer")
    return [row for block in dataset.blocks([field]) for row in block.columns[field].to_pylist()]


@pytest.mark.parametrize("by", ["time", "date", None])
def test_a_split_holds_out_each_users_last_row_unless_it_is_the_only_one(by):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"user": random.integers(60, size=200), "time": random.integers(4, size=200)}
    )
    frame = frame.assign(row=range(200), date=[f"2026-01-0{day + 1}" for day in frame.time])

    kept, held_out = es.Dataset(frame).split(1.0, last_of="user", by=by)
    some = rows_of(es.Dataset(frame).split(0.5, last_of="user", by=by)[1])

    ordered = frame[frame.duplicated("user", keep=False)].sort_values(by or "row", kind="stable")
    last = sorted(ordered.groupby("user").tail(1).row)
    assert rows_of(held_out) == last
    assert rows_of(kept) == sorted(set(range(200)) - set(last))
    assert set(some) < set(last)
    assert 0.3 < len(some) / len(last) < 0.7
