import pytest

from tests.export.samples import every_kind_model


@pytest.fixture(scope="session")
def every_kind(tmp_path_factory):
    return every_kind_model(tmp_path_factory.mktemp("every_kind"))
