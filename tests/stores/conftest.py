import os
import secrets
import shutil

import pytest

from tests.stores import server


@pytest.fixture(scope="session")
def port(tmp_path_factory):
    program = shutil.which("minio")
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("minio is not on the PATH")
    with server.minio(program, tmp_path_factory.mktemp("minio")) as port:
        yield port


@pytest.fixture
def url(port, monkeypatch, tmp_path):
    """An empty folder on the server. No URL may become a local folder meanwhile."""
    for name in server.inherited_settings():
        monkeypatch.delenv(name)
    for name, value in server.settings(port).items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    yield f"s3://{server.BUCKET}/{secrets.token_hex(4)}"
    assert not (tmp_path / "s3:").exists()


@pytest.fixture
def bucket(url):
    """A client of its own for that folder, which sees the objects as they are."""
    from obstore import store

    return store.from_url(url)
