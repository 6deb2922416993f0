import pytest

from tests.scaling import in_groups, launch


def test_processes_and_devices_that_share_groups_rank_as_one_does(tmp_path):
    address = launch.free_address()
    launch.finish([launch.start("in_groups", tmp_path, me, address, devices=2) for me in (0, 1)])

    alone = in_groups.findings()

    for me in (0, 1):
        assert launch.found(tmp_path, me) == pytest.approx(alone, rel=1e-4)
