"""Plug-ins that clash, fail, misbehave or go unused."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import estimators as es
from estimators import feature_column as fc
from estimators import plugins
from tests.plugins.installing import installed, package

COLUMN = """
import numpy as np

@register("column", {name!r})
class Length(CategoricalColumn):
    key: str
    num_buckets = 4
    fields = property(lambda self: [Field(self.key, "string")])

    def encode(self, records):
        ids = np.array([len(word) for word in records.columns[self.fields[0]].to_pylist()])
        return {result}
"""
HEAD = """
import dataclasses
import numpy as np

@register("head")
@dataclasses.dataclass(frozen=True)
class SignHead(SingleHead):
    words: tuple[str, str]
    logits_dimension = 1
    label_range = (-1, 1)

    def predictions(self, logits):
        return {"logits": logits}

    def losses(self, labels, logits):
        return (labels - logits) ** 2

    def decode_predictions(self, predictions):
        return predictions | {"sign": np.where(predictions["logits"] < 0, *self.words)}
"""
ROWS = {"w": ["a", "abc", "ab"]}


def column(name="length", result="ids"):
    return COLUMN.format(name=name, result=result)


@pytest.fixture
def install(tmp_path):
    def install(**sources):
        return installed(tmp_path / "site", *(package(tmp_path, *own) for own in sources.items()))

    return install


@pytest.fixture
def configured(tmp_path):
    def configured(kind):
        (tmp_path / "c.yaml").write_text(
            f"data: {{train: d.csv, label: y}}\nmodel: {{type: LinearRegressor}}\n"
            f"columns: {{w: {{type: '{kind}'}}}}"
        )
        return es.from_config(tmp_path / "c.yaml", model_dir=tmp_path / "model").estimator

    return configured


def test_a_program_that_names_no_plugin_imports_none(install, configured, tmp_path):
    (tmp_path / "d.csv").write_text("w,y\n1,2\n")
    with install(one=column()):
        configured("numeric").train(es.Dataset(tmp_path / "d.csv", "y")).export(tmp_path / "out")
        es.load(tmp_path / "model")
        es.load(tmp_path / "out")

        assert "one" not in sys.modules


def test_a_broken_plugin_stops_only_those_who_need_it(install, configured, caplog, tmp_path):
    with install(good=column(), broken="import not_there"):
        configured("length").train((ROWS, [1.0, 2.0, 3.0]), steps=1)
        with pytest.raises(es.ConfigError, match=r"no column 'x'.*'broken' failed.*not_there"):
            configured("x")
    assert caplog.text.count("'broken' failed to import") == 1

    (tmp_path / "good" / "good.py").write_text("1 / 0")
    with (
        installed(tmp_path / "site", tmp_path / "good"),
        pytest.raises(es.CheckpointError, match=r"column 'length'.*'good' failed.*ZeroDivision"),
    ):
        es.load(tmp_path / "model")


@pytest.mark.parametrize("name", ["numeric", "numeric_column", "real_valued"])
def test_our_names_stay_ours(install, configured, name):
    with install(one=column(name)):
        theirs = configured(f"one:{name}").feature_columns[0]

        assert type(theirs).__name__ == "Length"
        assert configured(name).feature_columns == (fc.numeric_column("w"),)


def test_a_name_that_two_plugins_have_needs_its_package(install, configured, tmp_path):
    with install(one=column(), two=column()):
        with pytest.raises(es.ConfigError, match="Say 'one:length' or 'two:length'"):
            configured("length")
        configured("two:length").train((ROWS, [1.0, 2.0, 3.0]), steps=1)

        assert type(es.load(tmp_path / "model").feature_columns[0]).__module__ == "two"


def test_a_script_has_no_package_to_tell_its_names_from_ours():
    with pytest.raises(es.ConfigError, match="has a metric 'auc' already"):
        plugins.register("metric", "auc")(lambda *_: 0)


def test_threads_that_ask_at_once_all_find_a_slow_plugin(install):
    with install(one="import time; time.sleep(0.1)" + column()), ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda _: plugins.registered("column")["length"], range(4))

        assert len(set(found)) == 1


def test_outside_ids_can_be_embedded_and_crossed(install):
    with install(one=column(result="Ragged(ids.repeat(2), np.arange(len(ids) + 1) * 2)")):
        length = plugins.registered("column")["length"]("w")
        ours = fc.categorical_column_with_identity("w", 4)
        same = {"w": [[1, 1], [3, 3], [2, 2]]}

        def vectors(ids, rows):
            columns = [
                fc.indicator_column(ids),
                fc.indicator_column(fc.crossed_column([ids] * 2, 9)),
            ]
            compiled = es.compile_columns(columns)
            return compiled.apply({}, compiled.encode(rows))

        np.testing.assert_array_equal(vectors(length, ROWS), vectors(ours, same))


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ("ids + 1", "integers from -1 to 3, but gave int64 from 2 to 4"),
        ("ids - 9", "integers from -1 to 3"),
        ("ids / 2", "but gave float64"),
        ("ids[1:]", "a row for each example"),
        ("Ragged(ids, np.array([0, 9, 1, 3]))", "a row for each example"),
    ],
)
def test_wrong_ids_never_reach_a_kernel(install, result, message):
    with install(one=column(result=result)):
        length = plugins.registered("column")["length"]("w")

        for declared in (length, fc.crossed_column([length, "w"], 9)):
            with pytest.raises(es.ConfigError, match=message):
                es.compile_columns([declared]).encode(ROWS)


def test_a_column_must_be_registered():
    class Nameless(plugins.DenseColumn):
        key: str

    with pytest.raises(es.ConfigError, match=r"Nameless .*register"):
        es.LinearRegressor([Nameless("x")])


def test_an_export_keeps_a_head_that_decodes(install, tmp_path):
    with install(one=HEAD):
        head = plugins.registered("head")["SignHead"](("down", "up"))
        model = es.LinearEstimator(head, [fc.numeric_column("x")])
        with pytest.raises(es.DataError, match=r"row 1: the label is 2.*from -1 to 1"):
            model.train(({"x": [-1.0, 1.0]}, [-1.0, 2.0]))
        model.train(({"x": [-1.0, 1.0]}, [-1.0, 1.0]), steps=3).export(tmp_path / "out")

        found = es.load(tmp_path / "out").predict({"x": [-2.0, 2.0]})
        assert [row["sign"][0] for row in found] == ["down", "up"]
    with pytest.raises(es.CheckpointError, match=r"head 'SignHead'. Install the package 'one'"):
        es.load(tmp_path / "out")


@pytest.mark.parametrize(("kind", "name"), [("colum", "a"), ("column", "a:b"), ("column", 1)])
def test_a_wrong_kind_or_name_is_refused(kind, name):
    with pytest.raises(es.ConfigError, match=r"Did you mean 'column'|no colon"):
        plugins.register(kind, name)
