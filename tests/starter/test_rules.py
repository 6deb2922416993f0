"""What `init` makes of small files, seen in the config that it prints."""

import re

import numpy as np
import pandas as pd
import pytest
from ruamel.yaml import YAML
from sklearn.metrics import log_loss
from typer.testing import CliRunner

import estimators as es
from estimators.cli.app import app
from estimators.starter import starter_config
from estimators.starter.sampling import take_sample

ROWS = 600
pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def save(tmp_path, rng):
    """Saves fields beside a number `x` and a label `y` that have nothing to do with each other."""

    def save(fields, name="data.csv", **options):
        rows = len(next(iter(fields.values()), range(ROWS)))
        frame = pd.DataFrame({"x": rng.normal(size=rows), "y": rng.integers(2, size=rows)} | fields)
        write = frame.to_parquet if name.endswith("parquet") else frame.to_csv
        write(tmp_path / name, index=False, **options)
        return tmp_path / name

    return save


def parsed(path, label="y", **options):
    return YAML(typ="safe").load(starter_config(path, label, **options))


def entries_of(config, key):
    return {name for name, entry in config["columns"].items() if key in entry.get("for_each", ())}


def crosses_of(config):
    ids = [entry.get("categorical_column", {}) for entry in config["columns"].values()]
    return [own["keys"] for own in ids if "keys" in own]


def built(path, label="y", **options):
    config = path.with_name("config.yaml")
    config.write_text(starter_config(path, label, **options), "utf-8")
    return es.from_config(config, ["train.max_steps=60"], path.with_name("model"))


def test_a_number_that_never_repeats_gets_no_vocabulary(save, rng):
    x = rng.normal(size=20_000)
    serial = rng.choice(40_000_000, len(x), replace=False)
    config = parsed(save({"serial": serial, "x": x, "y": (x + rng.normal(size=len(x)) > 0) * 1}))

    assert entries_of(config, "serial") == {"numbers"}


def test_short_rows_and_a_footer_are_named_and_then_written_to_the_config(tmp_path):
    rows = "".join(f"{i % 2}\t{i % 7}\tp" + ("\n" if i % 3 else "\tq\tr\n") for i in range(90))
    (tmp_path / "t.txt").write_text(rows + "90 rows\n")
    command = ["init", str(tmp_path / "t.txt"), "--label", "y", "--names", "y,a,b,c,d"]

    refused = CliRunner().invoke(app, command)
    done = CliRunner().invoke(app, [*command, "--allow-short-rows", "--skip-footer", "1"])

    assert "allow_short_rows" in refused.stderr
    assert "from 90 rows" in done.stdout
    data = YAML(typ="safe").load(done.stdout)["data"]
    assert (data["allow_short_rows"], data["skip_footer"]) == (True, 1)


@pytest.mark.parametrize(
    ("labels", "kind", "arguments"),
    [
        ([0, 1], "BinaryClassHead", {}),
        (["true", "false"], "BinaryClassHead", {}),
        (["<=50K", "<=50K", ">50K"], "BinaryClassHead", {"label_vocabulary": ["<=50K", ">50K"]}),
        (["no", "yes", "yes"], "BinaryClassHead", {"label_vocabulary": ["yes", "no"]}),
        ([0, 1, 2], "MultiClassHead", {"n_classes": 3}),
        ([1, 2, 3], "MultiClassHead", {"n_classes": 3, "label_vocabulary": ["1", "2", "3"]}),
        ([0.5, 1.5, 4.0], "RegressionHead", {"label_normalizer": "standard"}),
        (list(range(100)), "RegressionHead", {"label_normalizer": "standard"}),
    ],
)
def test_the_label_decides_the_task(save, labels, kind, arguments):
    head = parsed(save({"y": np.resize(labels, ROWS)}))["model"]["head"]

    assert head == {"type": kind} | arguments


def test_a_class_that_only_a_held_out_row_has_is_listed(save):
    labels = np.resize(["a", "b"], ROWS)
    labels[4] = "c"

    assert parsed(save({"y": labels}))["model"]["head"]["label_vocabulary"] == ["a", "b", "c"]


