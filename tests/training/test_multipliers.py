import jax
import numpy as np
import optax
import pytest

import estimators as es
from estimators import feature_column as fc
from tests.recorded import Sparse
from tests.training.models import COLUMNS, TAGS, USER, assert_same, classifier, everything, pair


@pytest.mark.parametrize("seed", range(20))
def test_a_multiplier_of_zero_freezes_one_embedding_and_not_the_other(seed):
    hashed = [fc.categorical_column_with_hash_bucket(key, 10) for key in ("language", "wire")]
    language, wire = columns = [fc.embedding_column(ids, 1, initializer=0.1) for ids in hashed]
    features = {
        "language": Sparse.of(["en", "fr", "zh"]),
        "wire": Sparse.of(["omar", "stringer", "marlo"]),
    }
    params = {"head": es.MultiClassHead(2), "hidden_units": [1], "activation_fn": None}
    model = es.Estimator(
        es.dnn_model_fn,
        feature_columns=columns,
        params={"feature_columns": columns, **params},
        embedding_lr_multipliers={language: 0.0},
        config=es.RunConfig(seed=seed),
    )

    model.train((features, [[0], [0], [0]]), steps=2)

    assert model.get_variable_value(language).tobytes() == np.full((10, 1), 0.1, "f").tobytes()
    assert (model.get_variable_value(wire) != np.float32(0.1)).any()
    assert model.get_slot_names(language) == []


def first_step(optimizer, **options):
    """Tables start at zero, where a step can be read off with no rounding."""
    columns = [fc.embedding_column(c.categorical_column, 2, initializer=0.0) for c in (USER, TAGS)]
    model = classifier(columns=columns, optimizer=optimizer, **options).train(pair())
    return {name: model.get_variable_value(name) for name in model.get_variable_names()}


@pytest.mark.parametrize("optimizer", [optax.sgd, optax.adagrad, optax.adam])
def test_a_multiplier_scales_its_tables_first_step_exactly_and_no_other(optimizer):
    plain, name = first_step(optimizer(0.1)), "embeddings/user_embedding"
    assert plain[name].any()

    for multiplier in (0.5, 4):
        scaled = first_step(optimizer(0.1), embedding_lr_multipliers={"user_embedding": multiplier})
        assert_same(scaled, plain | {name: plain[name] * multiplier})


@pytest.mark.parametrize("frozen", ["multiplier", "trainable"])
def test_a_frozen_table_keeps_its_bits_under_weight_decay(frozen):
    user = fc.embedding_column(
        USER.categorical_column, 3, initializer=0.3, trainable=frozen != "trainable"
    )
    multipliers = {user: 0} if frozen == "multiplier" else None
    optimizer = optax.adamw(0.1, weight_decay=0.5)

    model = classifier(
        None, [user, TAGS], optimizer=optimizer, embedding_lr_multipliers=multipliers
    )

    np.testing.assert_array_equal(
        model.train(pair(), steps=3).get_variable_value(user), np.float32(0.3)
    )


def test_a_multiplier_for_a_column_that_the_model_lacks_lists_the_tables():
    stranger = fc.embedding_column(fc.categorical_column_with_hash_bucket("item", 5), 2)

    with pytest.raises(es.ConfigError, match=r"item_embedding.*tags_embedding.*user_embedding"):
        classifier(embedding_lr_multipliers={stranger: 2.0})


def test_an_optimizer_masked_to_the_dense_layers_is_refused():
    masked = optax.masked(optax.adam(0.1), lambda tree: {k: k.startswith("dnn") for k in tree})

    with pytest.raises(es.ConfigError, match=r"raw gradient.*user_embedding"):
        classifier(optimizer=masked).train(pair())


def test_a_table_can_have_its_own_optimizer():
    model = classifier(optimizer=optax.adam(0.1), table_optimizers={USER: optax.adagrad(0.5)})

    model.train(pair())

    assert model.get_slot_names(USER) == ["sum_of_squares"]
    assert model.get_slot_names(TAGS) == ["mu", "nu"]


def test_ftrl_under_a_multiplier_is_ftrl_at_that_multiple_of_the_rate():
    def trained(rate, multiplier):
        ftrl = es.optimizers.ftrl(rate, l1_regularization_strength=0.05)
        model = es.LinearClassifier(
            [USER.categorical_column],
            optimizer=optax.sgd(0.1),
            table_optimizers={"user": ftrl},
            embedding_lr_multipliers={"user": multiplier},
        )
        return everything(model.train([pair(seed=seed) for seed in range(5)]))

    scaled, faster = trained(0.1, 4), trained(0.4, 1)

    assert_same(scaled, faster, rtol=1e-6)
    assert (
        0
        < np.count_nonzero(scaled["linear/user"])
        < np.count_nonzero(scaled["linear/user", "linear"])
    )


def test_clipping_sees_the_gradient_of_a_repeated_id_once_summed():
    column = fc.embedding_column(fc.categorical_column_with_identity("k", 3), 1, initializer=0.0)

    def model_fn(features, labels, mode, params):
        return es.EstimatorSpec(mode, {}, es.input_layer(features, [column]).sum())

    def trained(optimizer, **options):
        model = es.Estimator(model_fn, feature_columns=[column], optimizer=optimizer, **options)
        return model.train(({"k": [0, 0]}, [0, 0]))

    adagrad = trained(optax.adagrad(1.0, eps=0))
    np.testing.assert_allclose(adagrad.get_slot(column, "sum_of_squares")[:, 0], [4.1, 0.1, 0.1])
    assert adagrad.get_variable_value(column)[0] == pytest.approx(-0.98773, abs=1e-5)
    clipped = trained(optax.sgd(0.5), gradient_clip_norm=1.0)
    np.testing.assert_allclose(clipped.get_variable_value(column)[:, 0], [-0.5, 0, 0])


def test_the_order_of_the_columns_does_not_matter():
    models = [classifier(columns=columns).train(pair()) for columns in (COLUMNS, COLUMNS[::-1])]

    assert_same(*map(everything, models))


def test_a_multiplier_may_be_a_schedule():
    from_second_step = lambda step: jax.numpy.minimum(step, 1.0)  # noqa: E731
    user = fc.embedding_column(USER.categorical_column, 3, initializer=0.5)
    model = classifier(None, [user], embedding_lr_multipliers={user: from_second_step})

    assert (model.train(pair()).get_variable_value(user) == 0.5).all()
    assert (model.train(pair()).get_variable_value(user) != 0.5).any()
