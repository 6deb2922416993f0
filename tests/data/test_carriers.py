"""One value means one thing, whatever carries it: a frame, Parquet, CSV or a request."""

import datetime as dt
import itertools
import json
import subprocess
import sys
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from starlette.testclient import TestClient

import estimators as es
from estimators import feature_column as fc
from estimators.checkpoint import write_checkpoint
from estimators.plugins import Field
from estimators.serving import create_app

ROWS = 12


def arrow_columns(random):
    """Each has a null, which makes pandas store integers as floats and booleans as objects."""
    small = random.integers(0, 100, ROWS).tolist()
    large = [10**10, 10**5, *random.integers(-(10**14), 10**14, ROWS - 2).tolist()]
    seconds = random.integers(0, 2 * 10**9, ROWS).tolist()
    micros = [s * 10**6 + int(random.choice([0, 500_000, 123_456])) for s in seconds]
    words = [f"w{n}é" for n in small]
    typed = {
        "bool": ([n % 2 == 0 for n in small], pa.bool_()),
        "int8": (small, pa.int8()),
        "uint32": (small, pa.uint32()),
        "int64": (large, pa.int64()),
        "whole float": (list(map(float, large)), pa.float64()),
        "float32": (list(map(float, small)), pa.float32()),
        "decimal": ([Decimal(n) for n in large], pa.decimal128(20, 0)),
        "cents": ([Decimal(n) / 4 for n in small], pa.decimal128(9, 2)),
        "date": (small, pa.date32()),
        "midnight": ([n * 86_400_000 for n in small], pa.timestamp("ms")),
        "seconds": (seconds, pa.timestamp("s")),
        "micros": (micros, pa.timestamp("us")),
        "nanos": ([n * 1000 for n in micros], pa.timestamp("ns")),
        "utc": (micros, pa.timestamp("us", "UTC")),
        "oslo": (micros, pa.timestamp("us", "Europe/Oslo")),
        "clock": ([n % 86_400_000_000 for n in micros], pa.time64("us")),
        "text": (words, pa.string()),
        "large text": (words, pa.large_string()),
        "category": (words, pa.dictionary(pa.int8(), pa.string())),
        "postcode": ([f"{n:03}" for n in small], pa.string()),
    }
    return pa.table(
        {name: pa.array([*own[:-1], None], kind) for name, (own, kind) in typed.items()}
    )


def carriers(table, folder):
    frame, polars = table.to_pandas(), pl.from_arrow(table)
    writers = {
        "arrow.parquet": lambda path: pq.write_table(table, path),
        "arrow.csv": lambda path: pyarrow.csv.write_csv(table, path),
        "pandas.parquet": frame.to_parquet,
        "pandas.csv": lambda path: frame.to_csv(path, index=False),
        "polars.parquet": polars.write_parquet,
        "polars.csv": polars.write_csv,
        "arrow.feather": lambda path: pyarrow.feather.write_feather(table, path),
        "pandas.feather": frame.to_feather,
        "polars.arrow": polars.write_ipc,
        "polars.arrows": polars.write_ipc_stream,
        "polars.jsonl": polars.write_ndjson,
        "python.jsonl": lambda path: path.write_text(
            "\n".join(json.dumps(row, default=str) for row in table.to_pylist())
        ),
        "polars.tsv": lambda path: polars.write_csv(path, separator="\t"),
    }
    for name, write in writers.items():
        write(folder / name)
    return {"table": table, "pandas": frame, "polars": polars} | {n: folder / n for n in writers}


def model_of_ids(keys, source, **options):
    """Returns a trained model that predicts the id of each field."""
    columns = [fc.categorical_column_with_hash_bucket(key, 2**16) for key in keys]

    def rows(key, shape, dtype):
        return 1.0 + np.arange(shape[0], dtype=np.float32)[:, None]

    tables = [fc.embedding_column(c, 1, initializer=rows, trainable=False) for c in columns]

    def model_fn(features, labels, mode, params):
        ids = {c.categorical_column.key: es.input_layer(features, [c])[:, 0] for c in tables}
        return es.EstimatorSpec(mode, ids, es.linear_model(features, columns[:1]) ** 2)

    model = es.Estimator(model_fn, feature_columns=[*tables, columns[0]], **options)
    return model.train(es.Dataset(source, "y"))


def ids(model, source):
    batch = next(model.predict(es.Dataset(source), yield_single_examples=False))
    return {key: own.tolist() for key, own in batch.items()}


