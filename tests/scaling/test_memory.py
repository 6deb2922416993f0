"""No device or host holds a whole table, and a step's traffic follows the batch."""

import pytest

from tests.scaling import launch
from tests.scaling.large_table import BATCH, DEVICES, ROWS, WIDTH

TABLE = 4 * ROWS * WIDTH
SHARD = 4 * -(-ROWS // DEVICES) * WIDTH
SLOTS = 1
DENSE = WIDTH * 8 + 8 + 8 + 1


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("memory")


@pytest.fixture(scope="module")
def found(folder):
    launch.finish([launch.start("large_table", folder, "found", devices=DEVICES)])
    return launch.found(folder, "found")


@pytest.mark.parametrize(("run", "batch"), [("step", BATCH), ("larger batch", 4 * BATCH)])
def test_the_documented_formulas_match_the_compiled_step(found, run, batch):
    step = found[run]
    buffers = 4 * step["capacity"] * WIDTH * (2 + SLOTS)
    state = (SHARD + 4 * DENSE) * (1 + SLOTS)

    assert step["capacity"] == batch
    assert step["traffic"] == buffers + 4 * DENSE + 4
    assert step["held"] == pytest.approx(state, rel=1e-3)
    assert buffers <= step["temporary"] <= 2 * buffers


def test_a_step_moves_and_needs_as_much_for_a_table_of_an_eighth(found):
    for figure in ("traffic", "temporary"):
        assert found["smaller table"][figure] == found["step"][figure]


def test_no_program_holds_or_receives_a_whole_table(found):
    programs = found["programs"]
    stages = ["initial_stripes", "train_step", "all_finite", "slice_rows", "write_rows"]

    for stage in [*stages, "eval_step", "predict_step"]:
        assert any(stage in program["name"] for program in programs), stage
    for program in programs:
        assert program["held"] + program["temporary"] < 1.1 * SHARD * (1 + SLOTS), program
        assert program["traffic"] < SHARD / 4, program


def test_the_host_saves_restores_and_warm_starts_in_blocks(found):
    assert 2**20 < found["host peak"] < TABLE / 3


def test_a_custom_initializer_runs_on_each_devices_part(found):
    custom = found["custom"]

    assert custom["held"] + custom["temporary"] < 5.1 * SHARD < TABLE
    assert custom["traffic"] < 1.1 * SHARD


def test_the_first_rows_of_a_table_are_spread_over_the_devices(found):
    assert min(found["touched"]) > 0.9 * 4 * BATCH / DEVICES


def test_a_table_with_dense_updates_stays_whole_and_the_log_says_so(found, folder):
    assert found["dense rows"] == ROWS // 8
    assert "each device holds all of: embeddings/id_embedding" in (folder / "found.log").read_text()