def test_a_threshold_makes_two_classes_and_blank_labels_are_counted(save):
    path = save({"y": np.resize([3.0, 20.0, 40.0, np.nan], ROWS)})

    config = parsed(path, threshold=15.0)

    assert config["model"]["head"]["type"] == "BinaryClassHead"
    assert config["data"]["label_threshold"] == 15
    assert config["data"]["skip_missing_labels"] is True
    assert "no label: 150." in starter_config(path, "y")


def test_a_wild_label_is_named(save):
    with pytest.warns(UserWarning, match="One label, 1e\\+06, makes up most"):
        parsed(save({"y": [*np.linspace(0, 1, ROWS - 2), 1e6, 0.5]}))


def test_few_whole_numbers_may_be_a_quantity(save):
    config = parsed(save({"y": np.resize([1, 2, 3], ROWS)}), classes=False)

    assert config["model"]["head"]["type"] == "RegressionHead"


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        ({}, {"label": "why"}, "--label names 'why'.*--names"),
        ({}, {"ignore": ["xx"]}, "--ignore names 'xx'.*'x'"),
        ({}, {"ignore": ["x"]}, "No field"),
        ({}, {"threshold": 1}, "from 0 to 1.*one class"),
        ({"y": ["a", "b"] * 50}, {"threshold": 1}, "holds text"),
        ({"y": [1] * 100}, {}, "the same in every row"),
        ({"y": [None] * 100}, {}, "missing in every row"),
        ({"y": [*range(99), np.inf]}, {}, "infinite"),
        ({"y": [*range(50), *["-"] * 50]}, {}, "line 52.*'-'.*--na-value"),
        ({"y": [f"w{i}" for i in range(1500)]}, {}, "too many classes"),
        ({"y": [0, 1] * 5}, {}, "10 labelled rows"),
    ],
)
def test_what_cannot_be_trained_is_refused(save, fields, options, message):
    with pytest.raises(es.EstimatorsError, match=message):
        parsed(save(fields), **options)


def test_a_broken_line_far_down_is_reported(save):
    path = save({"y": np.resize([0, 1], 40_000)})
    path.write_text(path.read_text() + "1,0,extra\n")

    with pytest.raises(es.DataError, match="line 40002"):
        parsed(path)


def test_each_kind_of_field_gets_its_column(save, rng):
    fields = {
        "flag": rng.integers(2, size=ROWS),
        "blanks": rng.choice([1.5, 2.5, 3.5, np.nan], ROWS),
        "city": rng.choice(["New York", "San Jose", "Los Angeles"], ROWS),
        "storeId": rng.integers(5, size=ROWS),
        "area": rng.choice(["00501", "02134", "90210"], ROWS),
        "clicks": rng.zipf(2, ROWS),
        "paid": rng.integers(50, size=ROWS),
        "genres": ["|".join(rng.choice([*"abcde"], n)) for n in rng.integers(1, 4, ROWS)],
        "review": [" ".join(rng.choice([*"abcdefgh"], 6)) for _ in range(ROWS)],
        "share": [f"{n}%" for n in rng.integers(100, size=ROWS)],
        "year": [2024] * ROWS,
        "nothing": [None] * ROWS,
    }

    config = parsed(save(fields))

    def types(key):
        entries = [config["columns"][name] for name in entries_of(config, key)]
        ids = [entry.get("categorical_column", entry) for entry in entries]
        return {(i["type"], i.get("dtype")) for i in ids if isinstance(i, dict)}

    assert types("flag") == {("numeric", None)}
    assert types("blanks") == types("paid") == {("piecewise_linear", None)}
    assert types("share") == types("clicks") == types("paid")
    assert types("city") == types("area") == {("vocabulary", None), ("hash_bucket", None)}
    assert types("genres") == {("vocabulary", None)}
    assert types("storeId") == {("vocabulary", "int64"), ("hash_bucket", "int64")}
    assert types("year") == types("nothing") == set()
    assert config["data"]["separators"] == {"genres": "|", "review": " "}


