"""A real S3 server on loopback, and the settings that keep a client from looking anything up."""

import contextlib
import http.client
import os
import socket
import subprocess
import time
from pathlib import Path

BUCKET = "lake"
KEY, SECRET = "test-key", "test-secret"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def settings(port):
    endpoint = f"http://127.0.0.1:{port}"
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_ALLOW_HTTP": "true",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_METADATA_ENDPOINT": endpoint,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


def inherited_settings():
    """Returns the names of the variables that could send a client to a real store."""
    return [name for name in os.environ if name.startswith("AWS_")]


@contextlib.contextmanager
def minio(program, folder):
    """Runs the server with one empty bucket, and gives its port."""
    Path(folder, "data", BUCKET).mkdir(parents=True)
    port = free_port()
    command = [program, "server", "--quiet", "--certs-dir", f"{folder}/certs"]
    command += ["--address", f"127.0.0.1:{port}", "--console-address", f"127.0.0.1:{free_port()}"]
    environment = {
        "HOME": str(folder),
        "MINIO_ROOT_USER": KEY,
        "MINIO_ROOT_PASSWORD": SECRET,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
    }
    with Path(folder, "log").open("w") as log:
        server = subprocess.Popen(
            [*command, f"{folder}/data"], env=environment, stdout=log, stderr=log
        )
    try:
        deadline = time.monotonic() + 60
        while not _is_ready(port):
            assert server.poll() is None, Path(folder, "log").read_text()
            assert time.monotonic() < deadline, "The server did not start."
            time.sleep(0.05)
        yield port
    finally:
        server.kill()
        server.wait()


def _is_ready(port):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        try:
            connection.request("GET", "/minio/health/cluster")
            return connection.getresponse().status == 200
        except OSError:
            return False
