"""Generates a click log shaped like Criteo's: 26 Zipf-distributed hex ids, 13 numbers, a label."""

import numpy as np
import pyarrow as pa
import pyarrow.compute
import pyarrow.csv
import pyarrow.parquet

import estimators as es
from benchmarks.spec import BAGS, BUCKETS, LONG, NUMBERS, WORDS
from estimators import feature_column as fc

ZIPF_EXPONENT, DISTINCT = 1.2, 1_000_000
_HEX = np.frombuffer(b"0123456789abcdef", np.uint8)


def _ranks(random, size):
    return random.zipf(ZIPF_EXPONENT, size) % DISTINCT


def _words(ranks, column):
    """Gives each rank of each column its own eight hex digits."""
    codes = (ranks + column * DISTINCT) * 2654435761 % 2**32
    digits = _HEX[codes[:, None] >> np.arange(28, -1, -4) & 15]
    return pa.Array.from_buffers(pa.binary(8), len(ranks), [None, pa.py_buffer(digits)]).cast(
        pa.string()
    )


def generate(rows, seed=0, words=WORDS, bags=False):
    """Returns a table whose label depends on every field, so that a model has to learn them."""
    random = np.random.default_rng(seed)
    fields, logits = {}, np.full(rows, -1.2)
    for i, key in enumerate(NUMBERS):
        fields[key] = random.normal(size=rows).round(3).astype(np.float32)
        logits += 0.2 * np.cos(i) * fields[key]
    for i, key in enumerate(words):
        ranks = _ranks(random, rows)
        fields[key] = _words(ranks, i)
        logits += 0.35 * np.sin(ranks * 12.9898 + i)
    for i, key in enumerate(BAGS if bags else ()):
        offsets = np.concatenate([[0], random.integers(1, 51, rows).cumsum()])
        ranks = _ranks(random, offsets[-1])
        fields[key] = pa.ListArray.from_arrays(offsets.astype(np.int32), _words(ranks, 100 + i))
        logits += np.add.reduceat(np.sin(ranks * 12.9898), offsets[:-1]) / np.diff(offsets)
    label = random.random(rows) < 1 / (1 + np.exp(-logits))
    return pa.table({"label": label.astype(np.int64), **fields})


def prepared(table):
    """Returns the numbers, the hashed ids and the labels as arrays."""
    hashed = es.compile_columns([fc.categorical_column_with_hash_bucket(k, BUCKETS) for k in WORDS])
    return {
        "numbers": np.stack([table[key].to_numpy() for key in NUMBERS], axis=1),
        "ids": hashed.encode(table).singles,
        "labels": table["label"].to_numpy().astype(np.float32),
    }


def _write_table(table, path):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(table, path, row_group_size=65_536)
    else:
        plain = pyarrow.csv.WriteOptions(quoting_style="none", quoting_header="none")
        pyarrow.csv.write_csv(table, path, plain)


def table_file(folder, rows, form):
    """Returns the path of a log as `csv` or `parquet`, which is written if it is not there."""
    path = folder / f"clicks-{rows}.{form}"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        _write_table(generate(rows), draft := path.with_stem("draft"))
        draft.rename(path)
    return path


def write_splits(folder, rows, forms=("csv", "parquet")):
    """Writes `train` and `test` in these formats, and as hashed ids."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, table in (("train", generate(rows)), ("test", generate(20_480, seed=1))):
        for form in forms:
            _write_table(table, folder / f"{name}.{form}")
        np.savez(folder / f"{name}.npz", **prepared(table))


def write(folder, rows):
    """Writes `train` and `test` in every form, and `long` and `bags` as CSV."""
    write_splits(folder, rows)
    header, _, lines = (folder / "train.csv").read_bytes().partition(b"\n")
    (folder / "long.csv").write_bytes(header + b"\n" + lines * LONG)
    table = generate(rows // 2, words=(), bags=True)
    for key in BAGS:
        joined = pa.compute.binary_join(table[key], "|")
        table = table.set_column(table.column_names.index(key), key, joined)
    _write_table(table, folder / "bags.csv")
