"""The result does not depend on how many devices there are."""

import pytest

import estimators as es
from tests.scaling import launch
from tests.scaling.models import assert_close, logits_of, mixed, pair
from tests.scaling.on_devices import DATA

several = pytest.mark.parametrize("devices", ["2", "4", "8"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("devices")


@pytest.fixture(scope="module")
def runs(folder):
    launch.finish([launch.start("on_devices", folder, "runs", devices=8)])
    return launch.found(folder, "runs")


@several
def test_initial_values_are_the_same(runs, devices):
    assert runs[devices]["start"] == runs["1"]["start"]


@several
def test_variables_and_slots_agree_after_20_steps(runs, devices):
    start, end = runs["1"]["start"], runs["1"]["end"]

    assert end["global_step"] == 20
    assert [name for name in end if end[name] == start[name]] == []
    assert_close(runs[devices]["end"], end)


@several
def test_metrics_and_predictions_agree(runs, devices):
    assert_close(runs[devices]["metrics"], runs["1"]["metrics"])
    assert runs[devices]["logits"] == pytest.approx(runs["1"]["logits"], abs=1e-5)


def test_sequences_and_a_factored_optimizer_agree(runs):
    one, four = runs["sequences"]

    assert len(one["end"]["embeddings/user_embedding: v_col"]) == 101
    assert_close(four, one)


@several
@pytest.mark.parametrize("ids", ["all in one shard", "all the same", "in one device's examples"])
def test_skewed_ids_take_further_rounds_and_none_is_dropped(runs, ids, devices):
    assert_close(runs["skewed"][ids][devices], runs["skewed"][ids]["1"])


def test_the_log_names_only_the_initializer_that_needs_its_whole_table(runs, folder):
    [line] = [line for line in (folder / "runs.log").read_text().splitlines() if "room" in line]

    assert "The initializer of embeddings/seen_embedding uses `qr`" in line


def test_large_tables_are_split_and_small_ones_copied(runs):
    shards = runs["8"]["shards"]

    assert shards["embeddings/user_embedding"] == [13] * 8
    # One array has the linear weights of 37, 37 and 101 rows.
    assert shards["linear/seen"] == [5 + 5 + 13] * 8
    assert shards["embeddings/seen_weighted_by_secs_embedding"] == [5] * 8
    assert shards["embeddings/shop_embedding"] == [5] * 8


@several
def test_the_step_compiles_once_for_each_of_the_two_batch_sizes(runs, devices):
    assert runs[devices]["compiles"] == runs["1"]["compiles"] == 2


def test_a_checkpoint_opens_on_another_layout_with_its_slots(runs):
    assert len(runs["reopened"]) == 3
    for written_on, state in runs["reopened"]:
        assert state == runs[str(written_on)]["end"]


def test_a_warm_start_fills_sharded_tables_and_slots(runs):
    assert runs["warm"] == runs["2"]["end"]


def test_a_checkpoint_of_eight_devices_predicts_on_one(runs, folder):
    logits = logits_of(mixed(folder / "8"), pair(DATA, 0, 13))

    assert logits == pytest.approx(runs["8"]["logits"], abs=1e-5)


def test_more_devices_than_there_are_is_refused():
    with pytest.raises(es.ConfigError, match="`devices` is 999, but JAX finds"):
        mixed(devices=999)
