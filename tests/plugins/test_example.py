"""The package in `examples/plugin`, from its config to a server, with and without it installed."""

import ast
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer
from starlette.testclient import TestClient
from typer.testing import CliRunner

import estimators as es
from estimators import feature_column as fc
from estimators.cli.app import app
from estimators.serving import create_app
from tests.plugins.installing import EXAMPLE, installed

CONFIG = EXAMPLE / "reviews.yaml"
ROWS = {"text": ["good service", "cold soup, new words"], "price": [10.0, 5.0]}
NEEDS_IT = "needs the column 'tfidf'. Install the package 'example-plugin'"


@pytest.fixture
def plugin(tmp_path):
    with installed(tmp_path / "site", EXAMPLE):
        yield


def trained(folder, *overrides):
    with installed(folder / "site", EXAMPLE):
        experiment = es.from_config(CONFIG, overrides, folder / "model")
        metrics = experiment.run()
        experiment.estimator.export(folder / "export")
        return metrics, quantiles(experiment.estimator)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return folder, *trained(folder)


def quantiles(model):
    return next(model.predict(ROWS, yield_single_examples=False))["quantiles"]


def test_it_imports_only_what_is_public():
    public = {"estimators", "estimators.plugins", "estimators.feature_column"}
    nodes = [
        node for file in EXAMPLE.glob("*/*.py") for node in ast.walk(ast.parse(file.read_text()))
    ]
    froms = [n for n in nodes if isinstance(n, ast.ImportFrom) and "estimators" in n.module]
    whole = {a.name for n in nodes if isinstance(n, ast.Import) for a in n.names}
    foreign = [
        n.attr for n in nodes if isinstance(n, ast.Attribute) and ast.unparse(n.value) != "self"
    ]

    assert froms
    assert {node.module for node in froms} | {n for n in whole if "estimators" in n} <= public
    for node in froms:
        assert {a.name for a in node.names} <= set(__import__(node.module, fromlist="_").__all__)
    assert [name for name in foreign if name.startswith("_") and not name.endswith("__")] == []


def test_the_column_agrees_with_scikit_learn(plugin):
    texts = ["Good good cake", "cold cake", "", "good soup"]
    column = es.plugins.registered("column")["tfidf"]("text")
    compiled = es.compile_columns([column], learn_from={"text": texts})
    theirs = TfidfVectorizer(vocabulary=["cake", "good", "cold", "soup"]).fit_transform(texts)

    ours = compiled.apply({}, compiled.encode({"text": texts}))

    np.testing.assert_allclose(ours, theirs.toarray(), rtol=1e-6)


def test_its_config_trains_and_loads(run, plugin):
    folder, metrics, expected = run
    data = es.Dataset(EXAMPLE / "reviews.ltsv", "stars", batch_size=4)
    stars = np.array([5, 2, 1, 4, 3, 2, 5, 1])

    loaded = es.load(folder / "model")
    middle = np.array([row["predictions"][0] for row in loaded.predict(data)])

    assert type(loaded).__name__ == "ResidualEstimator"
    assert metrics["relative_error"] == pytest.approx(np.mean(abs(middle - stars) / stars), 1e-5)
    assert metrics["relative_error"] < 0.2
    assert loaded.evaluate(data) == pytest.approx(metrics)
    np.testing.assert_array_equal(quantiles(loaded), expected)


def test_a_resumed_run_equals_an_uninterrupted_one(run, plugin, tmp_path):
    es.from_config(CONFIG, ["train.max_steps=33"], tmp_path / "model").run()
    resumed = es.from_config(CONFIG, model_dir=tmp_path / "model")

    assert resumed.run() == run[1]
    with pytest.raises(es.CheckpointError, match="`max_words` was 8 and is now 9"):
        es.from_config(CONFIG, ["columns.text.max_words=9"], tmp_path / "model").run()


def test_its_export_loads_and_serves(run, plugin):
    folder, _, expected = run

    with TestClient(create_app(folder / "export")) as client:
        answer = client.post("/v1/models/export:predict", json={"inputs": ROWS}).json()

    np.testing.assert_allclose(answer["outputs"]["quantiles"], expected, rtol=1e-5)
    np.testing.assert_allclose(quantiles(es.load(folder / "export")), expected, rtol=1e-5)


