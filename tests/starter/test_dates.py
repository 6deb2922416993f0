"""Parts of dates: as columns, on the way to a served model, and as `init` chooses them."""

import numpy as np
import pandas as pd
import pytest
from starlette.testclient import TestClient

import estimators as es
from estimators import feature_column as fc
from estimators.serving import create_app
from estimators.starter import starter_config
from tests.starter.test_rules import parsed

# Old releases of Arrow use a part of pandas that is deprecated.
pytestmark = pytest.mark.filterwarnings("error", "ignore:Series.values returning an ndarray")

SECONDS = np.random.default_rng(0).integers(800 * 86_400, size=600)
TIMES = pd.Series(pd.Timestamp("2023-01-01") + pd.to_timedelta(SECONDS, "s"))
PARTS = ("days", "year", "month", "day", "weekday", "hour")


def read(values, parts=PARTS, **arguments):
    columns = [fc.numeric_column("when", date_part=part, **arguments) for part in sorted(parts)]
    numbers = es.compile_columns(columns).encode({"when": values}).numbers
    return dict(zip(sorted(parts), np.asarray(numbers).T.tolist(), strict=True))


def saved(folder, when):
    frame = pd.DataFrame({"when": when, "x": SECONDS[: len(when)] % 7})
    frame.assign(y=SECONDS[: len(when)] % 2).to_csv(folder / "data.csv", index=False)
    return folder / "data.csv"


def date_columns(config):
    sources = [entry.get("source_column", {}) for entry in config["columns"].values()]
    return {s["date_part"]: s.get("date_format") for s in sources if "date_part" in s}


@pytest.mark.parametrize(
    ("values", "format"),
    [
        (TIMES, None),
        (TIMES.to_numpy(), None),
        (TIMES.dt.tz_localize("Asia/Tokyo"), None),
        (TIMES.dt.strftime("%Y-%m-%dT%H:%M:%S.%f-05:00").tolist(), None),
        (TIMES.dt.strftime("%m/%d/%Y %I:%M %p"), "%m/%d/%Y %I:%M %p"),
        (TIMES, "%d.%m.%Y"),
    ],
)
def test_parts_are_those_of_the_clock_as_written(values, format):
    expected = {
        part: getattr(TIMES.dt, part.replace("weekday", "day_of_week")).tolist()
        for part in PARTS[1:]
    }
    expected["days"] = (TIMES - pd.Timestamp(0)).dt.days.tolist()

    assert read(values, date_format=format) == expected


def test_a_missing_date_is_a_missing_number():
    assert read(["2024-03-01", "", None], ["month"], default_value=0) == {"month": [3, 0, 0]}
    with pytest.raises(es.DataError, match=r"row 1: .*'month\(when\)' is missing"):
        read(["2024-03-01", None], ["month"])


@pytest.mark.parametrize("word", ["2023-02-29", "01/02/2024", "1701011231230", "soon"])
def test_what_is_no_date_is_named(word):
    with pytest.raises(es.DataError, match=f"row 2: the feature 'when'.*'{word}'.*date_format"):
        read(["2024-03-01", "2024-03-01", word])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"date_part": "moth"}, "'month'"),
        ({"date_format": "%Y"}, "date_part"),
        *(({"date_part": "day", "date_format": f}, "strptime") for f in ("dd/mm", "%Q", "%d%d", 1)),
    ],
)
def test_a_wrong_declaration_is_refused(arguments, message):
    with pytest.raises(es.ConfigError, match=message):
        fc.numeric_column("when", **arguments)


@pytest.mark.parametrize(
    ("format", "parts"),
    [
        ("%d/%m/%Y", {"weekday", "day", "month", "days"}),
        ("%Y%m%d", {"weekday", "day", "month", "days"}),
        ("%b %d, %Y", {"weekday", "day", "month", "days"}),
        ("%m/%d/%Y %I:%M %p", {"hour", "weekday", "day", "month", "days"}),
        ("%H:%M", {"hour"}),
    ],
)
def test_init_finds_how_dates_are_written(tmp_path, format, parts):
    config = parsed(saved(tmp_path, TIMES.dt.strftime(format)))

    assert date_columns(config) == dict.fromkeys(parts, format)
    assert "separators" not in config["data"]


def test_init_uses_no_part_that_has_not_come_round(tmp_path):
    config = parsed(saved(tmp_path, pd.date_range("2024-01-25", periods=400, freq="h")))

    assert date_columns(config) == dict.fromkeys(["hour", "weekday", "days"])


def test_init_does_not_guess_between_day_and_month(tmp_path):
    when = TIMES[TIMES.dt.day <= 12].dt.strftime("%d/%m/%Y").tolist()

    with pytest.warns(UserWarning, match="'%d/%m/%Y' or '%m/%d/%Y'.*--date-format"):
        assert not date_columns(parsed(saved(tmp_path, when)))
    assert date_columns(parsed(saved(tmp_path, when), date_format="%m/%d/%Y"))["day"] == "%m/%d/%Y"
    when[4] = "13/01/2023"  # A held-out row settles it too.
    assert date_columns(parsed(saved(tmp_path, when)))["day"] == "%d/%m/%Y"


def test_init_names_the_row_that_spoils_a_date(tmp_path):
    when = TIMES.dt.strftime("%Y-%m-%d").tolist()
    when[504] = "0000-00-00"

    with pytest.warns(UserWarning, match="line 506 has '0000-00-00'.*--na-value"):
        assert not date_columns(parsed(saved(tmp_path, when)))
    assert date_columns(parsed(saved(tmp_path, when), na_values=["0000-00-00"]))


def test_an_untouched_config_holds_on_later_dates_when_loaded_exported_and_served(tmp_path):
    times = pd.Series(pd.date_range("2024-01-01", periods=600, freq="67min"))
    weekend = times.dt.day_of_week > 4
    frame = pd.DataFrame({"when": times.dt.strftime("%d.%m.%Y %H:%M"), "y": weekend})
    frame.to_csv(tmp_path / "data.csv", index=False)
    with pytest.warns(UserWarning, match="'when' gives the label away"):
        (tmp_path / "config.yaml").write_text(starter_config(tmp_path / "data.csv", "y"))
    es.from_config(tmp_path / "config.yaml", ["train.max_steps=100"], tmp_path / "model").run()
    week = {"when": [f"0{day}.02.2027 12:00" for day in range(1, 8)]}

    model = es.load(tmp_path / "model")
    exported = es.load(model.export(tmp_path / "shop"))
    client = TestClient(create_app(tmp_path / "shop", max_batch_size=1))
    served = client.post("/v1/models/shop:predict", json={"inputs": week}).json()["outputs"]
    refused = client.post("/v1/models/shop:predict", json={"instances": ["soon"]})

    logits = np.array([row["logits"] for row in model.predict(week)])
    assert (logits.ravel() > 0).tolist() == [False] * 5 + [True] * 2
    np.testing.assert_allclose([row["logits"] for row in exported.predict(week)], logits, 1e-4)
    np.testing.assert_allclose(served["logits"], logits, 1e-4)
    assert refused.status_code == 400
    assert "'when' should be a date" in refused.json()["error"]


def test_the_field_to_parse_is_the_date_itself():
    assert list(fc.make_parse_example_spec([fc.numeric_column("a", date_part="day")])) == ["a"]
