"""A run that has nothing left to train says so, if its settings or its data have changed."""

import numpy as np
import optax
import pandas as pd
import pytest

import estimators as es
from estimators import feature_column as fc

CONFIG = """
data: {train: t.csv, eval: 0.2, label: y}
columns: {x: {type: numeric}, z: {type: numeric}}
model: {type: DNNClassifier, hidden_units: [2], optimizer: {type: adam, learning_rate: 0.001}}
"""


@pytest.mark.filterwarnings("error")
def test_a_finished_config_names_the_settings_that_had_no_effect(tmp_path, caplog):
    rows = "".join(f"{i % 7},{i % 3},{int(i % 7 > 3)}\n" for i in range(500))
    (tmp_path / "t.csv").write_text("x,z,y\n" + rows)
    (tmp_path / "c.yaml").write_text(CONFIG)

    def run(*overrides):
        return es.from_config(tmp_path / "c.yaml", overrides, tmp_path / "run").run()

    first, faster = run(), "model.optimizer.learning_rate=0.5"
    assert run() == run("model.feature_columns=[z, x]") == first
    for setting, name in [
        (faster, "optimizer"),
        ("model.dropout=0.5", "dropout"),
        ("run.seed=1", "seed"),
    ] * 2:
        with pytest.warns(UserWarning, match=f"the change to `{name}` has had no effect"):
            assert run(setting) == first
    assert run(faster, "data.epochs=2") == run(faster, "data.epochs=2") != first
    assert "have changed" not in caplog.text
    with caplog.at_level("INFO", "estimators"):
        run("data.batch_size=100")
    assert "had finished, but the data or its settings have changed" in caplog.text


@pytest.mark.filterwarnings("error")
def test_so_does_a_program_that_has_reached_max_steps(tmp_path):
    def train(rate, x):
        model = es.LinearRegressor([fc.numeric_column("x")], tmp_path, optimizer=optax.sgd(rate))
        model.train(es.Dataset({"x": [x], "y": [1.0]}, "y"), max_steps=2)

    train(0.1, 1.0)
    train(0.1, 1.0)
    with pytest.warns(UserWarning, match="change to `learning_rate` has"):
        train(0.2, 1.0)
    with pytest.warns(UserWarning, match="change to the data has"):
        train(0.1, 2.0)


@pytest.mark.parametrize("exported", [False, True])
def test_unknown_words_are_warned_about_in_every_kind_of_input(exported, tmp_path, recwarn):
    model = es.LinearClassifier([fc.categorical_column_with_vocabulary("user")])
    model.train(({"user": ["ann", "bo"]}, [0, 1]))
    model = es.load(model.export(tmp_path)) if exported else model
    rows = {"user": ["cy"] * 10}

    list(model.predict({"user": ["cy"]}))
    assert not recwarn
    for given in (rows, pd.DataFrame(rows), [rows], es.Dataset(rows)):
        with pytest.warns(UserWarning, match="'user' is out of vocabulary"):
            list(model.predict(given))


def test_pretrained_vectors_land_on_their_words_in_a_learned_vocabulary():
    words, name = ["a", "b", "c"], "embeddings/k_embedding"
    column = fc.embedding_column(fc.categorical_column_with_vocabulary("k"), 1, trainable=False)
    info = es.VocabInfo(words, -1, 0, words, backup_initializer=0.0)
    start = es.WarmStartSettings({name: np.float32([[1], [2], [3]])}, None, {name: info})

    model = es.DNNRegressor([], [column], warm_start_from=start)
    model.train(({"k": list("ccccdddbba")}, [0.0] * 10))

    assert model.get_variable_value(column).ravel().tolist() == [3, 0, 2, 1, 0]


def test_the_table_of_columns_tells_two_columns_of_one_key_apart(caplog):
    code, number = fc.categorical_column_with_identity("a", 9), fc.numeric_column("a")
    model = es.DNNLinearCombinedRegressor(None, [code], None, [number], dnn_hidden_units=[2])

    with caplog.at_level("INFO", "estimators"):
        model.train(({"a": [1]}, [0.0]))

    rows = [line.split()[:3] for line in caplog.text.splitlines() if line.startswith("a ")]
    assert sorted(rows) == [["a", "identity,", "linear"], ["a", "numeric", "1"]]
