"""Robust scaling, piecewise-linear embeddings and target statistics, beside NumPy and pandas."""

import jax
import numpy as np
import pandas as pd
import pytest

import estimators as es
from estimators import feature_column as fc

ROBUST = fc.numeric_column("x", normalizer_fn="robust")
IDS = fc.categorical_column_with_hash_bucket("id", 10**9, "int64")


def outputs(column, learn_from, rows, tables=None):
    compiled = es.compile_columns([column], learn_from=learn_from)
    return np.asarray(compiled.apply(tables or {}, compiled.encode(rows)))


def test_robust_scaling_follows_the_quartiles_and_is_bounded():
    x = np.random.default_rng(0).lognormal(size=999)
    x[0] = 1e30
    first, median, third = np.quantile(x, [0.25, 0.5, 0.75])
    z = (np.array([0.5, 2.0, 1e38, -1e38, median]) - median) / (third - first)

    found = outputs(ROBUST, {"x": x}, {"x": [0.5, 2.0, 1e38, -1e38, None]})

    np.testing.assert_allclose(found[:, 0], z / np.sqrt(1 + (z / 3) ** 2), atol=1e-5)


@pytest.mark.parametrize(("x", "scaled"), [([0.0] * 99 + [5.0], 0.9**0.5), ([7.0] * 10, 0)])
def test_robust_scaling_takes_numbers_that_hardly_vary_or_never_do(x, scaled):
    found = outputs(ROBUST, {"x": x}, {"x": [x[0], x[0] + 5]})[:, 0]

    np.testing.assert_allclose(found, [0, scaled], 1e-6)


def test_a_piecewise_embedding_is_straight_between_quantiles_and_bends_at_them():
    x = np.arange(101.0) ** 2
    column = fc.piecewise_linear_column(fc.numeric_column("x"), 3, num_quantiles=4)
    tables = {column.name: np.random.default_rng(0).normal(size=(6, 3)).astype("f")}
    tables[column.name][0] = 0
    knots = np.quantile(x, [0, 0.25, 0.5, 0.75, 1])
    between = [-5.0, 100.0, 700.0, 4000.0, 9999.0, 1e9]

    at_knots = outputs(column, {"x": x}, {"x": knots}, tables)
    found = outputs(column, {"x": x}, {"x": between}, tables)
    blank, usual = outputs(column, {"x": x}, {"x": [None, x.mean()]}, tables)

    assert np.diff(at_knots, axis=0).all()
    expected = [np.interp(between, knots, own) for own in at_knots.T]
    np.testing.assert_allclose(found.T, expected, atol=1e-5)
    np.testing.assert_allclose(blank - usual, tables[column.name][1], atol=1e-5)


def test_an_infinite_number_is_named_by_its_field():
    model = es.LinearRegressor([fc.piecewise_linear_column(ROBUST)])

    with pytest.raises(es.DataError, match="the number 'x' is not finite"):
        model.train(es.Dataset({"x": [1.0, 2.0, np.inf], "y": [0.0, 1.0, 2.0]}, "y"))


def table(rows=600):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"id": random.zipf(1.5, rows) % 200, "x": random.normal(size=rows)})
    return frame.assign(y=random.normal(size=rows) + frame["id"] % 3)


def statistics(frame, rows, *, training):
    """Returns what the model is given for `rows`, once it has learned from `frame`."""
    program = es.compile_model(
        es.models.dnn_model_fn,
        feature_columns=[fc.target_statistics_column(IDS, smoothing=2), ROBUST],
        params={"head": es.heads.RegressionHead(), "hidden_units": [2]},
        learn_from=es.Dataset(frame, "y"),
    )
    batch = program.encode(rows[["id", "x"]], rows["y"].to_numpy(), training=training)
    return jax.device_get(batch.numbers)[:, :2]


def test_target_statistics_are_the_counts_and_smoothed_means_of_pandas():
    frame = table()
    rows = pd.concat([frame, frame[:1].assign(id=777)])
    scaled = (frame["y"] - frame["y"].mean()) / frame["y"].std(ddof=0)
    groups = scaled.groupby(frame["id"]).agg(["count", "sum"]).reindex(rows["id"]).fillna(0)

    counts, means = statistics(frame, rows, training=False).T

    log_counts = np.log1p(groups["count"]) - np.log(groups["count"][:-1]).mean()
    np.testing.assert_allclose(counts, 0.4 * log_counts, atol=1e-5)
    np.testing.assert_allclose(means, 3 * groups["sum"] / (groups["count"] + 2), atol=1e-4)


def test_where_every_id_is_common_an_unknown_one_is_given_nothing_that_training_has_not_seen():
    frame = table().assign(id=np.arange(600) % 3)

    seen = statistics(frame, frame, training=True)
    [unknown] = statistics(frame, frame[:1].assign(id=777), training=False)

    assert (seen.min(axis=0) <= unknown).all()
    assert (unknown <= seen.max(axis=0)).all()


def test_in_training_a_rows_own_label_has_no_part_in_its_statistics():
    frame = table()
    common = frame.index[frame["id"] == 2][0]
    other = frame.index[frame["id"] == 1][0]
    # Swapping two labels leaves their mean and spread as they were.
    swapped = frame.copy()
    swapped.loc[[common, other], "y"] = frame.loc[[other, common], "y"].to_numpy()

    before, after = (statistics(own, own, training=True) for own in (frame, swapped))

    np.testing.assert_allclose(before[common], after[common], atol=1e-6)
    assert np.ptp((before - after)[frame["id"] == 2, 1]) > 1e-3


def test_a_pure_program_must_say_whether_a_batch_is_for_training():
    with pytest.raises(es.ConfigError, match="training=True"):
        statistics(table(), table(), training=None)


def test_statistics_of_an_id_that_never_repeats_teach_nothing():
    frame = table(2000).assign(id=range(2000))
    model = es.LinearRegressor([fc.target_statistics_column(IDS), ROBUST])
    data = es.Dataset(frame, "y")

    model.train(data, steps=50)

    assert not model.get_variable_value("linear/id_target_statistics")[1].any()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fc.piecewise_linear_column(fc.numeric_column("x", 2)), "of one number"),
        (lambda: fc.target_statistics_column(IDS, 0), "above 0"),
        (lambda: fc.target_statistics_column(fc.weighted_categorical_column(IDS, "w")), "weighted"),
        (lambda: es.compile_columns([fc.target_statistics_column(IDS)]), "learns from labels"),
    ],
)
def test_a_wrong_declaration_is_refused(make, message):
    with pytest.raises(es.ConfigError, match=message):
        make()
