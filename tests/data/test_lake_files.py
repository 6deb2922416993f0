"""Hive's folders, JSON Lines, Arrow files and structs."""

import gzip
import json

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

from estimators.data import Dataset, Field, from_arrays
from estimators.data.formats.temp_store import TempStore
from estimators.errors import DataError
from tests.data.reading import ID, id_batches, ids, read

WORD = Field("k", "string")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(content, name="t.jsonl", **options):
    with open(name, "wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
    return Dataset(name, **options)


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.mark.parametrize("form", ["parquet", "csv", "ipc"])
def test_the_keys_of_folders_are_fields(form):
    cities = ["New York", "a/b=c", "é", None]
    table = pa.table({"id": range(12), "k": cities * 3, "hour": [7] * 6 + [10] * 6})
    pyarrow.dataset.write_dataset(
        table, "logs", format=form, partitioning=["hour", "k"], partitioning_flavor="hive"
    )
    data = Dataset("logs")

    rows = sorted(zip(*read(data, ID, WORD, Field("hour", "float")), strict=True))

    assert data.keys() == ["id", "hour", "k"]
    assert rows == [
        (i, k and k.encode(), h) for i, k, h in zip(*table.to_pydict().values(), strict=True)
    ]
    assert read(Dataset("logs/hour=7"), Field("hour", "any")) == [7] * 6


def test_a_field_in_the_file_wins_over_its_folder_and_one_in_neither_is_an_error(tmp_path):
    for name, text in {
        "k=a/t.csv": "id,k\n1,own\n",
        "k=b/t.csv": "id\n2\n",
        "z/t.csv": "id\n3\n",
    }.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)

    assert read(Dataset("k=*"), WORD) == [b"own", b"b"]
    before = Dataset("k=*").fingerprint()
    (tmp_path / "k=b").rename("k=c")
    assert Dataset("k=*").fingerprint() != before
    with pytest.raises(DataError, match=r"z/t\.csv has no field 'k'"):
        read(Dataset("."), WORD)


NESTED = [
    {"user": {"age": 31, "home": {"k": "a"}}, "seen": [{"id": 1}, {"id": 2}], "y": 0},
    {"user": None, "seen": [], "y": 1},
    {"user": {"age": None, "home": None}, "seen": None, "y": 1},
]


def test_struct_fields_are_the_same_from_every_carrier():
    table = pa.Table.from_pylist(NESTED)
    pq.write_table(table, "t.parquet")
    feather.write_feather(table, "t.arrow")
    saved(lines(NESTED))
    saved(lines(row | {"y": y} for row, y in zip(NESTED, [0, "a", 1], strict=True)), "mixed")
    in_memory = [table, table.to_pandas(), pl.from_arrow(table), table.to_pydict()]
    fields = [Field("user.age", "integer"), Field("user.home.k", "string"), Field("seen.id", "any")]
    expected = [[31, None, None], [b"a", None, None], [[1, 2], [], None]]

    for source in ["t.parquet", "t.arrow", "t.jsonl", "mixed", *in_memory]:
        assert read(Dataset(source), *fields) == expected
        assert {field.key for field in fields} <= set(Dataset(source).keys())
    for features in in_memory:
        columns = from_arrays(features, None, fields).columns
        assert [columns[field].to_pylist() for field in fields] == expected


def test_an_exact_name_wins_over_a_struct_field():
    rows = [{"user": {"id": 1, "age": 2}, "user.id": 3}]
    pq.write_table(pa.Table.from_pylist(rows), "t.parquet")

    for data in [Dataset("t.parquet"), saved(lines(rows)), Dataset(pa.Table.from_pylist(rows))]:
        assert read(data, Field("user.id", "integer"), Field("user.age", "integer")) == [[3], [2]]
    with pytest.raises(DataError, match=r"has no field 'user'.*'user\.id'"):
        read(Dataset("t.parquet"), Field("user", "integer"))


def _stream(table, name, rows=300):
    with pa.ipc.new_stream(name, table.schema) as writer:
        writer.write_table(table, rows)


