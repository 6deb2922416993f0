"""Two real processes of two devices each, over gloo on loopback."""

import shutil
import signal

import numpy as np
import pytest

from tests.scaling import launch
from tests.scaling.in_cluster import DATA, IN_ORDER, OWN_ROWS, SHUFFLED, TIMEOUT, Count
from tests.scaling.models import assert_close, logits_of, mixed, pair, state_of


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("hosts")


def play(folder, scene):
    address = launch.free_address()
    return launch.finish(
        [
            launch.start("in_cluster", folder, f"{scene}-{me}", address, me, scene, devices=2)
            for me in (0, 1)
        ]
    )


@pytest.fixture(scope="module")
def first_statuses(folder):
    return play(folder, "first")


@pytest.fixture(scope="module")
def found(folder, first_statuses):
    return [launch.found(folder, f"first-{me}") for me in (0, 1)]


@pytest.fixture(scope="module")
def left_behind(folder, found):
    return shutil.copytree(folder / "killed", folder / "left behind")


@pytest.fixture(scope="module")
def alone(folder, found):
    return mixed(folder / "whole")


def test_uneven_shares_train_on_every_row_once_an_epoch(found):
    assert [own["whole"]["count"] for own in found] == [[0, 18, 3 * 81, 3]] * 2


def test_all_processes_and_the_checkpoint_hold_the_same_state(found, alone):
    assert found[0]["whole"]["end"] == found[1]["whole"]["end"] == state_of(alone)


def test_metrics_cover_each_row_once(found, alone):
    expected = alone.evaluate(IN_ORDER.replace(batch_size=81), slice_by="shop")
    metrics = found[0]["whole"]["metrics"]

    assert metrics == found[1]["whole"]["metrics"]
    assert metrics["label/mean"] == pytest.approx(DATA["y"].mean())
    # `loss` is a mean over batches, which are cut otherwise.
    assert_close(metrics | {"loss": 0}, expected | {"loss": 0})


def test_a_dataset_is_predicted_whole_and_own_batches_for_their_owner(found, alone):
    logits = np.array(logits_of(alone, pair(DATA)))

    for own, spans in zip(found, OWN_ROWS, strict=True):
        rows = np.concatenate([np.arange(*span) for span in spans])
        np.testing.assert_allclose(own["whole"]["logits"], logits, atol=1e-5)
        np.testing.assert_allclose(own["whole"]["own logits"], logits[rows], atol=1e-5)
        assert own["whole"]["own ids"] == [str(row) for row in rows]


def test_own_batches_learn_and_train_like_the_joined_batches_in_one_process(found):
    joined = [[*range(8), *range(41, 49)], range(8, 16), range(16, 32)]
    batches = [pair({k: [v[i] for i in rows] for k, v in DATA.items()}) for rows in joined]
    expected = state_of(mixed().train(batches))

    for own in found:
        assert_close(own["own"]["end"], expected)


def test_bad_input_in_one_process_stops_all_and_the_steps_before_it_are_saved(found):
    (told, saved), (own, _) = (own["own"]["bad input"] for own in found)

    assert own.startswith("DataError: batch 2")
    assert told == own.replace("DataError: ", "DataError: In the input of process 1: ")
    assert saved == "step-5"


def test_a_stop_a_signal_or_a_clock_in_one_process_acts_on_all(found):
    for own in found:
        assert own["own"]["stopped"] == "step-7"
        assert own["own"]["signal"] == ["SystemExit: 143", "step-9"]
        assert own["own"]["evaluated"] == 11


def test_all_stop_at_the_same_nan_and_save_nothing_of_it(found):
    message, saved = found[0]["own"]["nan"]

    assert found[1]["own"]["nan"] == [message, "step-11"] == [message, saved]
    assert message.startswith("NanLossError")


def test_settings_that_cannot_work_together_are_refused_by_all(found):
    for own in found:
        assert "Processes 0 and 1 differ in their input" in own["own"]["other data"]
        assert "a cluster trains on all of its 4 devices" in own["own"]["devices"]


def test_a_survivor_says_which_process_is_gone(folder, found, first_statuses):
    last_line = (folder / "first-0.log").read_text().splitlines()[-1]

    assert first_statuses == [3, -signal.SIGKILL]
    assert f"Process 1 has been silent for {TIMEOUT} seconds" in last_line


@pytest.mark.parametrize(
    ("scene", "message"),
    [
        ("coordinator", "Process 0, which coordinates the cluster, no longer answers"),
        ("early", "Process 0 has ended while this one still needs it"),
    ],
)
def test_a_survivor_says_what_became_of_process_0(folder, scene, message):
    assert play(folder, scene)[1] == 3
    assert message in (folder / f"{scene}-1.log").read_text().splitlines()[-1]


def test_a_restart_resumes_exactly(folder, found, left_behind):
    assert play(folder, "restart") == [0, 0]
    resumed = launch.found(folder, "restart-0")

    assert resumed["count"][:2] == [8, 18]
    assert resumed["end"] == found[0]["whole"]["end"]


def test_another_number_of_processes_starts_the_epoch_again(left_behind):
    with pytest.warns(UserWarning, match="was 2 and is now 1.*Epoch 2 starts again"):
        mixed(left_behind).train(SHUFFLED, [count := Count()])

    assert count.seen == [8, 20, 2 * 81, 3]
