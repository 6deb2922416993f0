import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from typer.testing import CliRunner

import estimators as es
from estimators import feature_column as fc
from estimators.checkpoint import write_checkpoint
from estimators.cli.app import app
from estimators.export import is_export, load_export
from tests.export.samples import assert_same, features, predictions

ROOT = Path(__file__).parents[2]
FIXTURE = ROOT / "tests" / "fixtures" / "export-v1"
WORD = fc.embedding_column(fc.categorical_column_with_vocabulary("word"), 2)
COLUMNS = [WORD, fc.numeric_column("x", normalizer_fn="standard")]
ROWS = {"word": [["a", "b"], [], ["z"]], "x": [1.0, None, -2.0]}


@pytest.fixture(scope="module")
def exported(every_kind, tmp_path_factory):
    path = every_kind.export(tmp_path_factory.mktemp("export"))
    return path, load_export(path)


@pytest.fixture(scope="module")
def canned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("canned")
    (folder / "train.csv").write_text("id,word,x,y\n7,a|b,1,no\n8,b,2,yes\n9,c,4,maybe\n")
    data = es.Dataset(folder / "train.csv", "y", separators={"word": "|"}, batch_size=4)
    classes = {"n_classes": 3, "label_vocabulary": ["no", "yes", "maybe"]}
    model = es.DNNClassifier([3], COLUMNS, model_dir=folder / "model", **classes).train(data)
    return model, data, Path(model.export(folder / "export"))


def custom(model_fn, columns, rows, **options):
    model = es.Estimator(model_fn, feature_columns=columns, **options)
    return model.train((rows, np.zeros(len(next(iter(rows.values()))))))


def linear(features, labels, mode, params):
    y = nn.Dense(1, name="out")(es.input_layer(features, COLUMNS)) * params["scale"]
    return es.EstimatorSpec(mode, y, jnp.square(y))


def replace_graphs(folder, data):
    stored = es.open_checkpoint(Path(folder) / "graphs")
    graphs = dict.fromkeys(stored.arrays, np.frombuffer(data, np.uint8))
    write_checkpoint(stored.path, graphs, stored.metadata)


@pytest.mark.parametrize(("size", "wild"), [(1, False), (40, True), (300, True)])
def test_every_column_kind_gives_the_trained_predictions(every_kind, exported, size, wild):
    rows = features(size, seed=size, wild=wild)

    assert_same(predictions(exported[1], rows), predictions(every_kind, rows))


def test_a_process_without_the_users_code_predicts(every_kind, exported, tmp_path):
    rows = features(3, seed=1)
    script = """if True:
        import json, sys, estimators.export
        assert estimators.export.is_export(sys.argv[1]) and "jax" not in sys.modules
        found = estimators.load(sys.argv[1]).predict(json.loads(sys.argv[2]))
        print(json.dumps([row["score"].tolist() for row in found]))
    """
    command = [sys.executable, "-c", script, exported[0], json.dumps(rows)]

    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert result.returncode == 0, result.stderr
    expected = predictions(every_kind, rows)["score"]
    np.testing.assert_allclose(json.loads(result.stdout), expected, atol=1e-5)


def test_sequences_of_unequal_length_are_refused(exported):
    with pytest.raises(es.DataError, match="equally long"):
        predictions(exported[1], features(1, 0) | {"clicks": [["ash"]], "dwell": [[]]})


def test_a_file_is_read_with_kept_fields_and_class_names(canned):
    model, data, path = canned
    loaded = es.load(path.parent)

    assert_same(predictions(loaded, data), predictions(model, data))
    assert loaded.dataset_options == data.options()
    rows = list(loaded.predict(data, "classes", keep="id"))
    assert [(row["id"], *row) for row in rows] == [(i, "id", "classes") for i in "789"]


