"""A `Dataset` reads the same rows from a store as from a local folder."""

import bz2
import gzip
import io
import sys
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pyarrow import parquet

import estimators as es
from estimators.data import Field
from estimators.files import as_path
from tests.data.reading import ID, example, ids, read, tfrecord
from tests.stores.proxy import proxy

IDS = list(range(60_000))
TABLE = pa.table({"id": IDS, "other": np.random.default_rng(0).random(len(IDS))})
CSV = b"id\n" + b"".join(b"%d\n" % number for number in IDS)


def ids_in(source, **options):
    return read(es.Dataset(source, **options), ID)


def written(write):
    write(file := io.BytesIO())
    return file.getvalue()


def write_zip(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("a.csv", CSV)


def write_arrow(file):
    with pa.ipc.new_file(file, TABLE.schema) as writer:
        writer.write_table(TABLE, 25_000)


FORMATS = {
    "csv": lambda: CSV,
    "gz": lambda: gzip.compress(CSV),
    "bz2": lambda: bz2.compress(CSV),
    "zst": lambda: pa.compress(CSV, "zstd", asbytes=True),
    "zip": lambda: written(write_zip),
    "parquet": lambda: written(lambda file: parquet.write_table(TABLE, file, 25_000)),
    "arrow": lambda: written(write_arrow),
    "jsonl": lambda: b"".join(b'{"id": %d}\n' % number for number in IDS),
    "tfrecord": lambda: tfrecord(example({"id": [number]}) for number in IDS),
}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr("estimators.files.download._PIECE_BYTES", 50_000)


@pytest.mark.parametrize("suffix", FORMATS)
def test_every_format_gives_the_rows_and_the_shuffle_of_a_local_file(url, bucket, suffix):
    Path(f"a.{suffix}").write_bytes(FORMATS[suffix]())
    bucket.put(f"a.{suffix}", Path(f"a.{suffix}"))
    options = {"batch_size": 8192, "shuffle": True, "seed": 1}

    shuffled = ids(es.Dataset(f"{url}/a.{suffix}", **options))

    assert ids_in(f"{url}/a.{suffix}") == IDS
    assert shuffled == ids(es.Dataset(f"a.{suffix}", **options)) != IDS


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("", [0, 1, 2, 3, 4]),
        ("/", [0, 1, 2, 3, 4]),
        ("/a", [0, 1]),
        ("/*.csv", [2, 4]),
        ("/*/1.csv", [1]),
        ("/**/[0-3].csv", [0, 1, 3]),
        ("/a/**", [0, 1]),
        ("/é +%20#[1].csv", [4]),
    ],
)
def test_folders_and_globs_name_the_same_files_as_locally(url, bucket, pattern, expected):
    names = ["a/0.csv", "a/1.csv", "a-b.csv", "b/c/3.csv", "é +%20#[1].csv"]
    for number, name in enumerate([*names, "_SUCCESS", "a/.hidden/0.csv", "_temporary/1.csv"]):
        Path("local", name).parent.mkdir(parents=True, exist_ok=True)
        Path("local", name).write_text(f"id\n{number}\n")
        bucket.put(name, Path("local", name))

    assert ids_in(url + pattern) == ids_in("local" + pattern) == expected


def test_the_names_of_folders_are_fields(url, bucket):
    bucket.put("city=New%20York/a.csv", b"id\n1\n")
    bucket.put("city=Oslo/a.csv", b"id\n2\n")

    assert read(es.Dataset(url), Field("city", "text")) == [b"New York", b"Oslo"]


def test_parquet_fetches_a_few_ranges_and_not_the_file(url, port, bucket, monkeypatch):
    wide = pa.table({"id": IDS, **{f"x{i}": TABLE["other"] for i in range(10)}})
    bucket.put("a.parquet", written(lambda file: parquet.write_table(wide, file)))
    requests = []

    with proxy(port, lambda method, _: requests.append(method)) as through:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{through}")
        assert ids_in(f"{url}/a.parquet") == IDS

    assert requests.count("GET") == 3  # The first bytes, the footer and the column.


def test_a_file_that_is_replaced_is_an_error_within_a_pass_and_other_data_after(url, bucket):
    bucket.put("a.parquet", FORMATS["parquet"]())
    data = es.Dataset(f"{url}/a.parquet")
    before = data.fingerprint()
    [fragment, *_] = data._open().fragments

    bucket.put("a.parquet", written(lambda file: parquet.write_table(TABLE[::-1], file)))

    with pytest.raises(es.DataError, match=r"a\.parquet: it was changed"):
        [load() for _, load in fragment.walk(("other",), 1)]
    assert data.fingerprint() != before
    assert read(data, ID) == IDS[::-1]
    bucket.delete("a.parquet")
    with pytest.raises(es.DataError, match=r"a\.parquet: No such file"):
        [load() for _, load in fragment.walk(("other",), 1)]


def test_mistakes_say_what_to_do(url, bucket, monkeypatch):
    bucket.put("train.csv", b"id\n1\nx\n")

    for source, message in [
        (f"{url}/trian.csv", "does not exist. Did you mean 'train.csv'"),
        (f"{url}/*.parquet", f"No file matches {url}"),
        (f"{url}/train.csv", f"{url}/train.csv, line 3"),
        ("s3://no-such-bucket/a.csv", "NoSuchBucket"),
        ("s3://", "s3://BUCKET"),
    ]:
        with pytest.raises(es.DataError, match=message):
            ids_in(source)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(es.DataError, match="refuses these credentials"):
        ids_in(url)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "a new client")
    monkeypatch.setitem(sys.modules, "obstore", None)
    with pytest.raises(es.DataError, match=r"pip install 'jax-estimators\[cloud\]'"):
        ids_in(url)


@settings(max_examples=20, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(st.none() | st.integers(0, 400_000), st.integers(0, 300_000))))
def test_seeks_and_reads_are_those_of_a_file_in_memory(url, bucket, moves):
    bucket.put("a", CSV)
    expected = io.BytesIO(CSV)

    with as_path(f"{url}/a").open() as file:
        for offset, size in moves:
            if offset is not None:
                assert file.seek(offset) == expected.seek(offset)
            assert file.read(size) == expected.read(size)


@pytest.mark.parametrize("root", ["gs://logs", "abfs://logs@account.dfs.core.windows.net"])
def test_the_urls_of_other_stores_keep_their_bucket(root):
    """Nothing here makes a client, which could look for credentials."""
    assert as_path(Path(f"{root}/a/b.csv")).parts == (root, "a", "b.csv")
