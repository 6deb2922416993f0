"""How long `estimators serve` takes to score one user's candidates.

    python -m benchmarks.candidates [REQUESTS] [CANDIDATES]

One client sends a request at a time, over HTTP on this machine. The user has 4 numbers, 4 ids and
a history of 20 items, and each candidate has 4 numbers and 4 ids. The model has embeddings of width
16 and hidden layers of 256, 128 and 64. The status is 1 if the fastest form takes over 5 ms.
"""

import contextlib
import http.client
import json
import subprocess
import sys
import tempfile
import time
import urllib.parse

import numpy as np

import estimators as es
from estimators import feature_column as fc

TARGET_MS = 5
HISTORY = 20
WARM_UP = 10


def features_of(owner, count, rng):
    numbers = {f"{owner}_x{i}": rng.normal(size=count).round(3).tolist() for i in range(4)}
    ids = {f"{owner}_id{i}": [f"{n:08x}" for n in rng.zipf(1.2, count)] for i in range(4)}
    return numbers | ids


def rows_of(columns):
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def column_for(key):
    if "_x" in key:
        return fc.numeric_column(key)
    return fc.embedding_column(fc.categorical_column_with_hash_bucket(key, 100_000), 16)


def export(folder, candidates):
    """Exports a model. Returns each form of the request, and the right probabilities."""
    rng = np.random.default_rng(0)
    [user] = rows_of(features_of("user", 1, rng))
    user["history"] = [f"{n:08x}" for n in rng.zipf(1.2, HISTORY)]
    items = features_of("item", candidates, rng)
    flat = {key: [value] * candidates for key, value in user.items()} | items
    model = es.DNNClassifier([256, 128, 64], list(map(column_for, flat)))
    model.train((flat, rng.integers(2, size=candidates))).export(folder)
    shared = {"context": user, "output_filter": ["logistic"]}
    bodies = {
        "The user in each instance, and all outputs": {"instances": rows_of(flat)},
        "`context`, `instances` and one output": shared | {"instances": rows_of(items)},
        "`context`, `inputs` and one output": shared | {"inputs": items},
    }
    return bodies, [row["logistic"] for row in model.predict(flat)]


@contextlib.contextmanager
def serving(folder):
    command = [sys.executable, "-m", "estimators", "serve", folder, "--port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as server:
        try:
            ready = next(line for line in server.stderr if line.startswith(b"Serving at"))
            yield urllib.parse.urlsplit(ready.split()[-1].decode())
        finally:
            server.terminate()


def post(connection, path, body):
    """Returns the milliseconds that a request took, and its answer."""
    start = time.perf_counter()
    connection.request("POST", path, body)
    answer = connection.getresponse().read()
    return 1000 * (time.perf_counter() - start), answer


def probabilities(answer):
    [found] = json.loads(answer).values()
    return [row["logistic"] if isinstance(row, dict) else row for row in found]


def main(requests=300, candidates=500):
    with tempfile.TemporaryDirectory() as folder:
        bodies, expected = export(folder, candidates)
        texts = {name: json.dumps(body).encode() for name, body in bodies.items()}
        times = {name: [] for name in bodies}
        with serving(folder) as url:
            connection = http.client.HTTPConnection(url.hostname, url.port)
            for _ in range(WARM_UP + requests):
                for name, text in texts.items():
                    milliseconds, answer = post(connection, f"{url.path}:predict", text)
                    times[name].append(milliseconds)
                    np.testing.assert_allclose(probabilities(answer), expected, atol=1e-4)
            connection.close()
    print("| Request | Median, ms | 99%, ms |\n|---|---|---|")
    for name, own in times.items():
        print("| {} | {:.1f} | {:.1f} |".format(name, *np.percentile(own[WARM_UP:], [50, 99])))
    return min(np.median(own[WARM_UP:]) for own in times.values()) > TARGET_MS


if __name__ == "__main__":
    sys.exit(int(main(*map(int, sys.argv[1:]))))
