"""Training, evaluating and explaining with groups."""

import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from ruamel.yaml import YAML
from typer.testing import CliRunner

import estimators as es
from estimators import feature_column as fc
from estimators.cli.app import app
from estimators.starter import starter_config
from tests.ranking.samples import COLUMNS, ndcg_of, searches

FRAME = searches()
SCATTERED = FRAME.sample(frac=1, random_state=0).reset_index(drop=True)
DATA = es.Dataset(SCATTERED, "y", group_by="query", batch_size=32, shuffle=True)


def linear(head, **options):
    return es.LinearEstimator(head, COLUMNS, optimizer=optax.sgd(0.1), **options)


def predicted(model, data, key="score"):
    return np.concatenate([batch[key] for batch in model.predict(data, [key], False)])


@pytest.fixture(scope="module")
def ranker(tmp_path_factory):
    model = linear(es.RankingHead(topn=[3, 10]), model_dir=tmp_path_factory.mktemp("ranker"))
    return model.train(DATA, steps=20)


def test_a_ranker_learns_and_predicts_in_the_order_of_the_rows(ranker):
    scores = predicted(ranker, DATA)

    found = ranker.evaluate(DATA)

    assert found.keys() == {
        *("ndcg@3", "ndcg@10", "mrr", "map", "average_loss", "loss", "global_step")
    }
    assert found["ndcg@10"] == pytest.approx(ndcg_of(SCATTERED, scores))
    assert found["ndcg@10"] > ndcg_of(SCATTERED, SCATTERED["x"]) - 0.01


def test_metrics_do_not_depend_on_the_batches_or_on_where_the_groups_are_named(ranker):
    def metrics_of(model, data, **options):
        return model.evaluate(data, **options) | {"loss": 0}

    expected = pytest.approx(metrics_of(ranker, DATA), rel=1e-5)
    renamed = FRAME.rename(columns={"query": "search"})
    loaded = es.load(ranker.model_dir)

    assert (
        metrics_of(loaded, es.Dataset(renamed, "y", batch_size=32), group_by="search") == expected
    )
    assert metrics_of(ranker, DATA.replace(batch_size=8)) == expected
    assert metrics_of(ranker, DATA.replace(group_by=None)) == expected
    assert metrics_of(ranker, (SCATTERED, SCATTERED["y"])) == expected


def test_a_run_that_resumes_takes_the_steps_of_one_that_never_stopped(ranker, tmp_path):
    head = ranker.params["head"]
    linear(head, model_dir=tmp_path).train(DATA, [es.StopAtStepHook(7)], max_steps=20)

    resumed = linear(head, model_dir=tmp_path).train(DATA, max_steps=20)

    np.testing.assert_array_equal(predicted(resumed, DATA), predicted(ranker, DATA))


def test_an_export_gives_the_scores_with_no_groups(ranker, tmp_path):
    rows = FRAME[["x", "noise"]]

    exported = es.load(ranker.export(tmp_path))

    np.testing.assert_allclose(predicted(exported, rows), predicted(ranker, rows), atol=1e-6)


def test_importance_and_the_report_go_by_whole_groups(ranker, tmp_path):
    importances = es.importance(ranker, DATA, metric="ndcg@10")
    found = es.write_report(ranker, DATA, tmp_path / "report.html")

    page = (tmp_path / "report.html").read_text()
    scores = predicted(ranker, DATA).ravel()
    totals = SCATTERED.assign(exp=np.exp(scores)).groupby("query")["exp"].transform("sum")
    worst = (SCATTERED["y"] * (np.log(totals) - scores)).max()
    assert importances["x"] > 0.05 > abs(importances["noise"])
    assert "Ranking metrics by k" in page
    assert f"<dd>{found['ndcg@10']:.4f}</dd>" in page.partition("</header>")[0]
    assert f"<td>{worst:.4f}</td>" in page.partition("The worst rows")[2]


def test_an_ensemble_ranks_beside_another_head_with_a_pairwise_loss():
    head = es.MultiHead(
        [es.RankingHead("lambdarank", name="y"), es.BinaryClassHead(name="clicked")]
    )
    data = DATA.replace(label=["y", "clicked"])
    model = es.EnsembleEstimator(head, [4], COLUMNS, members=2).train(data, steps=100)

    found = model.evaluate(data)

    logits = predicted(model, data, ("clicked", "logits"))
    assert found["ndcg@10/y"] > ndcg_of(SCATTERED, SCATTERED["x"]) - 0.03
    assert found["ndcg@10/clicked"] == pytest.approx(ndcg_of(SCATTERED, logits, "clicked"))


def plain_model_fn(features, labels, mode, params):
    """It knows nothing of groups, and gives no predictions unless it predicts."""
    scores = nn.Dense(1)(es.input_layer(features, COLUMNS))[:, 0]
    if mode == es.ModeKeys.PREDICT:
        return es.EstimatorSpec(mode, scores)
    return es.EstimatorSpec(mode, loss=(scores - labels) ** 2)


