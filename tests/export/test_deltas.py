import asyncio
import copy
import json
import pickle
import shutil
from pathlib import Path

import httpx
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import estimators as es
from estimators import feature_column as fc
from estimators.checkpoint.arrays import gather
from estimators.checkpoint.folders import read_manifest
from estimators.checkpoint.row_log import RowLog, with_recent_rows
from estimators.export import graphs, patches
from estimators.serving import create_app
from estimators.serving.protocol import parse
from estimators.serving.watcher import Watcher
from tests.cli.test_commands import run

FIXTURE = Path(__file__).parents[1] / "fixtures" / "export-v2"
ROWS, WIDTH = 40_000, 8
USER = fc.embedding_column(fc.categorical_column_with_identity("user", ROWS), WIDTH)
COLUMNS = [USER, fc.indicator_column(fc.categorical_column_with_vocabulary_list("k", ["a", "b"]))]


def regressor(folder=None, **options):
    return es.DNNRegressor([], COLUMNS, folder, **{"optimizer": optax.adam(0.1)} | options)


def day(seed, size=64):
    random = np.random.default_rng(seed)
    features = {"user": random.integers(0, ROWS, size), "k": random.choice(["a", "b"], size)}
    return features, random.normal(size=size)


def size_of(folder):
    return sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file())


def patched_ids(folder, table=USER.table_name):
    return es.open_checkpoint(Path(folder, "delta")).arrays[f"ids/{table}"][...].tolist()


def assert_holds(export, model):
    exported = es.load(export)
    assert exported.get_variable_names() == model.get_variable_names()
    for name in model.get_variable_names():
        np.testing.assert_array_equal(*(own.get_variable_value(name) for own in (exported, model)))


def answers(servable, features):
    body = json.dumps({"inputs": {key: list(map(_plain, own)) for key, own in features.items()}})
    (found,) = servable.answer([parse(body.encode(), "predict", servable.required)])
    return found["predictions"].tolist()


def _plain(value):
    return np.asarray(value).tolist()


def predicted(folder, features):
    found = next(es.load(folder).predict(features, yield_single_examples=False))
    return found["predictions"].tolist()


def damage(checkpoint, array):
    """Flips the first bit of an array."""
    manifest = read_manifest(Path(checkpoint))
    block = manifest.arrays[array].blocks[0]
    file = Path(checkpoint, manifest.data, str(block.chunk), "0")
    content = bytearray(file.read_bytes())
    content[block.offset] ^= 1
    file.write_bytes(content)


@pytest.fixture
def no_searching(monkeypatch):
    """Fails a test in which the large table is compared with the last export."""
    compare = patches.differing_ids

    def guarded(old, new):
        assert np.prod(new.shape) < 2**18
        return compare(old, new)

    monkeypatch.setattr(patches, "differing_ids", guarded)


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    """A full version and three deltas under `deltas`, and the same in full under `full`."""
    folder = tmp_path_factory.mktemp("chain")
    model = regressor(folder / "model")
    for seed in range(4):
        model.train(day(seed)).export(folder / "deltas", delta=True)
        model.export(folder / "full")
    return folder


def test_a_delta_holds_the_rows_that_changed_and_loads_as_a_full_export(chain):
    for seed in (1, 2, 3):
        delta, full = (chain / name / str(seed + 1) for name in ("deltas", "full"))
        assert patched_ids(delta) == sorted(set(day(seed)[0]["user"]))
        assert size_of(delta) < size_of(full) / 100
        assert_holds(delta, es.load(full))
    exported = pickle.loads(pickle.dumps(es.load(chain / "deltas")))
    assert es.drift(exported, day(3)[0]) == es.drift(es.load(chain / "full"), day(3)[0])


def test_a_delta_is_inspected_as_the_full_version_that_it_stands_for(chain):
    delta, full = (
        json.loads(run("inspect", chain / name, "--json").stdout) for name in ("deltas", "full")
    )

    assert delta == full | {"path": str(chain / "deltas" / "4")}
    assert (delta["step"], delta["variables"][USER.table_name]["shape"]) == (4, [ROWS, WIDTH])


