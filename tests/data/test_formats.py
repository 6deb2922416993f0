import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from estimators import registry
from estimators.data import Dataset
from estimators.data.formats import Format
from estimators.errors import ConfigError, DataError
from tests.data.reading import ID, example, id_batches, ids, read, tfrecord


class Pages(Format):
    """Each line is a JSON list of rows."""

    def recognizes(self, name, head):
        return head.startswith(b"[{")

    def read(self, file):
        return (pa.RecordBatch.from_pylist(json.loads(line)) for line in file)


@pytest.fixture
def pages(tmp_path, monkeypatch):
    monkeypatch.setitem(registry._units["format"], ("pages", __name__), Pages)

    def write(*pages, pack=bytes):
        lines = [json.dumps([{"id": value} for value in page]) for page in pages]
        (tmp_path / "data").write_bytes(pack("\n".join(lines).encode()))
        return tmp_path / "data"

    return write


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_an_outside_format_is_detected_split_shuffled_and_resumed(pages, pack):
    data = Dataset(pages(range(700), [], range(700, 1000), pack=pack), shuffle_buffer=256)
    shuffled = data.replace(shuffle=True, batch_size=64, format="pages")
    batches = id_batches(shuffled)

    assert read(data, ID) == list(range(1000))
    assert read(data.split(0.2)[1], ID) == list(range(4, 1000, 5))
    assert sorted(ids(shuffled)) == list(range(1000)) != ids(shuffled)
    assert id_batches(shuffled, start=batches[6][1]) == batches[7:]


def test_errors_in_an_outside_format_say_where(pages):
    with pytest.raises(DataError, match="data, row 3: the feature 'id' should be a whole number"):
        read(Dataset(pages([1, 2], ["3", "four"])), ID)
    with pytest.raises(DataError, match="data cannot be read as Pages: Expecting"):
        read(Dataset(pages([1], pack=lambda content: content[:-1])), ID)
    with pytest.raises(ConfigError, match="Did you mean 'pages'"):
        Dataset("data", format="page")


@pytest.mark.parametrize("name", ["csv", "tsv", "parquet", "tfrecord"])
def test_our_formats_have_the_public_interface(tmp_path, name):
    (tmp_path / "csv").write_text("x,y\na,b\n")
    (tmp_path / "tsv").write_text("x\ty\na\tb\n")
    (tmp_path / "tfrecord").write_bytes(tfrecord([example({"x": [b"a"], "y": [b"b"]})]))
    pq.write_table(pa.table({"x": [b"a"], "y": [b"b"]}), tmp_path / "parquet")

    with open(tmp_path / name, "rb") as file:
        [batch] = registry.find("format", name)().read(file)

    assert batch.to_pylist() == [{"x": b"a", "y": b"b"}]


def test_our_formats_do_not_look_for_plugins(tmp_path, monkeypatch):
    (tmp_path / "a.csv").write_text("id\n1\n")
    pq.write_table(pa.table({"id": [1]}), tmp_path / "b")
    monkeypatch.setattr(registry, "_import_plugins", lambda: pytest.fail("Looked for plug-ins."))

    assert read(Dataset(tmp_path), ID) == [1, 1]
    assert read(Dataset(tmp_path / "b", format="parquet"), ID) == [1]
