"""No row is dropped, doubled or invented, and ordinary files are read or named."""

import bz2
import gzip
import io
import lzma
import os
import random
import shutil
import sqlite3
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import orc
from typer.testing import CliRunner

import estimators as es
from estimators import feature_column as fc
from estimators.cli.app import app
from estimators.data import Dataset, Field
from estimators.data.dataset import for_prediction
from estimators.errors import DataError
from tests.data.reading import ID, example, ids, read, tfrecord

X = Field("x", "string")


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(content, label=None, **arguments):
    Path("t").write_bytes(content.encode() if isinstance(content, str) else content)
    return Dataset("t", label, **arguments)


def run(*arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    return result


def test_a_blank_row_is_predicted_but_not_trained_on(caplog):
    frame = pd.DataFrame({"x": [None, 1, None, 3, None], "y": [None, 2, None, 4, None]})
    frame.to_csv("t.csv", index=False)
    data = Dataset("t.csv", "y")
    model = es.LinearRegressor([fc.numeric_column("x", default_value=0)], model_dir="run")

    export = es.load(model.train(data).export("export"))

    assert caplog.text.count("t.csv: skipped 3 lines of nothing but delimiters") == 1
    expected = [row["predictions"][0] for row in model.predict(frame)]
    for found in (model.predict(data), model.predict("t.csv"), export.predict(data)):
        assert [row["predictions"][0] for row in found] == pytest.approx(expected)
    assert len(run("predict", "run", "t.csv").stdout.splitlines()) == 6
    assert model.evaluate(data)["label/mean"] == 3
    assert [row["x"] for row in model.predict(data.split(0.5)[1], keep="x")] == ["3.0"]


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("width", [1, 2, 3])
@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_blank_rows_keep_their_places(monkeypatch, caplog, end, width, header, pack):
    monkeypatch.setattr("estimators.data.formats.csv._SCAN_BYTES", 37)
    monkeypatch.setattr("estimators.data.formats.record_file.CHUNK_BYTES", 20)
    rng = random.Random(width)
    values = [None, *(rng.choice([None, i]) for i in range(300)), None]
    names = ["id", "x", "z"][:width]
    lines = [names, *([value] * width for value in values)]
    text = "".join(",".join("" if v is None else str(v) for v in line) + end for line in lines)
    options = {} if header else {"names": names, "skip_rows": 1}
    saved(pack(text.encode()))
    twice = Dataset(["t", "t"], shuffle_buffer=512, **options)

    assert read(for_prediction(twice), ID) == values * 2
    assert "delimiters" not in caplog.text
    assert read(twice, ID) == [value for value in values if value is not None] * 2
    if header and width > 1:
        assert f"skipped {2 * values.count(None)} lines" in caplog.text


def test_only_a_full_width_line_is_a_blank_row():
    assert read(for_prediction(saved("id,x,z\n\n,\n1,a,b\n , ,\n,,,\n,,")), ID) == [1, None, None]
    assert read(for_prediction(saved(",\n1,a\n", names=["id", "x"])), ID) == [None, 1]
    assert read(for_prediction(saved('id\n""\n1\n')), ID) == [None, 1]
    with pytest.raises(DataError, match="line 4: the feature 'id'"):
        read(for_prediction(saved("id\n\n\na\n1\n")), ID)
    with pytest.raises(DataError, match="line 1 is empty"):
        read(for_prediction(saved("\n1\n", names=["id"])), ID)


@pytest.mark.parametrize(
    ("content", "keys"),
    [
        ("# of rooms,price\n1,2\n3,4\n", ["# of rooms", "price"]),
        ("# of rooms,price\n1,2\n", ["# of rooms", "price"]),
        ("# of rooms\n1\n3\n", ["# of rooms"]),
        ("Sales\n# of rooms,city\nfew,Rome\nmany,Rome\n", ["# of rooms", "city"]),
        ("# Sales, by year\nid,x\n1,2\n", ["id", "x"]),
        ("# Sales, by year\nid,2020\n1,2\n3,4\n", ["id", "2020"]),
        ("# Sales, by city\ncity,x\nRome,a\nRome,b\n", ["city", "x"]),
    ],
)
def test_a_number_sign_starts_a_header_or_a_comment(content, keys):
    assert saved(content).keys() == keys


def test_numpys_header_is_matched():
    np.savetxt("t", [[1, 2], [3, 4]], "%d", ",", header="id,x")

    assert read(Dataset("t"), ID) == [1, 3]


def test_a_glob_leaves_out_hidden_folders_that_it_does_not_name():
    for number, folder in enumerate(["_t", "_t/a", "_t/_temporary/0", "_t/a/.b", "_t/a/_t"]):
        os.makedirs(folder, exist_ok=True)
        Path(folder, "part.csv").write_text(f"id\n{number}\n")

    assert read(Dataset("_t/**/*.csv"), ID) == read(Dataset("./_t/**"), ID) == [1, 0]
    assert read(Dataset("_t/*/_t/*.csv"), ID) == [4]


def _parquet(rows):
    return pd.DataFrame({"id": rows}).to_parquet(row_group_size=20_000)


WRITERS = {
    "csv": lambda rows: b"id\n" + b"".join(b"%d\n" % i for i in rows),
    "gzip": lambda rows: gzip.compress(WRITERS["csv"](rows), 1),
    "tfrecord": lambda rows: tfrecord([example({"id": [rows[0]]})]) * len(rows),
    "parquet": _parquet,
}


@pytest.mark.parametrize("form", WRITERS)
@pytest.mark.parametrize("change", ["cut", "grown", "replaced", "removed"])
def test_a_file_that_changes_while_it_is_read_is_an_error(monkeypatch, form, change):
    monkeypatch.setattr("estimators.data.formats.record_file.CHUNK_BYTES", 1 << 12)
    monkeypatch.setattr("estimators.data.threads.count", lambda: 1)
    content = WRITERS[form](range(100_000, 300_000))
    Path("other").write_bytes(content)
    os.utime("other", (1, 1))
    blocks = saved(content).blocks([ID])
    next(blocks)

    if change in ("cut", "grown"):
        os.truncate("t", len(content) + (7 if change == "grown" else -7))
    else:
        os.replace("other", "t") if change == "replaced" else os.remove("t")

    with pytest.raises(DataError, match=r"t (was changed or removed|can no longer be read)"):
        list(blocks)


def _large_file():
    Path("t.csv").write_text("x,y\n" + "0.12345678,0\n" * 1_000_000)
    return Dataset("t.csv", "y")


def test_the_fingerprint_sees_a_mended_row_but_no_copy():
    data = _large_file()
    before = data.fingerprint()
    shutil.copyfile("t.csv", "copy.csv")
    with open("t.csv", "r+b") as file:
        file.seek(4 + 13 * 10_000 + 11)
        file.write(b"1")

    assert Dataset("copy.csv", "y").fingerprint() == before != data.fingerprint()


def test_a_run_of_the_first_release_resumes(monkeypatch):
    data = _large_file().replace(batch_size=250_000)
    model = es.LinearRegressor([fc.numeric_column("x")])
    with monkeypatch.context() as patch:
        patch.setattr(Dataset, "fingerprint", lambda _: "ab3193c314418e2060e7ffa2c7ae8df6")
        model.train(data, [es.StopAtStepHook(last_step=3)])

    assert model.train(data).get_variable_value("global_step") == 4


def test_rows_may_lack_their_last_fields():
    content = "id,z,x\n1,a,b\n2\n3,c\n4,d,e\n"

    assert read(saved(content, allow_short_rows=True), ID, X) == [
        [1, 2, 3, 4],
        [b"b", None, None, b"e"],
    ]
    with pytest.raises(DataError, match=r"line 3: .*allow_short_rows=True"):
        read(saved(content), ID)
    with pytest.raises(DataError, match=r"line 6: expected 3 fields"):
        read(saved(content + "5,a,b,c\n", allow_short_rows=True), ID)


def test_short_rows_are_not_confused_with_rows_that_lack_the_label():
    data = saved("1,a\n2\n", "y", names=["y", "id", "x"], allow_short_rows=True)

    with pytest.raises(DataError, match="may lack the label, or their last fields"):
        read(for_prediction(data), ID)


def test_the_delimiter_of_short_rows_is_detected():
    assert saved("0\t0\tp\tq\n1\t1\n2\t2\tp\n").keys() == ["0", "0", "p", "q"]


@pytest.mark.parametrize("footer", ["Total,9", "(3 rows)\n", "\r\nTotal,9\r\n"])
@pytest.mark.parametrize("rows", [3, 40_000])
def test_a_footer_is_named_and_skipped(footer, rows):
    content = "id,x\n" + "".join(f"{i},a\n" for i in range(rows)) + footer
    data = saved(content, skip_footer=len(footer.splitlines()), shuffle=True)

    assert read(data, ID) == sorted(ids(data)) == list(range(rows))
    with pytest.raises(DataError, match="skip_footer="):
        read(saved(content), ID)


@pytest.mark.parametrize("content", ['"id" "x"\n"1" 7 "a"\n"2" 8 "b"\n', "id\tx\nr\t7\ta\ns\t8\tb"])
def test_a_header_may_lack_its_first_name(content, caplog):
    assert read(saved(content), ID, X) == [[7, 8], [b"a", b"b"]]
    assert "one name short" in caplog.text


def test_a_first_field_that_repeats_does_not_name_the_rows():
    with pytest.raises(DataError, match="expected 2 fields"):
        read(saved("id,x\n1,5,a\n1,6,b\n"), ID)


def _archive(*names):
    with zipfile.ZipFile("t.csv", "w") as archive:
        for name in names:
            archive.writestr(name, "id\n1\n")


def _database():
    connection = sqlite3.connect("t.csv")
    connection.execute("create table t (id)")
    connection.close()


def _tar():
    with tarfile.open("t.csv", "w:gz") as archive:
        archive.addfile(tarfile.TarInfo("a.csv"), io.BytesIO())


TABLE = pa.table({"id": [1, 2]})
FOREIGN = {
    "xlsx": lambda: _archive("[Content_Types].xml", "xl/workbook.xml"),
    "xls": lambda: Path("t.csv").write_bytes(bytes.fromhex("d0cf11e0a1b11ae1") + bytes(99)),
    "ORC": lambda: orc.write_table(TABLE, "t.csv"),
    "Feather": lambda: Path("t.csv").write_bytes(b"FEA1" + bytes(99)),
    "Avro": lambda: Path("t.csv").write_bytes(b"Obj\x01\x04\x16avro.schema"),
    "SQLite": _database,
    "JSON": lambda: TABLE.to_pandas().to_json("t.csv", orient="records"),
    "LIBSVM": lambda: Path("t.csv").write_text("+1 3:0.5 10:1\n-1 1:2e-3\n"),
    "tar": _tar,
}


@pytest.mark.parametrize("name", FOREIGN)
def test_a_format_that_is_not_read_is_named(name):
    FOREIGN[name]()

    with pytest.raises(DataError, match=rf"t.csv is .*\b{name}\b.*, a format that is not read"):
        Dataset("t.csv").keys()


def test_a_header_that_starts_like_another_format_is_text():
    assert saved("ORC,id\n1,2\n").keys() == ["ORC", "id"]


def _zstd(data):
    skippable = b"\x50\x2a\x4d\x18\x01\0\0\0?"
    return skippable + pa.compress(data, "zstd", asbytes=True)


def _padded_xz(data):
    return lzma.compress(data) + bytes(8)


@pytest.mark.parametrize("pack", [gzip.compress, bz2.compress, lzma.compress, _padded_xz, _zstd])
def test_every_member_of_a_compressed_file_is_read_or_refused(pack):
    first = pack(b"id\n1\n") + pack(b"")
    last = pack(b"2\n")

    assert read(saved(first + last), ID) == [1, 2]
    for damaged in (b"?" + last[1:], last[: len(last) // 2 + 3]):
        with pytest.raises(DataError, match="cut off or damaged"):
            read(saved(first + damaged), ID)


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_a_zip_file_may_not_hold_one_name_twice():
    _archive("a.csv", "a.csv")

    with pytest.raises(DataError, match="several files of one name"):
        Dataset("t.csv").keys()


@pytest.mark.parametrize("header", ["a,b,c,y", "number,a,b,c,y"])
def test_a_model_predicts_on_its_own_training_file_and_on_one_with_no_footer(header):
    rows = "".join(f"{i},{i % 3},{i % 5},{i % 7},{i % 2}\n" for i in range(40))
    Path("t.csv").write_text(f"{header}\n{rows}(40 rows)\n")
    Path("new.csv").write_text(f"{header}\n{rows}")
    Path("c.yaml").write_text("""
model_dir: run
data: {train: t.csv, names: [row, a, b, c, y], skip_rows: 1, skip_footer: 1, label: y}
columns: {x: {type: numeric, for_each: [row, a, b, c]}}
model: {type: LinearClassifier, feature_columns: [x]}
""")
    run("train", "c.yaml")

    for file in ("t.csv", "new.csv"):
        lines = run("predict", "run", file, "--keep", "row", "--only", "logits").stdout
        assert pd.read_csv(io.StringIO(lines))["row"].tolist() == list(range(40))
