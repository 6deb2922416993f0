"""Kills, second writers and dropped connections leave a store whole, and lose nothing."""

import collections
import itertools
import os
import random
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import csv, parquet

import estimators as es
from estimators import files
from estimators.checkpoint import Store
from estimators.export import versions
from tests.stores import server, writer
from tests.stores.proxy import FAULTS, proxy
from tests.stores.test_data import ids_in

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def start(job, url, port, lease=60):
    environment = os.environ | server.settings(port) | {"ESTIMATORS_LEASE_SECONDS": str(lease)}
    command = [sys.executable, "-m", "tests.stores.writer", job, url]
    root = Path(__file__).parents[2]
    return subprocess.Popen(command, env=environment, cwd=root, stderr=subprocess.PIPE, text=True)


def keys(bucket):
    return [found["path"] for found in bucket.list().collect()]


def whole_step(checkpoint):
    np.testing.assert_array_equal(checkpoint.arrays["table"][...], checkpoint.step)
    return checkpoint.step


def visible_steps(url):
    store = Store(url)
    return tuple(whole_step(store.open(step)) for step in store.steps())


def visible_versions(url):
    for folder in versions.versions(url).values():
        assert (folder / "export.json").read_text() == "{}"
        assert whole_step(es.open_checkpoint(folder / "weights")) == 7
    return tuple(versions.versions(url))


def once_the_lease_runs_out(write):
    deadline = time.monotonic() + 30
    while True:
        try:
            return write()
        except es.CheckpointError as error:
            if "Another run" not in str(error) or time.monotonic() > deadline:
                raise
            time.sleep(0.2)


def save(url, step):
    with Store(url, keep=1).writing() as store:
        store.save(step, writer.arrays(step), {})


@pytest.mark.parametrize(
    ("job", "look", "states"),
    [
        ("train", visible_steps, [(), (1,), (1, 2), (2,)]),
        ("export", visible_versions, [(), (1,), (1, 2)]),
    ],
)
def test_before_any_write_a_reader_sees_only_what_is_whole(url, port, job, look, states):
    seen, lock = [], threading.Lock()

    def watch(method, target):
        if method not in ("GET", "HEAD"):
            with lock:
                try:
                    seen.append(look(url))
                except Exception as error:
                    seen.append(error)

    with proxy(port, watch) as through, start(job, url, through) as process:
        assert process.wait(120) == 0, process.stderr.read()

    assert [state for state, _ in itertools.groupby(seen)] == states
    assert len(seen) > 10


@pytest.mark.parametrize(
    "at", ["step-2/data/0/0", "/step-2/checkpoint.json", "/best/checkpoint.json"]
)
def test_a_killed_writer_keeps_its_lease_for_a_while_and_leaves_nothing(url, port, bucket, at):
    def kill(method, target):
        if method == "PUT" and target.endswith(at):
            process.kill()
            return "answer"

    with proxy(port, kill) as through, start("train", url, through, lease=2) as process:
        assert process.wait(60) == -signal.SIGKILL
        with pytest.raises(es.CheckpointError, match=rf"process {process.pid} .* runs out in"):
            save(url, 3)

    assert visible_steps(url) == (1,)
    once_the_lease_runs_out(lambda: save(url, 3))
    assert visible_steps(url) == (3,)
    folders = {key.split("/")[0] for key in keys(bucket)}
    assert folders == {".lease", ".lease-clock", "step-3", *["best"] * ("step-2" in at)}


def test_a_killed_export_takes_no_number(url, port, bucket):
    def kill(method, target):
        if method == "PUT" and target.endswith("/2/export.json"):
            process.kill()
            return "request"

    with proxy(port, kill) as through, start("export", url, through, lease=1) as process:
        assert process.wait(60) == -signal.SIGKILL

    assert visible_versions(url) == (1,)
    assert versions.newest(f"{url}/2") is None
    once_the_lease_runs_out(lambda: versions.add_version(url, writer.fill))
    assert visible_versions(url) == (1, 2)
    assert len([key for key in keys(bucket) if key.startswith("2")]) == 4


def test_a_writer_that_slept_through_its_lease_writes_no_more(url, port, bucket):
    paused = threading.Event()

    def pause(method, target):
        if "step-2/data" in target and not paused.is_set():
            process.send_signal(signal.SIGSTOP)
            paused.set()

    with proxy(port, pause) as through, start("train", url, through, lease=1) as process:
        try:
            assert paused.wait(60)
            once_the_lease_runs_out(lambda: save(url, 9))
            before = keys(bucket)
        finally:
            process.send_signal(signal.SIGCONT)
        assert "lease ran out" in process.stderr.read()

    assert visible_steps(url) == (9,)
    assert all(key.startswith(".partial-") for key in set(keys(bucket)) ^ set(before))


