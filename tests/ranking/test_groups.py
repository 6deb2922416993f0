"""`Dataset(group_by=)` keeps every group whole."""

import dataclasses
import logging

import numpy as np
import pandas as pd
import pytest

import estimators as es
from estimators.data import Cache, Field

ROW = Field("row", "integer")
LABEL = Field("y", "float", label=True)
BATCH = 16


def frame_of(layout, seed=0):
    """Most groups are small. One is larger than a batch, and one than a window."""
    random = np.random.default_rng(seed)
    sizes = random.permutation([*random.integers(1, 10, 150), 40, 300])
    queries = np.arange(len(sizes)).repeat(sizes)
    if layout == "scattered":
        random.shuffle(queries)
    rows = np.arange(len(queries))
    names = [f"q{number}" for number in queries]
    return pd.DataFrame({"query": names, "row": rows, "user": queries // 3, "y": rows % 2.0})


def dataset_of(source, **options):
    options = {"batch_size": BATCH, "shuffle_buffer": 256, "group_by": "query"} | options
    return es.Dataset(source, "y", **options)


def batches_of(data, epochs=1, **options):
    def prepare(records):
        return {"row": records.columns[ROW].to_numpy()}

    found = data.batches([ROW, LABEL], prepare, epochs=epochs, **options)
    return [(batch["row"].tolist(), position) for batch, position in found]


def rows_of(data):
    return [row for block in data.blocks([ROW]) for row in block.columns[ROW].to_pylist()]


def assert_whole(batches, frame, size=BATCH):
    """Each row of the frame comes once, beside the rest of its group."""
    assert sorted(row for rows, _ in batches for row in rows) == frame.index.tolist()
    queries = [frame["query"][rows].to_numpy() for rows, _ in batches]
    runs = sum(1 + (own[1:] != own[:-1]).sum() for own in queries)
    assert runs == frame["query"].nunique()
    assert all(len(own) <= size or len(set(own)) == 1 for own in queries)


@pytest.fixture(params=["together", "scattered"])
def frame(request):
    return frame_of(request.param)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("carrier", ["frame", "csv.gz", "parquet"])
def test_each_group_is_in_one_batch_even_across_files(frame, carrier, shuffle, tmp_path):
    for number, part in enumerate([frame[:333], frame[333:]]):
        if carrier == "parquet":
            part.to_parquet(tmp_path / f"{number}.parquet", row_group_size=100)
        else:
            part.to_csv(tmp_path / f"{number}.csv.gz", index=False)

    batches = batches_of(dataset_of(frame if carrier == "frame" else tmp_path, shuffle=shuffle))

    assert_whole(batches, frame)
    assert np.median([len(rows) for rows, _ in batches]) > 0.7 * BATCH


def test_groups_come_in_order_or_anew_in_each_epoch(frame):
    def order(batches):
        return frame["query"][[row for rows, _ in batches for row in rows]].unique().tolist()

    data = dataset_of(frame, shuffle=True)
    both = batches_of(data, epochs=2)
    first = len(batches_of(data))

    assert order(batches_of(dataset_of(frame))) == frame["query"].unique().tolist()
    assert len({tuple(own) for own in map(order, (both[:first], both[first:]))}) == 2
    assert batches_of(data, epochs=2, cache=Cache(30_000)) == both
    assert batches_of(data.replace(seed=1)) != both[:first]


@pytest.mark.parametrize("shuffle", [False, True])
def test_reading_resumes_at_any_position(shuffle):
    data = dataset_of(frame_of("together"), shuffle=shuffle)
    cache = Cache(1 << 24)
    batches = batches_of(data, epochs=2, cache=cache)
    ends = [i for i, (_, position) in enumerate(batches) if not position.offset]

    assert dataclasses.astuple(batches[-1][1]) == (2, 0, 0, 0)
    for i in {*ends, *range(0, len(batches), 13)}:
        assert batches_of(data, epochs=2, start=batches[i][1], cache=cache) == batches[i + 1 :]


@pytest.mark.parametrize("hosts", [2, 3])
def test_hosts_share_whole_groups(frame, hosts):
    data = dataset_of(frame, shuffle=True, batch_size=BATCH * hosts)

    shares = [batches_of(data, share=(host, hosts)) for host in range(hosts)]

    assert_whole([batch for share in shares for batch in share], frame)
    for share in shares:  # No cut can be nearer than the largest group allows.
        assert abs(sum(len(rows) for rows, _ in share) - len(frame) / hosts) < 300


def test_rows_that_are_filtered_or_have_no_label_leave_the_rest_whole(frame):
    frame.loc[(frame["row"] % 7 == 0) | (frame["user"] > 40), "y"] = None
    data = dataset_of(frame, shuffle=True, skip_missing_labels=True, where={"row": {"from": 99}})

    assert_whole(batches_of(data), frame[99:].dropna())


@pytest.mark.parametrize("how", [{}, {"by": "row"}, {"group": "user"}, {"group": "query"}])
def test_a_split_holds_out_whole_groups(frame, how):
    kept, held_out = dataset_of(frame).split(0.2, **how)
    sides = [frame.loc[rows_of(side)] for side in (kept, held_out)]

    assert sorted([*sides[0].index, *sides[1].index]) == frame.index.tolist()
    for key in ("query", how.get("group", "query")):
        assert not set(sides[0][key]) & set(sides[1][key])
    if not how:
        assert sides[1]["query"].unique().tolist() == frame["query"].unique()[4::5].tolist()
    if "by" in how:
        assert sides[0]["row"].max() < 0.8 * len(frame)
    assert_whole(batches_of(kept.replace(shuffle=True)), sides[0])
    assert rows_of(held_out.replace(group_by=None)) == rows_of(held_out)
    assert rows_of(es.Dataset.from_options(frame, held_out.options())) == rows_of(held_out)


def test_only_scattered_groups_that_take_several_passes_are_warned_of(caplog):
    def read(queries, shuffle_buffer):
        table = {"query": queries, "row": np.arange(8000), "y": np.zeros(8000)}
        data = dataset_of(table, shuffle=True, batch_size=128, shuffle_buffer=shuffle_buffer)
        batches_of(data, epochs=2)

    with caplog.at_level(logging.WARNING):
        read(np.arange(8000) // 80, 1024)
        read(np.arange(8000) % 100, None)
        assert not caplog.text
        read(np.random.default_rng(0).integers(100, size=8000), 1024)

    assert caplog.text.count("Sort it by the `group_by` field") == 1


def test_mistakes_say_what_is_wrong(tmp_path):
    (tmp_path / "rows.csv").write_text("query,row,y\na,0,1\n,1,0\n")

    with pytest.raises(es.DataError, match=r"line 3: .*'query' is missing, and `group_by`"):
        batches_of(dataset_of(tmp_path / "rows.csv"))
    with pytest.raises(es.DataError, match=r"no field 'qeury'.*'query'"):
        batches_of(dataset_of(tmp_path / "rows.csv", group_by="qeury"))
    with pytest.raises(es.DataError, match="same 'query' differ in 'row'"):
        rows_of(dataset_of(frame_of("together")).split(0.2, group="row")[0])
    with pytest.raises(es.DataError, match="too few rows or groups"):
        batches_of(dataset_of({"query": ["a", "b"], "row": [0, 1], "y": [0, 1]}).split(0.2)[1])
    with pytest.raises(es.ConfigError, match="`group_by` should be the name of a field"):
        dataset_of("rows.csv", group_by=["user", "query"])
