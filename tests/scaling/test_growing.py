"""A growing vocabulary trains alike on any number of devices."""

from tests.scaling import launch
from tests.scaling.models import assert_close


def test_sharded_tables_admit_evict_and_double_as_one_device_does(tmp_path):
    launch.finish([launch.start("growing_on_devices", tmp_path, "days", devices=4)])

    one, four = launch.found(tmp_path, "days")

    assert len(one["embeddings/user_embedding"]) == 11
    assert len(one["embeddings/item_embedding"]) == 33
    assert_close(four, one)
