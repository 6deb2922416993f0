import pytest


@pytest.fixture
def small_blocks(monkeypatch):
    """Blocks of 64 bytes, so that small arrays have several."""
    for module in ("arrays", "writer", "tensorflow.bundle"):
        monkeypatch.setattr(f"estimators.checkpoint.{module}.BLOCK_BYTES", 64)
    monkeypatch.setattr("estimators.checkpoint.folders._CACHED_BYTES", 24)