def test_numbers_are_read_as_spreadsheets_format_them():
    column = es.compile_columns([es.feature_column.numeric_column("x")])

    spelled = {"12%": 0.12, "-0.5 %": -0.005, "1,200.5%": 12.005, "3": 3, "(7)": -7, "7.5-": -7.5}
    spelled |= {"$1,200.50": 1200.5, "-£4": -4, "($4)": -4, "4 €": 4, "(2.5%)": -0.025}

    batch = column.encode({"x": list(spelled)})

    np.testing.assert_allclose(batch.numbers[:, 0], list(spelled.values()), 1e-6)
    for word in ["%", "12%%", "1%2", "1,5%", "$", "1$2", "(-1)", "-1-", "(1", "$1,200"]:
        with pytest.raises(es.DataError, match=f"row 1.*'{re.escape(word)}'"):
            column.encode({"x": ["1%", word]})


def test_a_word_that_is_read_as_missing_is_named(save):
    countries = np.resize(["NO", "SE", "ZA"], ROWS)
    countries[[4, 9]] = "NA"
    path = save({"country": countries})

    assert "# 'NA' is read as missing, in 'country' (2)." in starter_config(path, "y")
    assert "read as missing" not in starter_config(path, "y", na_values=["-"])


def test_a_word_far_down_makes_a_field_text(save):
    grades = np.resize(["1", "2", "3"], 40_000)
    grades[-1] = "F"

    assert entries_of(parsed(save({"grade": grades})), "grade") == {"categories", "statistics"}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (np.arange(ROWS) + 1000, "unique per row, like a row number"),
        ([f"{i * 7919:x}z" for i in range(ROWS)], "unique per row, or nearly, like an id"),
        ([f"{'$€'[i % 2]}{i}.50" for i in range(ROWS)], "several currencies"),
        ([f"{i},5 %" for i in range(ROWS)], "line 2.*decimal"),
        ([f"{i % 99} kg" for i in range(ROWS)], "a unit, such as '0 kg'"),
        ([*np.linspace(0, 1, ROWS - 1), "n.a."], "line 601.*'n.a.'.*--na-value"),
        ([*np.linspace(0, 1, ROWS - 1), np.inf], "infinite"),
    ],
)
def test_a_useless_field_is_left_out_aloud(save, values, message):
    with pytest.warns(UserWarning, match=f"'odd' is left out.*{message}"):
        config = parsed(save({"odd": values}))

    assert not entries_of(config, "odd")


@pytest.mark.parametrize("task", ["classes", "quantity"])
def test_a_field_that_gives_the_label_away_is_named(save, rng, task):
    amount = rng.lognormal(size=3000)
    label = np.where(amount > 1, "big", "small") if task == "classes" else amount**2

    with pytest.warns(UserWarning, match="'amount' gives the label away"):
        text = starter_config(save({"amount": amount, "y": label}), "y")

    assert "# 'amount' gives the label away" in text


def test_a_strong_field_is_suspect_only_if_it_stands_alone(save, rng):
    size = rng.normal(size=3000)
    weight, height = size + rng.normal(0, 0.6, (2, 3000))

    starter_config(save({"weight": weight, "height": height, "y": size}), "y")
    with pytest.warns(UserWarning, match="'weight' may give the label away"):
        starter_config(save({"weight": weight, "y": size}), "y")


def test_only_fields_that_matter_together_are_crossed(save, rng):
    a, b, c = rng.integers(6, size=(3, 3000))
    words = np.array([*"uvwxyz"])

    config = parsed(save({"a": words[a], "b": words[b], "c": words[c], "y": (a + b) % 2}))

    assert crosses_of(config) == [["a", "b"]]


def test_two_numbers_that_make_a_map_are_crossed_by_their_ranges(save, rng):
    east, north = rng.random((2, 30_000))

    config = parsed(save({"east": east, "north": north, "y": (east > 0.5) ^ (north > 0.5)}))

    [keys] = crosses_of(config)
    assert [key["source_column"]["key"] for key in keys] == ["east", "north"]