def test_a_living_writer_keeps_its_lease_and_hands_it_over_at_once(url, monkeypatch):
    monkeypatch.setenv("ESTIMATORS_LEASE_SECONDS", "1")
    with Store(url).writing():
        time.sleep(3)
        with pytest.raises(es.CheckpointError, match="Another run is writing"):
            save(url, 1)

    save(url, 2)
    assert visible_steps(url) == (2,)


@pytest.mark.parametrize("used", [False, True])
def test_of_writers_that_start_together_one_wins(url, used):
    together = threading.Barrier(6, timeout=60)
    if used:
        save(url, 1)

    def attempt(_):
        together.wait()
        try:
            with Store(url).writing():
                together.wait()
        except es.CheckpointError as error:
            together.wait()
            return str(error)[:11]
        return "won"

    with ThreadPoolExecutor(6) as pool:
        assert sorted(pool.map(attempt, range(6))) == ["Another run"] * 5 + ["won"]


@pytest.mark.parametrize("fault", FAULTS)
def test_dropped_connections_lose_nothing(url, port, bucket, monkeypatch, fault):
    table = pa.table({"id": np.arange(100_000)})
    csv.write_csv(table, "a.csv")
    parquet.write_table(table, "a.parquet", row_group_size=20_000)
    for name in ("a.csv", "a.parquet"):
        bucket.put(f"data/{name}", Path(name))
    counts, dropped = collections.Counter(), []
    chance = random.Random(0)

    def drop(method, target):
        counts[method, target] += 1
        # Each retry gets through, and every conditional write fails at first.
        if counts[method, target] % 2 and (".lease" in target or chance.random() < 0.25):
            dropped.append(method)
            return fault

    with proxy(port, drop) as through:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{through}")
        writer.train(f"{url}/model")
        writer.export(f"{url}/export")

        assert visible_steps(f"{url}/model") == (2,)
        assert whole_step(es.open_checkpoint(f"{url}/model/best")) == 2
        assert visible_versions(f"{url}/export") == (1, 2)
        assert ids_in(f"{url}/data") == [*range(100_000)] * 2
    assert {"GET", "HEAD", "PUT"} <= set(dropped)


def test_an_upload_in_parts_survives_the_loss_of_its_last_answer(url, port, bucket, monkeypatch):
    monkeypatch.setattr("estimators.files.remote._PART_BYTES", 5 << 20)
    content = random.Random(0).randbytes(6 << 20)
    Path("large").write_bytes(content)
    faults = ["answer"]

    def drop(method, target):
        return faults.pop() if faults and method == "POST" and "uploadId" in target else None

    with proxy(port, drop) as through:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{through}")
        files.publish(Path("large"), files.as_path(f"{url}/large"))

    assert not faults
    assert bucket.get("large").bytes() == content


def test_a_fork_is_refused_before_it_touches_its_parents_connections(url, monkeypatch):
    save(url, 1)
    monkeypatch.setattr(os, "getpid", lambda: -1)

    with pytest.raises(es.ConfigError, match=r"was forked .*spawn"):
        visible_steps(url)


def test_a_store_that_is_down_is_not_taken_for_damage(url, port, bucket, monkeypatch):
    save(url, 1)
    bucket.put("a.csv.gz", b"\x1f\x8b")
    monkeypatch.setattr("estimators.files.client._RETRIES", {"max_retries": 0})

    def drop(method, target):
        return "request" if method == "GET" and target.endswith(("/0/0", ".gz")) else None

    with proxy(port, drop) as through:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{through}")
        with pytest.raises(es.CheckpointError, match=r"Cannot read s3://.* request .* failed"):
            Store(url).restore(whole_step)
        with pytest.raises(es.DataError, match=r"a.csv.gz: the request to the store failed"):
            ids_in(f"{url}/a.csv.gz")


def test_a_damaged_checkpoint_is_passed_over_and_set_aside(url, bucket):
    store = Store(url)
    with store.writing():
        store.save(1, writer.arrays(1), {})
        store.save(2, writer.arrays(2), {})
    [chunk] = [key for key in keys(bucket) if key.startswith("step-2") and key.endswith("/0/0")]
    bucket.put(chunk, b"cut")

    with store.writing():
        with pytest.warns(UserWarning, match="ends in the middle of 'table'"):
            assert store.restore(whole_step) == 1
        store.save(3, writer.arrays(3), {})

    assert visible_steps(url) == (1, 3)
    assert any(key.startswith("damaged-step-2") for key in keys(bucket))