@pytest.mark.parametrize(
    ("seed", "trained_on"),
    list(enumerate(["table", "arrow.csv", "pandas.csv", "polars.csv", "polars.jsonl"])),
)
def test_a_table_predicts_the_same_from_every_writer_and_format(seed, trained_on, tmp_path):
    table = arrow_columns(np.random.default_rng(seed))
    sources = carriers(table.append_column("y", [[0] * ROWS]), tmp_path)

    model = model_of_ids(table.column_names, sources[trained_on])

    expected = ids(model, sources[trained_on])
    for name, source in sources.items():
        assert ids(model, source) == expected, name
    for key, own in expected.items():
        codes = pd.factorize(pd.Series(table[key].to_pylist(), dtype=object))[0]
        assert len(set(zip(codes, own, strict=True))) == len(set(codes)) == len(set(own)), key
    for row in range(ROWS):
        alone = ids(model, table.slice(row, 1))
        assert alone == {key: own[row : row + 1] for key, own in expected.items()}


def test_numbers_are_the_same_from_every_writer_and_format(tmp_path):
    table = arrow_columns(np.random.default_rng(0)).append_column("y", [[0] * ROWS])
    keys = ["bool", "int8", "int64", "whole float", "float32", "decimal", "cents"]
    fields = [Field(key, "float") for key in keys]

    for name, source in carriers(table, tmp_path).items():
        block = next(es.Dataset(source).blocks(fields))
        for field in fields:
            expected = [None if x is None else float(x) for x in table[field.key].to_pylist()]
            assert block.columns[field].to_pylist() == expected, (name, field.key)


def pandas_types():
    return pd.DataFrame(
        {
            "month": pd.period_range("2024-01", periods=3, freq="M"),
            "quarter": pd.PeriodIndex(["2024Q1", None, "2023Q4"], freq="Q"),
            "interval": pd.interval_range(0, 3),
            "wait": pd.to_timedelta([1500, -1, 90_000_000], "ms"),
            "days": pd.to_timedelta([1, -2, 0], "D"),
            "nullable": pd.array([1, None, 2**62], "Int64"),
            "flag": pd.array([True, None, False], "boolean"),
            "y": 0,
        }
    )


def test_pandas_own_types_are_their_text(tmp_path):
    frame = pandas_types()
    frame.to_parquet(tmp_path / "t.parquet")
    frame["bin"] = pd.cut([1, 5, 9], [0, 2, 6, 10])
    frame["uuid"] = [uuid.UUID(int=n) for n in range(3)]
    frame.to_csv(tmp_path / "t.csv", index=False)
    keys = [key for key in frame if key != "y"]

    for trained_on in (frame, tmp_path / "t.csv"):
        model = model_of_ids(keys, trained_on)
        assert ids(model, frame) == ids(model, tmp_path / "t.csv")
    model = model_of_ids(keys[:-2], frame)
    assert ids(model, tmp_path / "t.parquet") == ids(model, frame)


def test_a_period_in_parquet_is_its_text_before_pandas_is_imported(tmp_path):
    pandas_types().to_parquet(tmp_path / "t.parquet")
    script = """
import sys, estimators.data as data
field = data.Field("month", "string")
print(next(data.Dataset(sys.argv[1]).blocks([field])).columns[field][0].as_py().decode())
"""
    command = [sys.executable, "-c", script, tmp_path / "t.parquet"]

    assert subprocess.check_output(command, text=True) == "2024-01\n"


def test_a_model_from_the_first_release_keeps_its_ids(tmp_path):
    frame = pandas_types()[["month", "flag", "y"]]
    stored = es.open_checkpoint(
        model_of_ids(["month", "flag"], frame, model_dir=tmp_path).model_dir
    )
    del stored.metadata["learned"]["spellings"]
    write_checkpoint(stored.path, {k: v[...] for k, v in stored.arrays.items()}, stored.metadata)
    model = model_of_ids(["month", "flag"], frame, model_dir=tmp_path)

    found = ids(model, frame)

    assert found == ids(model, {"month": [648, 649, 650], "flag": ["True", None, "False"]})
    assert found["flag"] != ids(model, {"month": [0] * 3, "flag": ["true", None, "false"]})["flag"]


def test_a_request_is_read_as_the_training_data_was(tmp_path):
    (tmp_path / "t.csv").write_text("flag,shop,sold,y\nTRUE,7.0,2024-01-31T05:00:00Z,0\n")
    model = model_of_ids(["flag", "shop", "sold"], tmp_path / "t.csv")
    client = TestClient(create_app(model.export(tmp_path / "e"), name="e", max_batch_size=1))
    spellings = [True, "true", 1], [7, "7", 7.0], ["2024-01-31 05:00:00.000+0000"]

    for flag, shop, sold in itertools.product(*spellings):
        body = {"inputs": {"flag": [flag], "shop": [shop], "sold": [sold]}}
        found = client.post("/v1/models/e:predict", content=json.dumps(body)).json()
        assert found["outputs"] == ids(model, tmp_path / "t.csv")


