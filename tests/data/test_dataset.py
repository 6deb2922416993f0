import gzip
import json
import shutil

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from estimators.data import SOLE_LABEL, Dataset, Field
from estimators.errors import ConfigError, DataError
from tests.data.reading import ID, LABEL, id_batches, read

TABLE = {
    "id": [1, None, 3],
    "tags": ["a|b", None, "c"],
    "x": [0.5, -999, 2],
    "y": ["no", "yes", "no"],
}


@pytest.mark.parametrize("form", ["dict", "pandas", "polars", "arrow", "csv", "parquet"])
def test_every_form_of_a_table_gives_the_same_values(tmp_path, form):
    frame = pd.DataFrame(TABLE)
    frame.to_csv(tmp_path / "csv")
    frame.astype({"y": "category"}).to_parquet(tmp_path / "parquet")
    tables = {
        "dict": TABLE,
        "pandas": frame,
        "polars": pl.from_pandas(frame),
        "arrow": pa.table(TABLE),
    }
    data = Dataset(
        tables.get(form, tmp_path / form),
        "y",
        separators={"tags": "|"},
        na_values=[-999],
        label_map={"no": 0, "yes": 1},
    )

    assert read(data, ID, Field("tags", "string"), Field("x", "float"), LABEL) == [
        [1, None, 3],
        [[b"a", b"b"], [], [b"c"]],
        [0.5, None, 2],
        [0, 1, 0],
    ]


