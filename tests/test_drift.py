import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from prometheus_client.parser import text_string_to_metric_families
from scipy.spatial.distance import jensenshannon
from starlette.testclient import TestClient

import estimators as es
from estimators import feature_column as fc
from estimators.serving import create_app
from tests.cli.test_commands import run
from tests.report.page import Page

FIXTURES = Path(__file__).with_name("fixtures")
COLUMNS = [
    fc.numeric_column("age", default_value=0),
    fc.numeric_column("height"),
    fc.categorical_column_with_vocabulary_list("town", ["Oslo", "Rome", "Bern"]),
    fc.categorical_column_with_hash_bucket("user", 100, dtype="int64"),
]


def people(seed, size, *, age=40, towns=(0.5, 0.3, 0.15, 0.05, 0)):
    random = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "age": np.where(random.random(size) < 0.1, np.nan, random.normal(age, 10, size)),
            "height": random.normal(170, 10, size),
            "town": random.choice(["Oslo", "Rome", "Bern", "Lima", None], size, p=towns),
            "user": random.zipf(1.3, size),
            "y": random.integers(0, 2, size),
        }
    )


def moved(size=2000):
    return people(1, size, age=60, towns=(0.2, 0.3, 0.1, 0.2, 0.2))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drift")
    frame = people(0, 3000)
    frame.to_csv(folder / "train.csv", index=False)
    model = es.LinearClassifier(COLUMNS, model_dir=folder / "model")
    model.train(es.Dataset(folder / "train.csv", label="y", batch_size=1000))
    model.export(folder / "people")
    return model, frame, folder


def test_fields_are_ranked_by_shift_with_the_shares_that_pandas_gives(trained):
    model, before, _ = trained
    now = moved()

    found = es.drift(model, now)

    assert list(found)[:2] == ["age", "town"]
    assert max(found["height"]["shift"], found["user"]["shift"]) < 0.01
    towns = pd.concat([f.town.value_counts(dropna=False) for f in (before, now)], axis=1).fillna(0)
    assert found["town"] == pytest.approx(
        {
            "shift": jensenshannon(*towns.to_numpy().T, base=2) ** 2,
            "missing": now.town.isna().mean(),
            "missing_in_training": 0,
            "unknown": (now.town.dropna() == "Lima").mean(),
            "unknown_in_training": (before.town == "Lima").mean(),
        }
    )
    assert found["age"]["missing_in_training"] == pytest.approx(before.age.isna().mean())
    assert found["user"]["unknown"] is None


def test_the_training_data_has_no_shift_in_any_format(trained):
    model, frame, folder = trained
    frame.astype({"town": "category"}).to_parquet(folder / "same.parquet")

    for data in (frame, folder / "train.csv", folder / "same.parquet"):
        assert [own["shift"] for own in es.drift(model, data).values()] == [0] * 4


def test_the_command_gives_the_same_for_a_folder_and_an_export(trained):
    model, _, folder = trained
    moved().drop(columns="y").to_csv(file := folder / "new.csv", index=False)

    for name in ("model", "people"):
        printed = run("drift", folder / name, file, "--json").stdout
        assert json.loads(printed) == es.drift(model, moved())
    lines = run("drift", folder / "people", file).stdout.splitlines()
    assert [line.split()[0] for line in lines[2:4]] == ["age", "town"]


def test_the_report_draws_the_fields_in_order_of_shift(trained, tmp_path):
    found = es.drift(trained[0], moved())

    es.write_report(trained[0], es.Dataset(moved(), label="y"), tmp_path / "report.html")

    page = Page(tmp_path / "report.html")
    ((_, *rows),) = page.tables("drift")
    assert [row[0] for row in rows] == list(found)
    assert rows[1][2:4] == [f"{found['town']['shift']:.4f}", f"{found['town']['missing']:.1%}"]
    bars = page.root.findall(".//table[@class='drift']//div")
    widths = [float(bar.get("style").strip("width: %")) for bar in bars]
    shifts = np.array([own["shift"] for own in found.values()])
    np.testing.assert_allclose(widths, 100 * shifts / shifts[0], atol=0.1)


