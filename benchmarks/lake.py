"""What the lake's formats, `where`, `join` and splits cost, beside reading plain Parquet.

Run `python -m benchmarks.lake`. Each figure is the processor time of a first pass over the fields
of a log, with any pass that picks rows, and is the least of three.
"""

import argparse
import collections
import gc
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.json

from estimators.data import Dataset, Field

FIELDS = [Field("user", "string"), Field("item", "string"), Field("price", "float")]
ITEMS = 100_000


def write(folder, rows):
    random = np.random.default_rng(0)
    items = pd.DataFrame({"item": np.arange(ITEMS), "price": random.random(ITEMS)})
    log = pd.DataFrame(
        {
            "user": random.integers(0, 10**6, rows),
            "item": random.integers(0, ITEMS, rows),
            "time": pd.to_datetime(random.integers(0, 10**7, rows), unit="s"),
            "day": np.arange(rows) * 10 // rows,
        }
    )
    whole = log.merge(items, "left", "item")
    items.to_parquet(folder / "items.parquet")
    log.to_parquet(folder / "log.parquet")
    whole.to_parquet(folder / "whole.parquet")
    whole.to_parquet(folder / "days", partition_cols=["day"])
    whole.to_feather(folder / "whole.arrow")
    whole.to_json(folder / "whole.jsonl", orient="records", lines=True, date_format="iso")


def seconds(work):
    times = []
    for _ in range(3):
        gc.collect()  # What the last dataset found must not be reused.
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000)
    rows = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write(folder, rows)
        whole = folder / "whole.parquet"
        datasets = {
            "Parquet": lambda: Dataset(whole),
            "Arrow file": lambda: Dataset(folder / "whole.arrow"),
            "JSON Lines": lambda: Dataset(folder / "whole.jsonl"),
            "where, half of the folders": lambda: Dataset(
                folder / "days", where={"day": {"from": 5}}
            ),
            "where, half of the rows": lambda: Dataset(whole, where={"price": {"from": 0.5}}),
            "join": lambda: Dataset(
                folder / "log.parquet", join={"item": folder / "items.parquet"}
            ),
            "split by time": lambda: Dataset(whole).split(0.2, by="time")[0],
            "split by group": lambda: Dataset(whole).split(0.2, group="user")[0],
        }
        found = {
            title: seconds(lambda make=make: collections.deque(make().blocks(FIELDS), maxlen=0))
            for title, make in datasets.items()
        }
        found["JSON Lines, by Arrow alone"] = seconds(
            lambda: pyarrow.json.read_json(folder / "whole.jsonl")
        )
    for title, taken in found.items():
        print(f"{title:28} {taken / rows * 1e9:6.0f} ns a row {taken / found['Parquet']:5.1f}x")


if __name__ == "__main__":
    main()
