"""With a fixed share of each batch, a process has as much to do in a cluster of any size."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import estimators as es
from tests.scaling import launch
from tests.scaling.in_shares import BLOCK_BYTES, ROWS, SHARE, STEPS, WIDTH, model, table
from tests.scaling.models import assert_close, pair, state_of


@pytest.fixture(scope="module", params=[2, 4, 8])
def processes(request):
    return request.param


@pytest.fixture(scope="module")
def folder(tmp_path_factory, processes):
    return tmp_path_factory.mktemp("shares")


@pytest.fixture(scope="module")
def found(folder, processes):
    pq.write_table(pa.table(table(processes)), folder / "rows.parquet", row_group_size=SHARE)
    address, everyone = launch.free_address(), range(processes)
    launch.finish(
        [
            launch.start("in_shares", folder, me, address, processes, me, devices=1)
            for me in everyone
        ]
    )
    return [launch.found(folder, me) for me in everyone]


def test_a_process_encodes_and_packs_its_own_rows_and_sends_none(found, processes):
    for own in found:
        # It also reads one global batch, to trace the model. A new layout repacks what is ahead.
        assert own["rows encoded"] == SHARE * STEPS + SHARE * processes
        assert SHARE * STEPS <= own["rows packed"] - SHARE * processes <= 2 * SHARE * (STEPS + 1)
        assert own["rows sent"] == 0


def test_a_process_writes_and_reads_its_share_of_a_checkpoint(found):
    table_and_slot = 2 * 4 * ROWS * WIDTH
    for own in found:
        assert table_and_slot - BLOCK_BYTES <= own["bytes written"] <= table_and_slot + BLOCK_BYTES
        assert table_and_slot <= own["bytes read"] <= table_and_slot + 1000


def test_the_same_global_batches_give_the_same_model(found, folder, processes):
    data, order = table(processes), np.arange(processes * SHARE * STEPS)
    batches = order.reshape(processes, STEPS, SHARE).swapaxes(0, 1).reshape(STEPS, -1)
    batches = [pair({k: [v[i] for i in rows] for k, v in data.items()}) for rows in batches]

    alone = model(processes).train(batches)

    saved = es.load(folder / "model" / f"step-{STEPS}")
    assert_close(state_of(saved), state_of(alone))
    for own in found:
        assert_close(own["metrics"], alone.evaluate(batches))


def test_damage_that_one_process_finds_sends_all_to_the_checkpoint_before(found, processes):
    assert [own["step after damage"] for own in found] == [STEPS] * processes
