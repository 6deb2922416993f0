"""Recommendation: the three commands, the time to a published quality, and exact search.

    python -m benchmarks.recommending commands --data beauty
    python -m benchmarks.recommending race --python OTHER --seconds 400
    python -m benchmarks.recommending search --python OTHER

Each user's last event is held out, and all items are ranked. `OTHER` is a Python that has
`rectools[torch]`, which brings `implicit`, and `faiss-cpu`. Times are processor seconds.
"""

import argparse
import gzip
import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.contestants import recommenders

SHARED = Path(__file__).parents[2] / "shared" / "data"


def read_log(name, shared):
    if name == "movielens":
        ratings = pd.read_csv(shared / "movielens_small" / "ratings.csv.gz")
        return ratings[["userId", "movieId", "timestamp"]].set_axis(
            ["user", "item", "time"], axis=1
        )
    with gzip.open(shared / "beauty" / "Beauty.txt.gz", "rt") as file:
        lines = [list(map(int, line.split())) for line in file]
    rows = [(user, item, place) for user, *items in lines for place, item in enumerate(items)]
    return pd.DataFrame(rows, columns=["user", "item", "time"])


def write_sides(log, folder):
    last = log.sort_values("time", kind="stable").groupby("user").tail(1)
    last.to_csv(folder / "last.csv", index=False)
    log.drop(last.index).to_csv(folder / "events.csv", index=False)


def estimators(folder, command):
    """Runs a command, and returns its processor seconds."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run([sys.executable, "-m", "estimators", *command.split()], cwd=folder, check=True)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def init(folder):
    return estimators(folder, "init events.csv --user user --item item --time time -o shop.yaml")


def commands(folder, _):
    seconds = [
        init(folder),
        estimators(folder, "train shop.yaml --model-dir runs/shop"),
        estimators(folder, "recommend runs/shop events.csv --top 10 -o picks.csv"),
    ]
    hit_rate, ndcg = recommenders.quality(pd.read_csv(folder / "picks.csv"), folder)
    print("init, train and recommend took {:.0f}, {:.0f} and {:.0f} s.".format(*seconds))
    print(f"On the events that it never saw: hit rate {hit_rate:.4f}, NDCG {ndcg:.4f} at 10.")


def our_epochs(folder):
    import estimators as es

    init(folder)
    experiment = es.from_config(folder / "shop.yaml", ["train=null", "model_dir=null"])
    while True:
        yield experiment.estimator.train(experiment.train_data), experiment.train_data


def our_picks(model, events):
    lists = model.recommend(events)
    rows = [(o["user"], item, i + 1) for o in lists for i, item in enumerate(o["items"])]
    return pd.DataFrame(rows, columns=["user", "item", "rank"]).astype(int)


def race(folder, arguments):
    recommenders.race("ours", our_epochs(folder), our_picks, folder, arguments.seconds)
    for rival in ("als", "rectools") if arguments.python else ():
        command = [arguments.python, recommenders.__file__, rival, folder, str(arguments.seconds)]
        subprocess.run(command, check=True)


def search(folder, arguments):
    from estimators.data import Ragged
    from estimators.retrieval.search import top_k

    def ours(queries, items):
        nothing = Ragged.from_lengths(np.zeros(0, np.int64), np.zeros(len(queries), np.int64))
        return top_k(queries, items, 10, nothing).ids

    found = {"ours": recommenders.time_search(ours)}
    if arguments.python:
        command = [arguments.python, recommenders.__file__, "faiss"]
        found["Faiss"] = json.loads(subprocess.check_output(command))
    for size, (clock, processor, ids) in found["ours"].items():
        line = f"{size} queries: {1e3 * clock:.0f} ms, and {1e3 * processor:.0f} of the processor"
        if "Faiss" in found:
            theirs = found["Faiss"][size]
            line += f"; {clock / theirs[0]:.2f} and {processor / theirs[1]:.2f} times Faiss's"
            line += f", with {np.mean(np.equal(ids, theirs[2])):.2%} of the picks equal"
        print(line)


def main():
    parts = {"commands": commands, "race": race, "search": search}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--data", choices=["beauty", "movielens"], default="beauty")
    parser.add_argument("--shared", type=Path, default=SHARED)
    parser.add_argument("--python", help="The Python of the rivals. Left out, only ours runs.")
    parser.add_argument("--seconds", type=float, default=400, help="The limit for each in `race`.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_sides(read_log(arguments.data, arguments.shared), Path(folder))
        parts[arguments.part](Path(folder), arguments)


if __name__ == "__main__":
    main()
