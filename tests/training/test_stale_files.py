"""Every reader passes over a damaged checkpoint, and no writer leaves a draft or misreads a URL."""

import os
import pickle
import shutil

import jax
import numpy as np
import optax
import pytest
from typer.testing import CliRunner

import estimators as es
from estimators import feature_column as fc
from estimators.cli.app import app
from estimators.files.drafts import draft_in

BATCH = {"id": [0, 1]}, [5.0, 9.0]
IDS = fc.categorical_column_with_identity("id", 2)
TABLE = "embeddings/id_embedding"


def regressor(column=None, **options):
    columns = [column or fc.embedding_column(IDS, 2)]
    return es.DNNRegressor([], columns, **{"optimizer": "Adagrad"} | options)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    model = regressor(model_dir=folder).train(BATCH)
    first = model.get_variable_value(TABLE), model.get_slot(TABLE, "sum_of_squares")
    model.train(BATCH)
    return folder, *first


def restored_by_a_program(folder):
    columns = [fc.embedding_column(IDS, 2)]
    params = {"feature_columns": columns, "head": es.RegressionHead(), "hidden_units": []}
    program = es.compile_model(es.dnn_model_fn, feature_columns=columns, params=params)
    state = program.init(jax.random.key(0), program.encode(*BATCH))
    return program.restore(folder, state)[0].variables[TABLE]


def loaded_by_a_column(folder):
    column = fc.embedding_column(IDS, 2, ckpt_to_load_from=folder, tensor_name_in_ckpt=TABLE)
    return regressor(column, optimizer=optax.sgd(0.0)).train(BATCH).get_variable_value(TABLE)


READERS = {
    "variable": lambda folder: es.load(folder).get_variable_value(TABLE),
    "pickle": lambda f: pickle.loads(pickle.dumps(es.load(f))).get_variable_value(TABLE),
    "export": lambda f: es.load(es.load(f).export(f / "export")).get_variable_value(TABLE),
    "warm start": lambda folder: regressor(warm_start_from=folder).get_variable_value(TABLE),
    "column": loaded_by_a_column,
    "program": restored_by_a_program,
}


@pytest.fixture
def damaged(saved, tmp_path):
    folder = shutil.copytree(saved[0], tmp_path / "model")
    for chunk in folder.glob("step-2/data-*/*/0"):
        chunk.write_bytes(bytes(byte ^ 1 for byte in chunk.read_bytes()))
    with pytest.warns(UserWarning, match="does not match its checksum.*trying step 1"):
        yield folder


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_a_reader_falls_back_from_a_damaged_checkpoint(saved, damaged, read):
    np.testing.assert_array_equal(read(damaged), saved[1])


def test_so_do_slots_and_a_checkpoint_path_that_is_a_model_folder(saved, damaged):
    model = es.load(damaged)

    np.testing.assert_array_equal(model.get_slot(TABLE, "sum_of_squares"), saved[2])
    assert model.latest_checkpoint() == str(damaged / "step-1")
    assert regressor().evaluate(BATCH, checkpoint_path=damaged)["global_step"] == 1


def test_an_export_clears_the_draft_of_a_killed_one_but_not_of_one_that_runs(saved, tmp_path):
    (tmp_path / f".draft-{'a' * 32}" / "weights").mkdir(parents=True)
    (tmp_path / f".draft-{'a' * 32}.lock").touch()
    (tmp_path / ".draft-notes").touch()

    with draft_in(tmp_path) as running:
        running.mkdir()
        es.load(saved[0]).export(tmp_path)
        assert running.is_dir()

    assert sorted(os.listdir(tmp_path)) == [".draft-notes", "1"]


def test_a_url_is_never_taken_for_a_local_folder(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    url, model = "mock://bucket/run", es.load(saved[0])
    (tmp_path / "t.csv").write_text("id,y\n0,1\n1,2\n")

    for call in (
        lambda: regressor(model_dir=url),
        lambda: regressor(config=es.RunConfig(model_dir=url)),
        lambda: regressor(warm_start_from=url).train(BATCH),
        lambda: model.export(url),
        lambda: model.evaluate(BATCH, checkpoint_path=url),
        lambda: es.load(url),
        lambda: es.write_report(model, BATCH, url),
    ):
        with pytest.raises(es.ConfigError, match="mock://bucket/run is a URL"):
            call()
    for command in (
        f"export {saved[0]} {url}",
        f"predict {saved[0]} t.csv -o {url}.csv",
        f"init t.csv --label y -o {url}",
        f"serve {url}",
    ):
        assert "is a URL" in CliRunner().invoke(app, command).output
    assert os.listdir(tmp_path) == ["t.csv"]