def test_it_holds_the_variables_but_no_slots_and_no_paths(canned):
    model, _, path = canned
    loaded = load_export(path)

    assert sorted(es.open_checkpoint(path / "weights").arrays) == model.get_variable_names()
    assert loaded.get_variable_names() == model.get_variable_names()
    np.testing.assert_array_equal(loaded.get_variable_value(WORD), model.get_variable_value(WORD))
    files = [file for file in path.rglob("*") if file.is_file()]
    assert not any(os.fsencode(ROOT) in file.read_bytes() for file in files)


def test_the_command_adds_a_version_with_no_data_at_hand(canned, tmp_path):
    (tmp_path / "9").mkdir()

    result = CliRunner().invoke(app, ["export", canned[0].model_dir, str(tmp_path)])

    assert result.stdout.strip() == str(tmp_path / "10")
    assert (is_export(tmp_path), is_export(canned[0].model_dir)) == (True, False)
    assert_same(predictions(load_export(tmp_path), ROWS), predictions(canned[0], ROWS))


def test_a_warm_start_exports_without_training(canned, tmp_path):
    source = canned[0].model_dir
    model = es.DNNEstimator(canned[0].params["head"], [3], COLUMNS, warm_start_from=source)

    loaded = load_export(model.export(tmp_path))

    assert_same(predictions(loaded, ROWS), predictions(canned[0], ROWS))


def test_sharded_training_exports_for_one_device(tmp_path):
    script = """if True:
        import sys, numpy as np, estimators as es
        from estimators import feature_column as fc
        config = es.RunConfig(devices=2, min_sharded_rows=2)
        model = es.LinearRegressor([fc.categorical_column_with_identity("id", 5)], config=config)
        model.train(({"id": [0, 1, 3, 4]}, [1.0, -1.0, -1.0, 1.0]), steps=2).export(sys.argv[1])
        print([row["predictions"].item() for row in model.predict({"id": [0, 1, 2, 3, 4]})])
    """
    flags = {"XLA_FLAGS": f"--xla_force_host_platform_device_count=2 {os.environ['XLA_FLAGS']}"}

    printed = subprocess.check_output(
        [sys.executable, "-c", script, tmp_path], env=os.environ | flags
    )

    found = predictions(load_export(tmp_path), {"id": [0, 1, 2, 3, 4]})["predictions"]
    np.testing.assert_allclose(found.ravel(), json.loads(printed), atol=1e-6)


def test_fixed_sizes_are_padded_and_chunked(tmp_path):
    steps = fc.sequence_numeric_column("steps")

    def model_fn(features, labels, mode, params):
        x, _ = es.sequence_input_layer(features, [steps])
        y = nn.Dense(1)(x.reshape(int(x.shape[0]), int(x.shape[1])))
        return es.EstimatorSpec(mode, y, jnp.square(y))

    model = custom(model_fn, [steps], {"steps": [[1.0, 2.0, 3.0]]})
    loaded = load_export(model.export(tmp_path))
    rows = {"steps": np.arange(450.0).reshape(150, 3) / 100}

    assert_same(predictions(loaded, rows), predictions(model, rows))
    with pytest.raises(es.DataError, match="'steps' has more than 3 steps"):
        predictions(loaded, {"steps": [[1.0] * 4]})


def test_values_on_a_boundary_keep_their_bucket_under_a_python_normalizer(tmp_path):
    def scale(x):
        return (x * 1.1 - 3) / 10

    x = np.arange(60, dtype=np.float32)
    buckets = fc.bucketized_column(fc.numeric_column("x", normalizer_fn=scale), scale(x).tolist())
    twin = fc.bucketized_column(fc.numeric_column("x", normalizer_fn=jnp.negative), [-0.5])

    def model_fn(features, labels, mode, params):
        ids = [es.input_layer(features, [column]).argmax(axis=1) for column in (buckets, twin)]
        return es.EstimatorSpec(mode, jnp.stack(ids, 1), nn.Dense(1)(jnp.ones((1, 1))).sum())

    loaded = load_export(custom(model_fn, [buckets, twin], {"x": x}).export(tmp_path))

    found = predictions(loaded, {"x": x})["predictions"]
    np.testing.assert_array_equal(found, np.stack([x + 1, x == 0], 1))


