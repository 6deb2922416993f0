import copy
import gzip
import pickle
from concurrent.futures import ThreadPoolExecutor

import polars as pl
import pytest

from estimators.data import Dataset
from tests.data.reading import example, ids, tfrecord

ROWS = 3000
KEPT = [i for i in range(ROWS) if i % 5 != 4]


@pytest.fixture(params=["frame", "csv", "gzip", "parquet", "tfrecord"])
def data(request, tmp_path):
    frame = pl.DataFrame({"id": range(ROWS)})
    frame.write_csv(tmp_path / "csv")
    frame.write_parquet(tmp_path / "parquet", row_group_size=700)
    (tmp_path / "gzip").write_bytes(gzip.compress((tmp_path / "csv").read_bytes()))
    (tmp_path / "tfrecord").write_bytes(tfrecord(example({"id": [i]}) for i in range(ROWS)))
    source = frame if request.param == "frame" else tmp_path / request.param
    return Dataset(source, shuffle=True, shuffle_buffer=1024).split(0.2)[0]


def test_a_dataset_that_has_been_read_can_be_copied_and_pickled(data):
    order = ids(data)

    assert sorted(order) == KEPT
    for twin in (copy.copy(data), copy.deepcopy(data), pickle.loads(pickle.dumps(data))):
        assert ids(twin) == order
        assert twin.fingerprint() == data.fingerprint()


def test_several_threads_read_one_dataset_at_once(data):
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda i: ids(data, ordered=i % 2 == 0), range(8)))

    assert found == [KEPT, ids(data)] * 4
    assert sorted(found[1]) == KEPT