@pytest.mark.parametrize("kind", ["regressor", "classifier", "model_fn"])
def test_any_model_has_ranking_metrics_and_padding_changes_nothing(kind):
    def trained(data):
        if kind == "model_fn":
            model = es.Estimator(plain_model_fn, feature_columns=COLUMNS, optimizer=optax.sgd(0.1))
        else:
            model = linear(es.RegressionHead() if kind == "regressor" else es.MultiClassHead(3))
        return model.train(data, steps=2)

    rows = es.Dataset(SCATTERED, "y", batch_size=400)
    groups = rows.replace(group_by="query")
    model = trained(rows)
    if kind == "classifier":
        scores = predicted(model, rows, "probabilities") @ np.arange(3)
    else:
        scores = predicted(model, rows, "predictions")

    found = model.evaluate(rows, group_by="query")

    assert found["ndcg@10"] == pytest.approx(ndcg_of(SCATTERED, scores))
    assert trained(groups).evaluate(groups) == pytest.approx(found, rel=1e-5)


def test_a_model_fn_sees_the_groups():
    def model_fn(features, labels, mode, params):
        groups = features[es.GROUPS]
        sizes = jax.ops.segment_sum(jnp.ones(len(groups)), groups, len(groups))[groups]
        loss = nn.Dense(1)(features["x"]).sum()
        return es.EstimatorSpec(mode, features["x"], loss, {"size": sizes})

    model = es.Estimator(model_fn, feature_columns=COLUMNS).train(DATA, steps=1)

    sizes = FRAME.groupby("query")["x"].transform("size")
    assert model.evaluate(DATA)["size"] == pytest.approx(sizes.mean())
    with pytest.raises(es.ConfigError, match="only to train and evaluate"):
        predicted(model, DATA)


def test_target_statistics_hide_the_labels_of_a_rows_whole_group():
    column = fc.target_statistics_column(fc.categorical_column_with_vocabulary("query"))

    def model_fn(features, labels, mode, params):
        x = es.input_layer(features, [column])
        groups = features[es.GROUPS]
        spread = abs(x - jax.ops.segment_max(x, groups, len(x))[groups]).sum(axis=1)
        return es.EstimatorSpec(mode, loss=spread + 0 * nn.Dense(1)(x)[:, 0])

    class Watch(es.Hook):
        def after_step(self, run):
            spreads.append(run.loss)

    spreads = []
    es.Estimator(model_fn, feature_columns=[column]).train(DATA, [Watch()], steps=3)

    assert spreads == [0, 0, 0]


def test_a_ranking_head_with_no_groups_says_so():
    with pytest.raises(es.ConfigError, match=r"RankingHead: .*Dataset\(group_by="):
        linear(es.RankingHead()).train(DATA.replace(group_by=None))


def test_init_writes_a_config_that_ranks_and_stops_early_on_a_ranking_metric(tmp_path):
    def run(*arguments):
        return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout

    frame = searches(100).drop(columns="clicked")
    frame.to_csv(tmp_path / "rows.csv", index=False)
    config = tmp_path / "ranker.yaml"
    run("init", tmp_path / "rows.csv", "--label=y", "--group=query", "-o", config)
    small = ["model.members=1", "model.hidden_units=[8]", "train.early_stopping.metric=ndcg@10"]
    settings = [f"--set={setting}" for setting in small]

    found = json.loads(run("train", config, "--model-dir", tmp_path / "model", *settings, "--json"))

    written = YAML(typ="safe").load(config)
    held_out = frame[frame["query"].isin(frame["query"].unique()[4::5])]
    scores = predicted(es.load(tmp_path / "model"), held_out)
    assert written["model"]["head"] == {"type": "RankingHead"}
    assert "query" not in str(written["columns"])
    assert found["ndcg@10"] == pytest.approx(ndcg_of(held_out, scores))
    assert found["ndcg@10"] > ndcg_of(held_out, held_out["x"]) - 0.05


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": "x", "group": "query"}, "relevance starts at 0"),
        ({"label": "query", "group": "query"}, "both --label and --group"),
        ({"label": "y", "group": "clicked"}, "2 values of 'clicked' have more than one row"),
        ({"label": "y", "group": "query", "classes": True}, "Leave out --classify"),
        ({"label": "y", "group": "qeury"}, "--group names 'qeury'"),
    ],
)
def test_init_refuses_what_it_cannot_rank(options, message, tmp_path):
    FRAME.to_csv(tmp_path / "rows.csv", index=False)

    with pytest.raises(es.EstimatorsError, match=message):
        starter_config(tmp_path / "rows.csv", **options)