@pytest.mark.parametrize("routing", ["host", "device"])
def test_the_log_has_every_row_that_bags_sequences_and_shared_tables_change(
    routing, tmp_path, no_searching
):
    def model_fn(features, labels, mode, params):
        steps, _ = es.sequence_input_layer(features, [history])
        logits = es.input_layer(features, [*shared, frozen]).sum(1, keepdims=True)
        logits += es.linear_model(features, [ids[0]]) + steps.sum((1, 2))[:, None]
        return params["head"].create_estimator_spec(features, mode, logits, labels)

    ids = [fc.categorical_column_with_hash_bucket(key, 7 * ROWS) for key in "abc"]
    shared = fc.shared_embedding_columns(ids[:2], 2)
    frozen = fc.embedding_column(ids[2], 2, trainable=False)
    history = fc.embedding_column(fc.sequence_categorical_column_with_identity("h", ROWS), 8)
    model = es.Estimator(
        model_fn,
        feature_columns=[*shared, frozen, history, ids[0]],
        params={"head": es.RegressionHead()},
        optimizer=optax.adamw(0.1, weight_decay=0.1),
        config=es.RunConfig(routing=routing),
    )
    for i in range(3):
        words = {"a": [[f"x{i}", "y"], []], "b": [None, f"z{i}"], "c": ["u", "v"]}
        model.train((words | {"h": [[i + 1, 9], []]}, [1.0, 2.0]), steps=2)
        folder = model.export(tmp_path, delta=True)

    assert_holds(folder, model)
    assert patched_ids(folder, history.table_name) == [3, 9]
    stored = es.open_checkpoint(Path(folder, "delta")).arrays
    assert not [name for name in stored if name.endswith(frozen.table_name)]
    assert not Path(folder, "graphs").exists()


def test_the_command_reads_only_the_changed_rows_of_a_checkpoint(
    tmp_path, no_searching, monkeypatch
):
    folder, out = tmp_path / "model", tmp_path / "out"
    regressor(folder, optimizer="Adagrad").train(day(0))
    run("export", folder, out)
    for seed in (1, 2):
        model = es.load(folder).train(day(seed))
    expected = model.get_variable_value(USER)
    damage(model.latest_checkpoint(), USER.table_name)
    monkeypatch.delattr(graphs, "trace")

    assert run("export", folder, out, "--delta").stdout.strip() == str(out / "2")

    assert patched_ids(out / "2") == sorted({*day(1)[0]["user"], *day(2)[0]["user"]})
    np.testing.assert_array_equal(es.load(out).get_variable_value(USER), expected)