def test_folders_globs_and_lists_match_fields_by_name(tmp_path):
    (tmp_path / "more").mkdir()
    (tmp_path / "a.csv").write_text("id,x\n1,a\n")
    (tmp_path / "b.csv.gz").write_bytes(gzip.compress(b"x;id\nb;2\n"))
    (tmp_path / "c.csv").write_text("id,x\n")
    pq.write_table(pa.table({"x": ["c"], "id": [3]}), tmp_path / "more/d.parquet")
    for name in ("_SUCCESS", ".hidden", "README.md"):
        (tmp_path / name).write_text("no data")

    for source in (tmp_path, tmp_path / "**", [tmp_path / "*.csv*", str(tmp_path / "more")]):
        assert read(Dataset(source), ID, Field("x", "string")) == [[1, 2, 3], [b"a", b"b", b"c"]]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("trian.csv", "does not exist. Did you mean 'train.csv'"),
        ("*.parquet", "No file matches"),
        ("empty", "holds no data file"),
        ("cut", "Parquet file is cut off"),
        ("package://no-such-package/a.csv", "pip install no-such-package"),
        ("mock://bucket/a.csv", "only local files"),
        ({"id": []}, "no rows"),
        ({"id": [1], "x": [1, 2]}, "'id' has 1 and 'x' has 2"),
    ],
)
def test_sources_that_cannot_be_read(tmp_path, monkeypatch, source, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.csv").write_text("id\n1\n")
    (tmp_path / "empty").mkdir()
    pq.write_table(pa.table({"id": [1]}), "cut")
    (tmp_path / "cut").write_bytes((tmp_path / "cut").read_bytes()[:-20])

    with pytest.raises(DataError, match=message):
        read(Dataset(source), ID)


def test_a_file_in_an_installed_package():
    iris = Dataset(
        "package://scikit-learn/sklearn/datasets/data/iris.csv", names=[*"abcde"], skip_rows=1
    )

    assert np.bincount(read(iris, Field("e", "integer"))).tolist() == [50, 50, 50]


def test_fields_that_are_not_asked_for_are_not_read():
    assert read(Dataset({"id": [1], "junk": [object()], "y": [None]}, "y"), ID) == [1]


@pytest.mark.parametrize(
    ("values", "label_map", "kind", "expected"),
    [
        ([" >50K", "NA"], {">50K": 1, "NA": 0}, "integer", [1, 0]),
        (["1.0", "2"], {1: "a", 2: "b"}, "string", [b"a", b"b"]),
        ([-1, 1], {"-1": 0, "+1": 1}, "float", [0, 1]),
        (np.array([0.1, 2.0], np.float32), {0.1: 0, 2: 1}, "integer", [0, 1]),
        ([True, False], {True: "yes", False: "no"}, "string", [b"yes", b"no"]),
        ([["a", "b"], []], {"a": 1, "b": 0}, "integer", [[1, 0], []]),
    ],
)
def test_label_map_survives_json(values, label_map, kind, expected):
    data = Dataset({"y": values}, "y", label_map=label_map)
    again = Dataset.from_options(data.source, json.loads(json.dumps(data.options())))

    label = Field(SOLE_LABEL, kind, label=True)
    assert read(data, label) == read(again, label) == expected


def test_a_label_outside_the_map_is_refused():
    data = Dataset({"y": [">50K", ">50K."]}, "y", label_map={">50K": 1})

    with pytest.raises(DataError, match=r"row 1: the label 'y' is '>50K\.'.*Did you mean '>50K'"):
        read(data, LABEL)


def test_dict_labels_with_a_threshold_on_one():
    data = Dataset({"a": [15, 16], "b": [15, 16]}, ["a", "b"], label_threshold={"a": 15})

    assert read(data, *(Field(key, "float", label=True) for key in "ab")) == [[0, 1], [15, 16]]
    with pytest.raises(DataError, match="takes one label"):
        read(data, LABEL)


def test_missing_labels_are_refused_or_counted_once(tmp_path, caplog):
    (tmp_path / "a.csv").write_text("id,y\n1,20\nbad,NA\n3,15\n2.5,1\n")
    data = Dataset(tmp_path / "a.csv", "y", label_threshold=15)
    skipping = data.replace(skip_missing_labels=True)

    with pytest.raises(DataError, match=r"line 3: the label 'y' is missing.*skip_missing_labels"):
        read(data, LABEL)
    with pytest.raises(DataError, match="line 5: the feature 'id'"):
        read(skipping, ID, LABEL)
    assert read(skipping, LABEL) == read(skipping, LABEL) == [1, 0, 0]
    assert caplog.text.count("skipped 1 of the 4 rows") == 1


def test_reading_for_ever_stops_when_no_row_has_a_label():
    data = Dataset({"id": [1], "y": [float("nan")]}, "y", skip_missing_labels=True)

    with pytest.raises(DataError, match="no row with a label"):
        id_batches(data, [ID, LABEL], epochs=None)


def test_split_is_evenly_spaced_and_kept_in_the_options():
    train, held_out = Dataset({"id": np.arange(5000)}).split(0.2)
    options = json.loads(json.dumps(held_out.replace(batch_size=7).options()))

    assert read(held_out, ID) == list(range(4, 5000, 5))
    assert read(train, ID) == [i for i in range(5000) if i % 5 != 4]
    assert read(train.split(0.25)[1], ID) == list(range(3, 5000, 5))
    assert read(Dataset.from_options(train.source, options), ID) == read(held_out, ID)
    assert (train.estimated_rows(), held_out.estimated_rows()) == (4000, 1000)
    del options["split"]
    assert len(read(Dataset.from_options(train.source, options), ID)) == 5000


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_rows_are_estimated(tmp_path, pack):
    values = np.random.default_rng(0).integers(10**6, size=60_000)
    (tmp_path / "a").write_bytes(pack("\n".join(["id", *map(str, values)]).encode()))

    assert Dataset(tmp_path / "a").estimated_rows() == pytest.approx(60_000, rel=0.1)


def test_fingerprint_follows_the_batches(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/x.csv").write_text("id\n1\n2\n")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    data = Dataset(tmp_path / "a")
    first = data.fingerprint()
    changes = [{"seed": 1}, {"shuffle": True}, {"batch_size": 3}, {"na_values": ["1"]}]
    others = [*(data.replace(**change) for change in changes), *data.split(0.5)]
    others += [Dataset({"id": [1, 2]}), Dataset({"id": [1, 3]})]

    assert Dataset(tmp_path / "b", epochs=9, cache_bytes=0).fingerprint() == first
    assert len({first, *(other.fingerprint() for other in others)}) == 9
    (tmp_path / "a/x.csv").write_text("id\n1\n3\n")
    assert data.fingerprint() != first


@pytest.mark.parametrize(
    "arguments",
    [
        {"source": 3},
        {"batch_size": 0},
        {"epochs": 1.5},
        {"shuffle": "no"},
        {"format": "parqet"},
        {"names": "a,b"},
        {"names": ["a", "a"]},
        {"delimiter": ""},
        {"encoding": "rot13"},
        {"decimal": ";"},
        {"separators": "|"},
        {"label_map": {"a": [1]}},
        {"label_threshold": "15"},
        {"label_threshold": 1, "label_map": {"a": 1}},
    ],
    ids=str,
)
def test_bad_arguments_are_named(arguments):
    with pytest.raises(ConfigError, match=next(iter(arguments))):
        Dataset(**{"source": "a.csv", "label": "y", **arguments})
