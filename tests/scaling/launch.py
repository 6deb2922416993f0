"""Runs this folder's programs in processes of their own, since JAX counts its devices once."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def environment(devices):
    return os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUMPY_RANK_PROMOTION": "raise",
        "JAX_COMPILATION_CACHE_DIR": str(ROOT / ".jax_cache"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "PYTHONPATH": str(ROOT),
        "XLA_FLAGS": f"--xla_force_host_platform_device_count={devices} {os.environ['XLA_FLAGS']}",
    }


def start(program, folder, name, *arguments, devices):
    """Starts a program. Its findings go in `<name>.json` and its output in `<name>.log`."""
    command = [sys.executable, "-m", f"tests.scaling.{program}", folder, name, *arguments]
    with (folder / f"{name}.log").open("w") as log:
        return subprocess.Popen(
            list(map(str, command)), cwd=ROOT, env=environment(devices), stdout=log, stderr=log
        )


def finish(processes):
    """Returns the exit statuses. A process that hangs is ended, and fails the test."""
    try:
        return [process.wait(600) for process in processes]
    finally:
        for process in processes:
            process.kill()


def found(folder, name):
    path = folder / f"{name}.json"
    assert path.exists(), (folder / f"{name}.log").read_text()[-4000:]
    return json.loads(path.read_text())


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"