def test_a_number_that_acts_as_an_id_gets_a_growing_vocabulary_unless_told_otherwise(save, rng):
    route = rng.integers(300, size=6000)
    late = rng.random(6000) < rng.uniform(0.1, 0.9, 300)[route]

    path = save({"route": route, "y": late})

    assert entries_of(parsed(path), "route") == {"ids", "statistics"}
    assert parsed(path)["columns"]["ids"]["categorical_column"]["grow"] is True
    assert entries_of(parsed(path, numbers=["route"]), "route") == {"numbers"}


def test_a_field_is_a_category_on_request(save, rng):
    path = save({"size": rng.integers(5, size=ROWS), "word": rng.choice(["p", "q"], ROWS)})

    def init(*options):
        return CliRunner().invoke(app, ["init", str(path), "--label", "y", *options])

    config = YAML(typ="safe").load(init("--category", "size").stdout)

    assert entries_of(config, "size") == {"categories", "statistics"}
    assert entries_of(parsed(save({"n": range(ROWS)}, "n.csv"), categories=["n"]), "n")
    assert "--number names 'word'" in init("--number", "word").stderr
    assert "both" in init("--number", "size", "--category", "size").stderr


def test_a_quantity_whose_exact_values_matter_takes_a_fraction_later(save, rng):
    size = rng.integers(50, size=3000)
    kind = rng.integers(4, size=3000)
    y = size + 20 * rng.normal(size=50)[size] + 30 * (kind == size % 4) + rng.normal(size=3000)
    with pytest.warns(UserWarning, match="label away"):
        experiment = built(save({"size": size, "kind": kind, "y": y}))
    experiment.run()

    rows = experiment.estimator.predict({"size": [7, 7.01], "kind": [1, 1.01], "x": [0, 0]})

    assert "size_bucketized_target_statistics" in [
        column.name for column in experiment.estimator.feature_columns
    ]
    assert np.ptp([row["predictions"] for row in rows]) < 0.1 * y.std()


def test_the_date_of_a_lakes_folder_is_no_category(save, tmp_path):
    for day in range(1, 4):
        (tmp_path / f"dt=2026-03-0{day}").mkdir()
        save({}, f"dt=2026-03-0{day}/part.csv")

    assert not entries_of(parsed(tmp_path), "dt")


def test_no_wild_value_gives_a_wild_prediction(save, rng):
    a, b = rng.normal(size=(2, ROWS))
    a[7] = 1e9
    y = 100 + b + np.clip(a, -3, 3)
    experiment = built(save({"a": a, "b": b, "y": y}))

    error = experiment.run()["average_loss"]
    wild = {"a": [1e30, -1e30, 0.0], "b": [0.0, 0.0, 3e38], "x": [0.0] * 3}
    predicted = np.ravel([row["predictions"] for row in experiment.estimator.predict(wild)])

    assert error < 0.1 * y.var()
    assert (abs(predicted - 100) < np.ptp(y)).all()


def test_few_rows_of_many_ids_are_not_learned_by_heart(save, rng):
    ids = {f"c{i}_id": rng.zipf(1.3, 2000) % 5000 for i in range(6)}
    chance = np.where(ids["c0_id"] % 2, 0.1, 0.4)
    y = rng.random(2000) < chance
    config = save(ids | {"y": y}).with_name("config.yaml")
    config.write_text(starter_config(config.with_name("data.csv"), "y"))

    loss = es.from_config(config, model_dir=config.with_name("model")).run()["average_loss"]

    assert loss < log_loss(y[4::5], np.full(400, y.mean()))


def test_a_table_of_mostly_ids_is_regularized_more(save, rng):
    ids = {f"c{i}_id": rng.integers(50, size=ROWS) for i in range(4)}

    few, many = parsed(save({"c_id": ids["c0_id"]})), parsed(save(ids))

    assert many["model"]["dropout"] > few["model"]["dropout"]
    counts = [own["columns"]["ids"]["categorical_column"]["min_count"] for own in (few, many)]
    assert counts == [20, 200]