def test_a_new_process_finds_it_by_its_entry_point(run):
    folder = run[0]
    path = os.pathsep.join([str(folder / "site"), str(EXAMPLE), os.environ.get("PYTHONPATH", "")])
    command = ["-m", "estimators", "predict", folder / "export", EXAMPLE / "reviews.ltsv"]

    lines = subprocess.check_output(
        [sys.executable, *command], env=os.environ | {"PYTHONPATH": path}, text=True
    ).splitlines()

    with installed(folder / "site", EXAMPLE):
        rows = es.load(folder / "model").predict(es.Dataset(EXAMPLE / "reviews.ltsv"))
        expected = [row["predictions"][0] for row in rows]
    assert [float(line.split(",")[0]) for line in lines[1:]] == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize("saved", ["model", "export"])
def test_without_it_a_model_names_the_package(run, saved, tmp_path):
    path = run[0] / saved
    (tmp_path / "a.csv").write_text("text,price\ngood,1\n")

    for use in (es.load, create_app):
        with pytest.raises(es.CheckpointError, match=NEEDS_IT):
            use(path)
    result = CliRunner().invoke(app, ["predict", str(path), str(tmp_path / "a.csv")])
    assert NEEDS_IT in " ".join(f"{result.output} {result.exception}".split())


def test_without_it_a_warm_start_names_the_package(run):
    model = es.LinearRegressor([fc.numeric_column("price")], warm_start_from=run[0] / "model")

    with pytest.raises(es.CheckpointError, match=NEEDS_IT):
        model.train((ROWS, [1.0, 2.0]), steps=1)


def test_an_export_needs_no_head_metric_model_or_format(tmp_path):
    shutil.copy(EXAMPLE / "reviews.ltsv", tmp_path / "rows")
    (tmp_path / "a.csv").write_text("price\n10\n")
    data = [f"data.train={tmp_path / 'rows'}", "data.format=ltsv", "data.epochs=1"]
    _, expected = trained(tmp_path, "model.feature_columns=[price]", *data)

    np.testing.assert_allclose(quantiles(es.load(tmp_path / "export")), expected, rtol=1e-5)
    result = CliRunner().invoke(app, ["predict", str(tmp_path / "export"), str(tmp_path / "a.csv")])
    assert result.exit_code == 0, result.output
    with pytest.raises(es.CheckpointError, match=r"head 'QuantileHead'.* package 'example-plugin'"):
        es.load(tmp_path / "model")


def test_its_own_errors_get_their_line(plugin):
    with pytest.raises(es.ConfigError, match=r"--set columns.text.max_words=0: .*at least 1"):
        es.from_config(CONFIG, ["columns.text.max_words=0"])
    with pytest.raises(es.ConfigError, match="no key 'idf_'"):
        es.from_config(CONFIG, ["columns.text.idf_=[1]"])


def test_a_saved_model_refuses_its_column(run, plugin, tmp_path):
    pytest.importorskip("tensorflow")

    with pytest.raises(es.ConfigError, match="SavedModel cannot hold the column 'text_tfidf'"):
        es.load(run[0] / "model").export(tmp_path / "saved", format="saved_model")


def test_its_format_serves_init_and_its_model_a_report(run, plugin, tmp_path):
    data = tmp_path / "reviews.ltsv"
    data.write_text((EXAMPLE / "reviews.ltsv").read_text() * 10)
    config = tmp_path / "c.yaml"

    result = CliRunner().invoke(app, ["init", str(data), "--label", "stars", "-o", str(config)])
    es.write_report(es.load(run[0] / "model"), es.Dataset(data, "stars"), tmp_path / "page.html")

    assert result.exit_code == 0, result.output
    assert es.from_config(config).train_data.keys() == ["text", "price", "stars"]
    importance = (tmp_path / "page.html").read_text().partition('<table class="importance">')[2]
    assert '<bdi title="text">' in importance.partition("</table>")[0]
