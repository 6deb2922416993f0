"""No device or host holds a whole table, and a step's traffic follows the batch."""

import math

import pytest

from tests.scaling import launch
from tests.scaling.large_table import BATCH, BLOCK_BYTES, DEVICES, ROWS, WIDTH

TABLE = 4 * ROWS * WIDTH
SHARD = 4 * -(-ROWS // DEVICES) * WIDTH
SLOTS = 1
DENSE = WIDTH * 8 + 8 + 8 + 1


def traffic(batch, rows, ids):
    """Returns the bytes that a device receives in one round, given those for each id."""
    places = DEVICES * math.ceil(0.6 * batch / DEVICES**2)
    return places * (4 * rows * WIDTH + 4 * ids + 2) + 4 * DENSE + 4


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
    buffers = 4 * batch // DEVICES * WIDTH * (2 + SLOTS)
    state = (SHARD + 4 * DENSE) * (1 + SLOTS)

    assert step["traffic"] == pytest.approx(traffic(batch, 4 + 2 * SLOTS, 4), rel=0.01)
    assert step["held"] == pytest.approx(state, rel=1e-3)
    assert 2 * buffers <= step["temporary"] <= 3 * buffers


def test_with_a_fixed_share_a_device_holds_and_moves_as_much_among_2_4_and_8(found):
    two, four, eight = found["fixed shares"]
    assert four["temporary"] == eight["temporary"]
    for step in (four, eight):
        assert step["held"] == two["held"]
        # JAX 0.10.0 lays the buffers for two devices out in 4 KB less, of 14 MB.
        assert step["temporary"] == pytest.approx(two["temporary"], abs=8192)
        assert step["traffic"] == pytest.approx(two["traffic"], rel=0.01)


def test_a_step_moves_and_needs_as_much_for_a_table_of_an_eighth(found):
    for figure in ("traffic", "temporary"):
        assert found["smaller table"][figure] == found["step"][figure]


def test_no_program_holds_or_receives_a_whole_table(found):
    programs = found["programs"]
    stages = [
        "initial_block",
        "initial_slots",
        "train_step",
        "all_finite",
        "fetch",
        "store",
    ]

    for stage in [*stages, "eval_step", "predict_step"]:
        assert any(stage in program["name"] for program in programs), stage
    for program in programs:
        assert program["held"] + program["temporary"] < 1.1 * SHARD * (1 + SLOTS), program
        assert program["traffic"] < SHARD / 4, program


def test_the_host_saves_restores_and_warm_starts_in_blocks(found):
    assert 2**20 < found["host peak"] < TABLE / 3


def test_a_custom_initializer_needs_a_shard_and_a_block(found):
    assert any("initial_block" in program["name"] for program in found["custom"])
    for program in found["custom"]:
        assert program["held"] + program["temporary"] < SHARD + BLOCK_BYTES, program
        assert program["traffic"] == 0, program


def test_a_table_made_in_blocks_has_the_values_of_one_made_whole(found):
    assert found["in blocks"] == [True] * 4


def test_the_first_rows_of_a_table_are_spread_over_the_devices(found):
    assert min(found["touched"]) > 0.9 * 4 * BATCH / DEVICES


def test_a_step_with_dense_updates_holds_shards_and_moves_only_the_batchs_rows(found):
    step = found["dense step"]

    assert step["held"] == pytest.approx(SHARD * (1 + SLOTS), rel=1e-3)
    assert step["temporary"] < 1.01 * SHARD * (1 + SLOTS)
    assert step["traffic"] == pytest.approx(traffic(BATCH, 4, 3), rel=0.01)


def test_a_table_with_dense_updates_is_made_saved_restored_and_evaluated_in_shards(found):
    others = [program for program in found["dense"] if "train_step" not in program["name"]]

    for stage in ["initial_block", "initial_slots", "fetch", "store", "eval_step"]:
        assert any(stage in program["name"] for program in others), stage
    for program in others:
        assert program["held"] + program["temporary"] < 1.1 * SHARD * (1 + SLOTS), program
        assert program["traffic"] < SHARD / 4, program


def test_the_log_names_the_optimizers_that_cannot_be_split(found, folder):
    lines = (folder / "found.log").read_text().splitlines()
    lbfgs, galore = (line for line in lines if "needs room for all" in line)

    assert "embeddings/id_embedding is sharded, but its optimizer keeps 'diff_" in lbfgs
    assert "uses `svd`" in galore