def test_the_summary_is_of_all_of_a_long_sorted_input_and_of_the_last_data():
    model = es.LinearRegressor([fc.numeric_column("x")])
    first = {"x": np.linspace(0, 1, 100_000), "y": np.zeros(100_000)}
    second = {"x": np.full(10, 2.0), "y": np.zeros(10)}

    model.train(es.Dataset(first, label="y", batch_size=10_000, shuffle=False))
    assert es.drift(model, first)["x"]["shift"] < 0.002
    assert es.drift(model, second)["x"]["shift"] == pytest.approx(1)
    model.train(es.Dataset(second, label="y"))
    assert es.drift(model, second)["x"]["shift"] == 0


def test_batches_of_many_calls_and_their_lists_make_one_summary():
    model = es.LinearRegressor([fc.categorical_column_with_vocabulary_list("tags", ["a", "b"])])
    batches = [{"tags": [["a", "b", "c"], []]}, {"tags": ["a", "a"]}]
    for batch in batches * 40:
        model.train((batch, [0.0, 1.0]))

    assert es.drift(model, batches)["tags"] == pytest.approx(
        {"shift": 0, "missing": 1 / 4, "missing_in_training": 1 / 4}
        | {"unknown": 1 / 5, "unknown_in_training": 1 / 5}
    )


def test_a_few_more_steps_on_the_same_data_keep_the_fuller_summary(tmp_path):
    data = es.Dataset({"x": np.arange(60_000.0), "y": np.zeros(60_000)}, label="y", shuffle=False)
    data = data.replace(batch_size=29_900)
    model = es.LinearRegressor([fc.numeric_column("x", normalizer_fn="standard")], tmp_path)
    before = es.drift(model.train(data, steps=2), data)

    assert es.drift(es.load(tmp_path).train(data, resume=True), data) == before


@pytest.mark.parametrize("name", ["model-v1", "export-v1"])
def test_a_model_without_a_summary_says_what_to_do(name):
    with pytest.raises(es.CheckpointError, match=r"no summary .* Train it for one more step"):
        es.drift(es.load(FIXTURES / name), {"x": [1]})


def test_the_server_gives_the_same_figures_for_its_latest_traffic(trained):
    model, _, folder = trained
    client = TestClient(create_app(folder / "people", max_batch_size=1))

    def send(frame):
        instances = json.loads(frame.drop(columns="y").to_json(orient="records"))
        client.post("/v1/models/people:predict", json={"instances": instances}).raise_for_status()

    def scrape():
        text = client.get("/monitoring/prometheus/metrics").text
        return {
            (sample.name.removeprefix("estimators_"), *sample.labels.values()): sample.value
            for family in text_string_to_metric_families(text)
            for sample in family.samples
        }

    assert ("field_shift", "age") not in scrape()
    send(people(2, 500))
    now = moved(10_000)
    for start in range(0, len(now), 125):
        send(now[start : start + 125])
    client.post("/v1/models/people:predict", json={"instances": [{"age": "old"}]})
    client.post("/v1/models/people:guess", json={})

    figures = scrape()
    for field, own in es.drift(model, now).items():
        assert figures["field_shift", field] == pytest.approx(own["shift"])
        assert figures["field_missing_ratio", field] == pytest.approx(own["missing"])
        assert figures.get(("field_unknown_ratio", field)) == pytest.approx(own["unknown"])
    assert figures["requests_total", "predict", "200"] == 81
    assert figures["requests_total", "predict", "400"] == 1
    assert figures["requests_total", "other", "400"] == 1
    assert figures["request_duration_seconds_count", "predict"] == 82
    assert figures["request_duration_seconds_sum", "predict"] > 0
    assert figures[("examples_total",)] == 10_500
    assert figures[("model_version",)] == 1