def test_a_failed_export_leaves_nothing(tmp_path):
    def model_fn(features, labels, mode, params):
        x = jax.pure_callback(np.sin, jax.ShapeDtypeStruct((1,), jnp.float32), features["x"][0])
        y = nn.Dense(1)(features["x"] + x[None])
        return es.EstimatorSpec(mode, y, y)

    model = custom(model_fn, [fc.numeric_column("x")], {"x": [1.0]})

    with pytest.raises(es.ConfigError, match="cannot be exported"):
        model.export(tmp_path)
    with pytest.raises(es.ConfigError, match="Did you mean 'saved_model'"):
        model.export(tmp_path, "savedmodel")
    assert not list(tmp_path.iterdir())


def test_a_ready_made_model_outlives_its_graphs(canned, tmp_path, caplog):
    path = shutil.copytree(canned[2], tmp_path / "1")
    replace_graphs(path, b"of another age")

    assert_same(predictions(load_export(path), ROWS), predictions(canned[0], ROWS))
    assert "rebuilt from its declaration" in caplog.text


def test_a_custom_model_outlives_its_graphs_if_given_its_code(tmp_path):
    model = custom(linear, COLUMNS, ROWS, params={"scale": 3})
    replace_graphs(model.export(tmp_path), b"of another age")

    with pytest.raises(es.CheckpointError, match=r"`linear` was Python.*model_fn="):
        load_export(tmp_path)
    assert_same(predictions(load_export(tmp_path, model_fn=linear), ROWS), predictions(model, ROWS))


def test_64_bit_variables_ask_for_x64(tmp_path, caplog):
    def model_fn(features, labels, mode, params):
        y = nn.Dense(1, param_dtype=float, name="out")(features["x"])
        return es.EstimatorSpec(mode, y, jnp.square(y))

    rows = {"x": [1.0, -2.0]}
    with jax.enable_x64(True):
        custom(model_fn, [fc.numeric_column("x")], rows).export(tmp_path)
        exact = predictions(load_export(tmp_path), rows)

    assert exact["predictions"].dtype == np.float64
    with pytest.raises(es.CheckpointError, match="JAX_ENABLE_X64=1"):
        load_export(tmp_path)
    assert_same(predictions(load_export(tmp_path, model_fn=model_fn), rows), exact)
    assert "rebuilt in 32 bits" in caplog.text


def test_a_graph_with_an_unlisted_custom_call_is_not_run(canned, tmp_path, caplog):
    like = jax.ShapeDtypeStruct((1,), jnp.float32)
    unchecked = [jax.export.DisabledSafetyCheck.custom_call("made_up")]
    call = jax.jit(jax.ffi.ffi_call("made_up", like))
    path = shutil.copytree(canned[2], tmp_path / "1")
    replace_graphs(path, jax.export.export(call, disabled_checks=unchecked)(like).serialize())

    assert_same(predictions(load_export(path), ROWS), predictions(canned[0], ROWS))
    assert "custom calls" in caplog.text


@pytest.mark.parametrize("part", ["export.json", "weights/data-*/0/*", "graphs/data-*/0/*"])
def test_damage_is_reported(canned, tmp_path, part):
    file = next(shutil.copytree(canned[2], tmp_path / "1").glob(part))
    file.write_bytes(bytes(file.stat().st_size))

    with pytest.raises(es.CheckpointError, match="damaged"):
        load_export(tmp_path)


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    (tmp_path / "export.json").write_text('{"format_version": 99}')

    with pytest.raises(es.CheckpointError, match="Upgrade"):
        load_export(tmp_path)


@pytest.mark.parametrize("graphs", ["as written", "unreadable"])
def test_format_1_still_predicts(tmp_path, graphs):
    recorded = json.loads((FIXTURE / "expected.json").read_text())
    path = shutil.copytree(FIXTURE / "1", tmp_path / "1")
    if graphs == "unreadable":
        replace_graphs(path, b"of another age")

    assert_same(predictions(load_export(path), recorded["features"]), recorded["predictions"])