def learned_ids(column, training, later):
    compiled = es.compile_columns([column], learn_from={"k": training})
    return compiled.ids({"k": later})[column.name]


def test_words_that_only_look_like_a_kind_stay_apart():
    hashed = fc.categorical_column_with_hash_bucket("k", 2**20)
    listed = fc.categorical_column_with_vocabulary_list("k", ["7", "7.0"])

    assert learned_ids(listed, ["7"], ["7", "7.0"]) == [[0], [1]]
    for training, later in [
        (["1234"], ["1234", "01234"]),
        (["1.2", "1.5"], ["1.1", "1.10"]),
        (["250", "250.0"], ["250", "250.0"]),
        (["true", "maybe"], ["true", "True"]),
    ]:
        first, second = learned_ids(hashed, training, later)
        assert first != second


@pytest.mark.parametrize("training", [["7.0", "8.0"], ["6.5", "7.0"], ["7", "6.5"]])
def test_a_vocabulary_that_was_learned_from_text_knows_its_whole_numbers(training):
    vocabulary = fc.categorical_column_with_vocabulary("k", num_oov_buckets=0)

    found = [learned_ids(vocabulary, training, [word]) for word in (7, 7.0, "7", "7.0")]

    assert found in ([[[0]]] * 4, [[[1]]] * 4)


@pytest.mark.parametrize(
    ("listed", "training"),
    [(["1", "1.5"], ["1.0", "1.5"]), (["true", "false"], [True, False]), (["1.0", "2.0"], [1, 2])],
)
def test_a_listed_vocabulary_decides_the_spelling(listed, training):
    column = fc.categorical_column_with_vocabulary_list("k", listed)

    for later in (listed, training):
        assert learned_ids(column, training, later) == [[0], [1]]


def test_a_cross_takes_decimals_as_their_text():
    cross, prices = fc.crossed_column(["k", "k"], 999), [Decimal("1.10"), Decimal("2.00")]

    assert learned_ids(cross, prices, prices) == learned_ids(cross, prices, ["1.10", "2.00"])


def test_lists_that_pandas_has_written_to_csv_get_a_warning(tmp_path):
    frame = pd.DataFrame({"tags": [["a", "b"], []], "y": 0})
    frame.to_csv(tmp_path / "t.csv", index=False)

    with pytest.warns(UserWarning, match="'tags' holds text such as"):
        list(model_of_ids(["tags"], frame).predict(tmp_path / "t.csv"))


def test_learned_vocabularies_lists_and_crosses_take_the_spelling_too():
    vocabulary, cross = (
        fc.categorical_column_with_vocabulary("k"),
        fc.crossed_column(["k", "k"], 999),
    )

    assert learned_ids(vocabulary, [[7, 7], [8]], [["8.0", "7"], []]) == [[1, 0], []]
    for training, later in [([7], ["7", "7.0"]), ([True], ["True", "true"])]:
        first, second = learned_ids(cross, training, later)
        assert first == second


def words_of(table, path, kind="string", write=None, **options):
    pq.write_table(table, path, **(write or {}))
    field = Field("k", kind)
    return next(es.Dataset(path, **options).blocks([field])).columns[field].to_pylist()


def test_sparks_last_date_does_not_wrap(tmp_path):
    table = pa.table({"k": [dt.datetime(9999, 12, 31)]})
    spark = {"use_deprecated_int96_timestamps": True, "store_schema": False}

    assert words_of(table, tmp_path / "t", write=spark) == [b"9999-12-31 00:00:00"]


def test_a_decimal_is_its_digits_and_matches_na_values(tmp_path):
    table = pa.table({"k": pa.array([Decimal(2**64 - 1), Decimal(-999)], pa.decimal128(20, 0))})

    assert words_of(table, tmp_path / "t", na_values=[-999]) == [b"%d" % (2**64 - 1), None]
    assert words_of(table, tmp_path / "t", "float", na_values=[-999]) == [2.0**64, None]


def test_a_weight_columns_default_is_used():
    rows = {"x": [0.0, 1.0, 2.0, 3.0], "y": [0, 0, 1, 1]}
    weight = fc.numeric_column("w", default_value=3.0)
    model = es.LinearClassifier([fc.numeric_column("x")], weight_column=weight)
    model.train(es.Dataset({**rows, "w": [4.0, 4, 1, 1]}, label="y"))

    for weights, mean in [
        ([None, 1.0, 1.0, 1.0], 1 / 3),
        ([[], [1], [1], [1]], 1 / 3),
        (None, 0.5),
    ]:
        data = es.Dataset(rows | ({"w": weights} if weights else {}), label="y")
        assert model.evaluate(data)["label/mean"] == pytest.approx(mean)