AWKWARD = ["no", "1e3", "a: b", "#c", "[d]", "it's", 'say "e"', "f\\n", "*g", "é\u2028ü", "h\ni"]


def test_any_name_or_class_stays_text(save, rng):
    fields = {name: rng.choice(["p", "q"], ROWS) for name in [*AWKWARD, "numbers", "<<"]}
    path = save(fields | {"y": rng.choice(AWKWARD, ROWS)})

    model = built(path).estimator

    parts = [part for column in model.feature_columns for part in column.walk()]
    assert {part.key for part in parts if hasattr(part, "key")} == {"x", *fields}
    assert sorted(model.params["head"].label_vocabulary) == sorted(AWKWARD)


def test_a_typed_file_trains_as_it_stands(save, rng):
    kind = rng.integers(3, size=ROWS)
    fields = {
        "vector": list(np.eye(3)[kind] + rng.normal(0, 0.1, (ROWS, 3))),
        "tags": [list(rng.choice([*"abc"], n)) for n in rng.integers(3, size=ROWS)],
        "item_ids": [list(rng.integers(9, size=n)) for n in rng.integers(1, 4, ROWS)],
        "day": rng.choice(pd.date_range("2024-01-01", periods=9), ROWS),
        "user_id": rng.choice([1.0, 2.0, 3.0, np.nan], ROWS),
        "y": kind + 1.0,
    }

    assert built(save(fields, "data.parquet")).run()["accuracy"] > 0.95


def test_a_spreadsheets_export_trains_as_it_stands(save, rng):
    size = rng.uniform(1, 9, ROWS)
    fields = {"Größe m²": size, "other": rng.uniform(1, 9, ROWS)}
    price = 1000 * (size + fields["other"] + rng.normal(size=ROWS)) + 50_000
    path = save(fields | {"y": price}, sep=";", decimal=",", encoding="utf-16")

    assert built(path).run()["average_loss"] < 0.3 * price.var()


@pytest.mark.parametrize("rows", [600, 4000])
def test_rows_are_validated_once_in_an_epoch(save, rng, rows):
    config = parsed(save({"z": rng.normal(size=rows)}))

    batch = config["data"]["batch_size"]
    assert abs(config["train"]["eval_every_steps"] * batch - rows * 0.8 * 0.9) <= batch / 2


def test_the_sample_is_bounded_even_and_free_of_held_out_rows():
    rows = np.arange(400_000)

    sample = take_sample(es.Dataset({"row": rows, "y": rows % 2}), ["row"], "y")

    taken = sample.fields["row"].numbers
    assert len(taken) <= 100_000
    assert not (taken % 5 == 4).any()
    np.testing.assert_allclose(np.histogram(taken, 4)[0], 25_000, rtol=0.03)
    assert sample.labels.counts == {0: 200_000, 1: 200_000}


def test_a_saved_config_finds_its_data_from_anywhere(save, tmp_path, monkeypatch):
    save({"z": np.resize([*range(40), "-"], ROWS)}, header=False)
    monkeypatch.chdir(tmp_path)
    arguments = "init data.csv --label b --names a,b,c --na-value - -o configs/new.yaml"

    first, second = CliRunner().invoke(app, arguments), CliRunner().invoke(app, arguments)
    monkeypatch.chdir(tmp_path.parent)

    assert first.exit_code == 0
    assert second.exit_code != 0
    config = tmp_path / "configs" / "new.yaml"
    assert "train: ../data.csv" in config.read_text()
    columns = es.from_config(config).estimator.feature_columns
    assert "c_piecewise_linear" in [column.name for column in columns]
    assert es.from_config(config).train_data.keys() == ["a", "b", "c"]


def test_percentages_show_the_decimal_mark(tmp_path):
    (tmp_path / "a.csv").write_text("x;y\n12,5 %;1\n")
    x = es.data.Field("x", "float")

    assert next(es.Dataset(tmp_path / "a.csv").blocks([x])).columns[x].to_pylist() == [0.125]