def test_more_changed_rows_than_a_checkpoint_copies_are_read_from_its_table(tmp_path, no_searching):
    model = regressor(tmp_path / "model").train(day(0))
    model.export(tmp_path)
    model.train(day(1, ROWS // 10)).train(day(2))

    assert_holds(es.load(tmp_path / "model").export(tmp_path, delta=True), model)


def test_a_delta_is_right_after_training_went_back_or_began_again(tmp_path):
    class KeepThenRestore(es.Hook):
        def begin(self, run):
            run.keep_best()

        def end(self, run):
            model.export(tmp_path, delta=True)
            run.restore_best()

    model = regressor(tmp_path / "model").train(day(0))
    shutil.copytree(tmp_path / "model", tmp_path / "earlier")
    model.train(day(1)).export(tmp_path)
    # It reaches the same step as the export did, through other rows.
    other = regressor(tmp_path / "earlier").train(day(2))
    assert_holds(folder := other.export(tmp_path, delta=True), other)
    assert patched_ids(folder) == sorted({*day(1)[0]["user"], *day(2)[0]["user"]})

    assert_holds(model.train(day(3), [KeepThenRestore()]).export(tmp_path, delta=True), model)
    for other in (
        copy.deepcopy(regressor().train(day(4))),
        es.load(tmp_path / "model", optimizer=optax.adam(0.1), sparse_updates=False).train(day(5)),
        es.load(tmp_path / "model", optimizer=optax.adam(0.1), sparse_updates=True).train(day(6)),
        es.LinearRegressor(COLUMNS).train(day(7)),
    ):
        assert_holds(folder := other.export(tmp_path, delta=True), other)
    np.testing.assert_allclose(
        predicted(folder, day(7)[0]), [own["predictions"] for own in other.predict(day(7)[0])], 1e-5
    )


@pytest.mark.parametrize(("max_size", "width"), [(None, 1024), (300, 1024), (None, 4)])
def test_a_delta_follows_words_that_are_admitted_and_evicted(max_size, width, tmp_path, request):
    if width > 4:  # Only then is the table large enough to be logged.
        request.getfixturevalue("no_searching")
    words = fc.categorical_column_with_vocabulary("w", max_size, grow=True)
    column = fc.embedding_column(words, width)
    model = es.DNNRegressor([], [column], tmp_path / "model", optimizer="Adagrad")
    features = {"w": [f"w{i}" for i in range(530)]}

    def push(first, last):
        data = {"w": features["w"][first:last], "y": np.ones(last - first)}
        # One step leaves most of the admitted words untrained.
        model.train(es.Dataset(data, label="y", batch_size=4), steps=1)
        return es.load(model.model_dir).export(tmp_path / "deltas", delta=True)

    push(0, 500)
    watcher = Watcher(tmp_path / "deltas", 1)
    for first, last in [(500, 510), (510, 520), (450, 454)]:  # The second needs more rows.
        delta = push(first, last)
        watcher.refresh()

        expected = predicted(full := model.export(tmp_path / "full"), features)
        assert answers(watcher.current, features) == predicted(delta, features) == expected
        assert 4 <= len(patched_ids(delta, column.table_name)) <= 11
        assert size_of(Path(delta, "delta")) < size_of(Path(full, "weights")) / 3
        assert Path(delta, "graphs").exists() == (first == 510 and not max_size)


def test_the_log_outlasts_more_states_than_a_byte_can_number():
    log, states = RowLog({"table": 600}), []
    for row in range(600):
        log.periods[row] = log.begin_change()
        states.append(log.name_state())

    assert log.changed_since(states[0]) == {}
    for row in (409, 598, 599):
        assert log.changed_since(states[row])["table"].tolist() == list(range(row + 1, 600))


_JSON = st.recursive(
    st.none() | st.integers(0, 2) | st.sampled_from("ab"),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from("abc"), inner),
)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(_JSON, _JSON)
def test_a_difference_turns_any_json_into_any_other(old, new):
    assert patches.apply_json(old, patches.json_difference(old, new)) == new


def test_the_server_changes_its_table_in_place_and_answers_as_from_a_full_export(chain, tmp_path):
    features = {key: np.concatenate([day(i)[0][key] for i in range(4)]) for key in ("user", "k")}
    shutil.copytree(chain / "deltas" / "1", tmp_path / "1")
    watcher = Watcher(tmp_path, 1)
    address = watcher.current.export.variables[USER.table_name].unsafe_buffer_pointer()

    for arriving in (["2"], ["3", "4"]):
        for name in arriving:
            shutil.copytree(chain / "deltas" / name, tmp_path / name)
        watcher.refresh()

        assert answers(watcher.current, features) == predicted(chain / "full" / name, features)
        table = watcher.current.export.variables[USER.table_name]
        assert table.unsafe_buffer_pointer() == address
    shutil.rmtree(tmp_path / "4")
    watcher.refresh()
    assert answers(watcher.current, features) == predicted(chain / "full" / "3", features)


@pytest.mark.parametrize(
    ("fault", "array"),
    [
        ("missing", None),
        ("replaced", None),
        ("damaged", f"rows/{USER.table_name}"),
        ("damaged", "whole/global_step"),
    ],
)
def test_a_broken_link_is_refused_until_it_is_mended(fault, array, chain, tmp_path):
    features = day(2)[0]
    for name in "12":
        shutil.copytree(chain / "deltas" / name, tmp_path / name)
    watcher = Watcher(tmp_path, 1)
    shutil.copytree(chain / "deltas" / "4", tmp_path / "4")
    if fault != "missing":
        shutil.copytree(chain / ("deltas" if fault == "damaged" else "full") / "3", tmp_path / "3")
    if fault == "damaged":
        damage(tmp_path / "3" / "delta", array)
    good = 3 if fault == "replaced" else 2

    watcher.refresh()

    with pytest.raises(es.CheckpointError, match=fault):
        es.load(tmp_path)
    assert fault in watcher.problems[4]
    assert watcher.current.number == good
    assert answers(watcher.current, features) == predicted(chain / "full" / str(good), features)
    shutil.rmtree(tmp_path / "3", ignore_errors=True)
    shutil.copytree(chain / "deltas" / "3", tmp_path / "3")
    watcher.refresh()
    watcher.refresh()
    assert (watcher.current.number, watcher.problems) == (4, {})
    assert answers(watcher.current, features) == predicted(chain / "full" / "4", features)


def test_a_full_version_is_written_where_a_delta_has_no_base(chain, tmp_path, caplog):
    model = es.load(chain / "model")
    shutil.copytree(chain / "deltas" / "2", tmp_path / "broken" / "2")
    shutil.copytree(FIXTURE.with_name("export-v1") / "1", tmp_path / "old" / "1")

    for name, reason in [("broken", "version 1, which is missing"), ("old", "had no deltas")]:
        assert Path(model.export(tmp_path / name, delta=True), "weights").is_dir()
        assert reason in caplog.text
    with pytest.raises(es.ConfigError, match="SavedModel cannot be a delta"):
        model.export(tmp_path, "saved_model", delta=True)


def test_each_request_in_flight_is_answered_from_one_version(tmp_path):
    features, labels = day(0)
    model, expected = regressor(), []
    for _ in range(6):
        model.train((features, labels)).export(tmp_path / "all", delta=True)
        expected.append(predicted(tmp_path / "all", features))
    shutil.copytree(tmp_path / "all" / "1", tmp_path / "toy" / "1")
    app = create_app(tmp_path / "toy", max_batch_size=64, poll_seconds=0.001)
    body = {"inputs": {key: own.tolist() for key, own in features.items()}}

    async def client(http):
        seen = [0]
        while seen[-1] < 5:
            found = (await http.post("/v1/models/toy:predict", json=body)).raise_for_status()
            seen.append(expected.index(found.json()["outputs"]))
            if (following := tmp_path / "all" / str(seen[-1] + 2)).exists():
                following.rename(tmp_path / "toy" / following.name)
        return seen

    async def clients():
        http = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1")
        async with app.router.lifespan_context(app), asyncio.timeout(120):
            return await asyncio.gather(*(client(http) for _ in range(8)))

    seen = asyncio.run(clients())

    assert all(own == sorted(own) for own in seen)
    assert {version for own in seen for version in own} == set(range(6))


def test_the_stored_chain_still_predicts_the_same():
    expected = json.loads((FIXTURE / "expected.json").read_text())

    found = predicted(FIXTURE, expected["features"])

    np.testing.assert_allclose(found, expected["predictions"], rtol=1e-5)


def test_the_stored_row_log_and_summary_are_still_read():
    checkpoint = es.open_checkpoint(FIXTURE / "model")
    state = json.loads((FIXTURE / "1" / "export.json").read_text())["state"]
    table = "embeddings/w_embedding"

    ids = RowLog.of_checkpoint(checkpoint).changed_since(state)[table]

    assert ids.tolist() == patched_ids(FIXTURE / "2", table) == [1, 40]
    found = gather(with_recent_rows(checkpoint)[table], ids)
    np.testing.assert_array_equal(found, es.load(FIXTURE).get_variable_value(table)[ids])
    assert es.drift(es.load(FIXTURE), {"w": ["new", "w01"]})["w"]["shift"] == 0
