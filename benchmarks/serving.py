"""`estimators serve` under load: errors, memory over time, throughput and latency.

Run `python -m benchmarks.serving [REQUESTS] [CLIENTS]`. Each request holds one example of 13
numbers and 26 words, and each answer is checked. The clients share the machine with the server.
The status is 1 if a request failed or memory grew.
"""

import asyncio
import json
import subprocess
import sys
import tempfile
import time
import urllib.parse

import numpy as np

import estimators as es
from estimators import feature_column as fc

EXAMPLES, MEMORY_SAMPLES, ALLOWED_GROWTH = 512, 10, 1.05


def export(folder):
    """Exports a model, and returns request bodies with the logit that each should get."""
    rng = np.random.default_rng(0)
    numbers = {f"I{i}": rng.normal(size=EXAMPLES).round(3).tolist() for i in range(13)}
    words = {f"C{i}": [f"{n:08x}" for n in rng.zipf(1.2, EXAMPLES)] for i in range(26)}
    hashed = [fc.categorical_column_with_hash_bucket(key, 100_000) for key in words]
    columns = [*map(fc.numeric_column, numbers), *(fc.embedding_column(c, 16) for c in hashed)]
    features = numbers | words
    model = es.DNNClassifier([256, 128], columns)
    model.train((features, rng.integers(2, size=EXAMPLES))).export(folder)
    rows = [dict(zip(features, row, strict=True)) for row in zip(*features.values(), strict=True)]
    logits = [row["logits"].item() for row in model.predict(features)]
    return [json.dumps({"instances": [row]}).encode() for row in rows], logits


def megabytes(pid):
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(pid)])) / 1024


async def load(url, bodies, logits, requests, clients, pid):
    """Returns each request's seconds, the number of errors, and the server's memory over time."""
    seconds, memory, errors, numbers = [], [], 0, iter(range(requests))
    head = f"POST {url.path}:predict HTTP/1.1\r\nHost: {url.netloc}\r\nContent-Length: %d\r\n\r\n"

    # A general HTTP client would take more of the machine than the server does.
    async def client():
        nonlocal errors
        reader, writer = await asyncio.open_connection(url.hostname, url.port)
        for number in numbers:
            body, start = bodies[number % EXAMPLES], time.perf_counter()
            writer.write(head.encode() % len(body) + body)
            headers = (await reader.readuntil(b"\r\n\r\n")).lower()
            answer = await reader.readexactly(int(headers.split(b"content-length:")[1].split()[0]))
            seconds.append(time.perf_counter() - start)
            ok = headers.split()[1] == b"200"
            logit = json.loads(answer)["predictions"][0]["logits"][0] if ok else np.nan
            errors += not abs(logit - logits[number % EXAMPLES]) < 1e-3
            if len(seconds) % max(requests // MEMORY_SAMPLES, 1) == 0:
                memory.append(await asyncio.to_thread(megabytes, pid))
        writer.close()

    await asyncio.gather(*(client() for _ in range(clients)))
    return np.array(seconds), errors, memory


def measure(folder, cases, requests, clients, *options):
    command = [sys.executable, "-c", "from estimators.cli import main; main()", "serve", folder]
    start = time.perf_counter()
    with subprocess.Popen([*command, "--port=0", *options], stderr=subprocess.PIPE) as server:
        try:
            ready = next(line for line in server.stderr if line.startswith(b"Serving at"))
            url, started = urllib.parse.urlsplit(ready.split()[-1].decode()), time.perf_counter()
            seconds, errors, memory = asyncio.run(load(url, *cases, requests, clients, server.pid))
            rate = requests / (time.perf_counter() - started)
        finally:
            server.terminate()
    p50, p99 = np.percentile(seconds, [50, 99]) * 1000
    print(f"{clients} clients, {requests:,} requests {' '.join(options)}")
    print(f"  ready after {started - start:.1f} s, {errors} errors")
    print(f"  {rate:,.0f} requests/s, p50 {p50:.1f} ms, p99 {p99:.1f} ms")
    print("  memory in MB, by tenths:", *(f"{size:.0f}" for size in memory))
    return rate, not errors and memory[-1] <= ALLOWED_GROWTH * memory[0]


def main(requests=20_000, clients=32):
    with tempfile.TemporaryDirectory() as folder:
        cases = export(folder)
        batched, sound = measure(folder, cases, requests, clients)
        single, _ = measure(folder, cases, max(requests // 10, 1), clients, "--max-batch-size=1")
    print(f"Batching gives {batched / single:.1f} times the throughput.")
    return not sound


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