WRITERS = {
    "jsonl": lambda table, name: saved(lines(table.to_pylist()), name),
    "gzip": lambda table, name: saved(gzip.compress(lines(table.to_pylist()).encode()), name),
    "feather": feather.write_feather,
    "stream": _stream,
    "polars": lambda table, name: pl.from_arrow(table).write_ipc(name),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_new_format_is_detected_split_shuffled_shared_and_resumed(name):
    WRITERS[name](pa.table({"id": range(1000)}), "data")
    data = Dataset("data", shuffle_buffer=256, shuffle=True, batch_size=64)
    batches = id_batches(data)

    assert read(data.split(0.2)[1], ID) == list(range(4, 1000, 5))
    assert sorted(ids(data)) == list(range(1000)) != ids(data)
    assert sorted(ids(data, share=(1, 2))) == list(range(500, 1000))
    assert id_batches(data, start=batches[6][1]) == batches[7:]


def test_views_of_text_are_read_and_take_no_more_temporary_space_than_the_text(monkeypatch):
    words = [f"a word too long to lie within its view: {n}" for n in range(5000)]
    tags = pa.array([None, *([word] for word in words[1:])], pa.large_list(pa.string_view()))
    table = pa.table({"k": pa.array(words, pa.string_view()), "tags": tags})
    _stream(table, "t.arrow", rows=5000)
    sizes = []
    put = TempStore.put
    monkeypatch.setattr(
        TempStore, "put", lambda own, data: sizes.append(len(data)) or put(own, data)
    )

    for source in (table, "t.arrow"):
        found = read(Dataset(source), WORD, Field("tags", "string"))
        assert found[0] == [word.encode() for word in words]
        assert found[1] == [None, *([word] for word in found[0][1:])]
    assert 1 < sum(sizes) / (2 * len("".join(words))) < 1.5


def test_a_cut_off_arrow_file_is_refused(tmp_path):
    feather.write_feather(pa.table({"id": range(1000)}), "t.arrow")

    with pytest.raises(DataError, match="cut cannot be read as Arrow"):
        read(saved((tmp_path / "t.arrow").read_bytes()[:-20], "cut"), ID)


@pytest.mark.parametrize(
    ("value", "word"),
    [
        (7, b"7"),
        (7.0, b"7"),
        (2**53 + 1, b"9007199254740993"),
        (2**64 - 1, b"18446744073709551615"),
        (True, b"True"),
        ("007", b"007"),
        ("2024-01-31T05:00:00+01:00", b"2024-01-31T05:00:00+01:00"),
        (None, None),
    ],
)
@pytest.mark.filterwarnings("ignore:The first records")
def test_a_value_in_json_does_not_depend_on_the_other_lines(value, word):
    for other in [{}, {"k": None}, {"k": 1}, {"k": 1.0}, {"k": "a"}, {"k": False}, {"k": value}]:
        # The second file's types are settled before the value comes.
        for first in [other, other | {"padding": "x" * 130_000}]:
            rows = [first | {"id": 0}, {"k": value, "padding": "x" * 2000}]
            assert read(saved(lines(rows)), WORD)[1] == word, other


def test_json_lines_as_people_save_them():
    text = '\n {"id": 1}\r\n \r\n{"id": 2}'

    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        assert read(saved(text.encode(encoding), f"{encoding}.jsonl"), ID) == [1, 2]
    assert read(saved(f"```jsonl\n{text}\n```\n", skip_rows=1, skip_footer=1), ID) == [1, 2]


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ('{"id": 2', "this is not valid JSON"),
        ('{"id": 2} {"id": 3}', "this is not valid JSON"),
        ("null", "'null' is no object"),
        ('{"id": "two"}', "the feature 'id' should be a whole number"),
        ('{"id": {"a": 1}}', "'id' is an object"),
    ],
)
@pytest.mark.parametrize("before", [1, 15_000])
def test_an_error_in_json_lines_names_its_line(line, problem, before):
    with pytest.raises(DataError, match=f"t.jsonl, line {before + 2}: {problem}"):
        read(saved('{"id": 1}\n' * before + f'\n{line}\n{{"id": 4}}\n'), ID)


def test_json_that_pandas_writes_by_default_is_not_taken_for_one_row():
    data = saved(pd.DataFrame({"id": [1, 2]}).to_json())

    with pytest.raises(DataError, match="'id' is an object"), pytest.warns(match="have no 'id'"):
        read(data, ID)


def test_json_files_in_a_folder_are_read_only_when_the_format_is_named():
    saved('{"id": 1}\n', "part-0.json")

    assert read(Dataset(".", format="jsonl"), ID) == read(Dataset("part-0.json"), ID) == [1]
    with pytest.raises(DataError, match="format='jsonl'"):
        Dataset(".").keys()
