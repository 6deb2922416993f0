import dataclasses
import gzip
import itertools
import json
import subprocess
import sys
import threading

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from estimators.data import Cache, Dataset, Field, Position, Ragged
from estimators.errors import DataError
from tests.data.reading import ID, LABEL, example, id_batches, ids, prepare_ids, tfrecord

ROWS = 6000
ALL = list(range(ROWS))


@pytest.fixture(scope="module", params=["csv", "gzip", "parquet", "tfrecord", "memory"])
def data(request, tmp_path_factory):
    """Rows that are sorted by label, in three files."""
    folder, columns = tmp_path_factory.mktemp("data"), {"id": ALL, "y": [i // 3000 for i in ALL]}
    for name, part in zip("abc", np.split(np.array(ALL), [1000, 3500]), strict=True):
        text = "".join(["id,y,z\n", *(f'{i},{i // 3000},"a\nb"\n' for i in part)]).encode()
        if request.param == "parquet":
            pq.write_table(pa.table(columns).take(part), folder / name, row_group_size=1243)
        elif request.param == "tfrecord":
            records = (example({"id": [i], "y": [i // 3000]}) for i in part.tolist())
            (folder / name).write_bytes(tfrecord(records))
        else:
            (folder / name).write_bytes(gzip.compress(text) if request.param == "gzip" else text)
    source = columns if request.param == "memory" else folder
    return Dataset(source, "y", batch_size=128, shuffle=True, shuffle_buffer=1024)


class Counting:
    def __init__(self):
        self.sizes = []

    def __call__(self, records):
        self.sizes.append(records.size)
        return prepare_ids(records)


@pytest.mark.parametrize("ordered", [False, True])
def test_each_epoch_has_each_row_once_in_full_batches(data, ordered):
    batches = id_batches(data, epochs=2, ordered=ordered)
    first, second = np.split(np.concatenate([batch for batch, _ in batches]), 2)

    assert [len(batch) for batch, _ in batches] == ([128] * 46 + [112]) * 2
    assert [batches[i][1] for i in (46, 93)] == [Position(1), Position(2)]
    assert batches[2][1].row == 384
    assert sorted(first) == sorted(second) == ALL
    assert (first.tolist() == ALL) == (first.tolist() == second.tolist()) == ordered


def test_every_batch_mixes_the_labels_and_the_files(data):
    for batch, _ in id_batches(data):
        assert 0.3 < np.mean(np.array(batch) >= 3000) < 0.7
        assert set(np.digitize(batch, [1000, 3500])) == {0, 1, 2}


def test_the_order_depends_on_seed_and_salt_but_not_on_fields(data):
    order = ids(data)

    assert order == ids(data, fields=[ID, LABEL])
    assert order != ids(data, salt=1) != ids(data.replace(seed=1)) != order


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("share", [(0, 1), (1, 2)])
def test_resuming_is_exact_and_prepares_only_what_is_left(data, ordered, share):
    data, arguments = data.split(0.2)[0], {"epochs": 2, "ordered": ordered, "share": share}
    whole = id_batches(data, **arguments)

    for done in (1, 20, 38, 39, 75, len(whole)):
        start = Position(**json.loads(json.dumps(dataclasses.asdict(whole[done - 1][1]))))
        prepare = Counting()
        assert id_batches(data, prepare=prepare, start=start, **arguments) == whole[done:]
        assert sum(prepare.sizes) <= sum(len(batch) for batch, _ in whole[done:]) + 1024


@pytest.mark.parametrize("ordered", [False, True])
def test_a_cache_saves_work_and_changes_nothing(data, ordered):
    expected, prepared = id_batches(data, epochs=2, ordered=ordered), []
    for budget in (0, 30_000, 10**7):
        cache, prepare = Cache(budget), Counting()
        for _ in range(2):
            assert id_batches(data, [ID], prepare, 2, cache=cache, ordered=ordered) == expected
        assert cache.nbytes <= budget
        prepared.append(sum(prepare.sizes))

    assert 4 * ROWS == prepared[0] > prepared[1] > prepared[2] == ROWS


@pytest.mark.parametrize("blocks", [1, 8])
@pytest.mark.parametrize("form", ["csv", "parquet"])
def test_positions_are_those_that_the_first_release_stored(tmp_path, form, blocks):
    """They count blocks of 16,384 rows, however many are read at once, and less skipped rows."""
    table = pa.table({"id": range(99_000), "y": [i % 9 or None for i in range(99_000)]})
    if form == "csv":
        pyarrow.csv.write_csv(table, tmp_path / "rows")
    else:
        pq.write_table(table, tmp_path / "rows", row_group_size=40_000)
    data = Dataset(tmp_path / "rows", "y", batch_size=21_000, skip_missing_labels=True)
    stored = [(1, 6437), (2, 12873)]
    stored += [(4, 4746), (5, 11183)] if form == "csv" else [(4, 5600), (5, 12889)]

    whole = id_batches(data, [ID, LABEL], blocks=blocks)

    assert [(at.window, at.offset) for _, at in whole[:-1]] == stored
    for done, (_, start) in enumerate(whole, 1):
        assert id_batches(data, [ID, LABEL], start=start, blocks=blocks) == whole[done:]


def test_a_cache_forgets_a_changed_file(tmp_path):
    data, cache = Dataset(tmp_path / "a.csv"), Cache(10**6)
    for values in ([1, 2], [30, 40]):
        data.source.write_text("id\n{}\n{}\n".format(*values))
        assert ids(data, cache=cache) == values


def test_shares_are_even_and_cover_every_row(data):
    held_out = data.split(0.2)[1]

    shares = [id_batches(held_out, share=(host, 5)) for host in range(5)]

    rows = [[value for batch, _ in share for value in batch] for share in shares]
    assert sorted(np.concatenate(rows)) == ALL[4::5]
    assert [len(part) for part in rows] == [240] * 5
    assert [len(share[0][0]) for share in shares] == [26, 26, 26, 25, 25]


def test_an_empty_share_ends():
    data = Dataset({"id": [7]}, shuffle=True)

    assert ids(data, share=(0, 2)) == [7]
    assert ids(data, share=(1, 2), epochs=None) == []


def test_an_error_under_shuffling_names_its_place(data):
    def refuse(records):
        values = prepare_ids(records)["id"].tolist()
        if 4204 in values:
            raise DataError(records.where(values.index(4204)))
        return {"id": np.array(values)}

    with pytest.raises(DataError, match=r"^(.*c, (line 1410|row 704|record 705)|row 4204)$"):
        id_batches(data.split(0.2)[1], prepare=refuse)


def test_ragged_rows_stay_whole():
    bags = [[i] * (i % 4) for i in range(3000)]
    bag = Field("bag", "integer")

    def prepare(records):
        lists = records.columns[bag]
        return {
            **prepare_ids(records),
            "bag": Ragged(np.array(lists.values), np.array(lists.offsets, np.int64)),
        }

    data = Dataset({"id": range(3000), "bag": bags}, shuffle=True, shuffle_buffer=700)
    for rows, _ in data.batches([ID, bag], prepare, epochs=1):
        assert rows["bag"].values.tolist() == np.repeat(rows["id"], rows["id"] % 4).tolist()


def test_closing_stops_the_threads(data):
    before = set(threading.enumerate())
    batches = data.batches([ID], prepare_ids, epochs=None)
    next(batches)
    assert set(threading.enumerate()) - before

    batches.close()

    assert not set(threading.enumerate()) - before


def test_every_core_encodes_at_once(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(6), raising=False)
    everyone, calls, size = threading.Barrier(6, timeout=30), itertools.count(), 1_000_000

    def prepare(block):
        if next(calls) < 6:
            everyone.wait()
        return prepare_ids(block)

    data = Dataset({"id": np.arange(size)}, batch_size=1000)

    assert sum(1 for _ in data.batches([ID], prepare, epochs=1)) == 1000
    assert next(calls) >= 6


def test_rows_can_be_counted_with_no_field(data):
    assert sum(block.size for block in data.blocks([])) == ROWS


_PEAKS = """
import sys
import numpy as np
from estimators.data import Dataset, Field
prepare = lambda records: {"x": np.ones((records.size, 100), np.float32)}
for path in sys.argv[1:]:
    data = Dataset(path, shuffle=True, shuffle_buffer=16384)
    batches = data.batches([Field("x", "string")], prepare, epochs=1)
    print(sum(len(rows["x"]) for rows, _ in batches))
    print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
    del data
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("form", ["csv", "gzip", "parquet"])
def test_peak_memory_does_not_grow_with_the_file(tmp_path, form):
    paths, word = {rows: tmp_path / str(rows) for rows in (50_000, 500_000)}, "a" * 400
    for rows, path in paths.items():
        if form == "parquet":
            pq.write_table(pa.table({"x": pa.repeat(word, rows)}), path, use_dictionary=False)
        else:
            thousand = f"{word}\n".encode() * 1000
            pack = gzip.compress if form == "gzip" else bytes
            path.write_bytes(pack(b"x\n") + pack(thousand) * (rows // 1000))
    next(Dataset(paths[50_000]).blocks([Field("x", "string")]))  # Compiling takes memory too.

    output = subprocess.check_output([sys.executable, "-c", _PEAKS, *paths.values()])

    paths[500_000].unlink()
    short_rows, short_peak, long_rows, long_peak = map(int, output.split())
    assert [short_rows, long_rows] == list(paths)
    assert long_peak < 1.2 * short_peak
