"""A config from `init` goes on with the next day's rows."""

import numpy as np
import pandas as pd
import pytest

import estimators as es
from estimators.starter import starter_config

SMALL = ["model.hidden_units=[8]", "model.members=2", "train.eval_every_steps=20"]


def write_day(file, first_user):
    """Writes rows of 20 users, of whom the even ones mostly click."""
    random = np.random.default_rng(first_user)
    users = first_user + random.integers(20, size=1200)
    rows = {"user": [f"u{user}" for user in users], "price": random.normal(size=1200)}
    rows["shop"] = random.choice(["a", "b", "c"], 1200)
    rows["clicked"] = (random.random(1200) < np.where(users % 2, 0.2, 0.8)).astype(int)
    pd.DataFrame(rows).to_csv(file, index=False)
    return rows


def test_the_second_day_admits_its_ids_and_has_steps_of_its_own(tmp_path):
    config = tmp_path / "config.yaml"
    first = write_day(tmp_path / "first.csv", 0)
    second = write_day(tmp_path / "second.csv", 20)
    config.write_text(starter_config(tmp_path / "first.csv", "clicked"))

    def run(day, hooks=()):
        settings = [*SMALL, "train.steps=60", f"data.train={day}.csv"]
        return es.from_config(config, settings, tmp_path / "model").run(hooks)

    class Interrupt(es.Hook):
        def after_step(self, run):
            if run.step == run.first_step + 10:
                raise InterruptedError

    class Note(es.Hook):
        def end(self, run):
            ends.append(run.step)

    ends = []
    start = run("first")["global_step"]
    words = es.load(tmp_path / "model").get_vocabulary("user")
    with pytest.raises(InterruptedError):
        run("second", [Interrupt()])
    metrics = run("second", [Note()])

    grown = es.load(tmp_path / "model").get_vocabulary("user")
    assert set(words) == set(first["user"])
    assert grown[:20] == words
    assert set(grown[20:]) == set(second["user"])
    assert ends[0] == start + 60
    assert metrics["auc"] > 0.7
    assert run("second") == metrics


@pytest.mark.parametrize("refit", ["0.3", "null"])
def test_only_an_unfinished_day_is_warned_of_and_the_columns_are_shown_once(
    tmp_path, caplog, refit
):
    config = tmp_path / "config.yaml"
    for day in range(3):
        write_day(tmp_path / f"{day}.csv", day)
    config.write_text(starter_config(tmp_path / "0.csv", "clicked"))
    caplog.set_level("INFO", "estimators")

    def run(day, hooks=()):
        caplog.clear()
        stopping = "train.early_stopping={patience: 1, min_delta: 9}"
        settings = [*SMALL, stopping, f"train.refit={refit}", f"data.train={day}.csv"]
        es.from_config(config, settings, tmp_path / "model").run(hooks)

    def levels(text):
        return [record.levelname for record in caplog.records if text in record.message]

    class Interrupt(es.Hook):
        def after_step(self, run):
            raise InterruptedError

    run(0)
    assert levels("Stopping early") == levels("The columns") == ["INFO"]
    with pytest.raises(InterruptedError):
        run(1, [Interrupt()])
    assert levels("have changed") == ["INFO"]
    with pytest.raises(InterruptedError):
        run(2, [Interrupt()])
    assert levels("have changed") == ["WARNING"]
