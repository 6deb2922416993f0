import inspect
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import estimators as es
from estimators import feature_column as fc
from estimators import optimizers
from estimators.errors import ConfigError
from estimators.optimizers.assemble import assemble
from estimators.optimizers.checks import as_transformation
from estimators.optimizers.row_wise import analyze
from tests.optimizers import catalog
from tests.optimizers.harness import assert_close, dense_step, random_like, sparse_step

# No other dimension equals a table's rows, so the reference can tell slots by shape alone.
SHAPES = {
    "dnn/kernel": jax.ShapeDtypeStruct((4, 4), jnp.float32),
    "embeddings/a": jax.ShapeDtypeStruct((9, 4), jnp.float32),
    "embeddings/b": jax.ShapeDtypeStruct((7, 4), jnp.float32),
}
TABLES = ["embeddings/a", "embeddings/b"]


def lazy_step(tx, variables, state, gradients, ids, **extra):
    """Steps whole tables with plain optax, then puts back every row that the batch lacks."""
    by_size = {len(variables[name]): rows for name, rows in ids.items()}

    def keep(old, new):
        if np.ndim(old) == 0 or len(old) not in by_size:
            return new
        mixed = np.array(old)
        mixed[by_size[len(old)]] = np.asarray(new)[by_size[len(old)]]
        return jnp.asarray(mixed)

    stepped = dense_step(tx, variables, state, gradients, **extra)
    return jax.tree.map(keep, (variables, state), stepped)


def assert_sparse_equals_lazy(tx, steps=5):
    tx = as_transformation(tx)
    generator = np.random.default_rng(0)
    start = random_like(SHAPES, 0)
    sparse = lazy = (start, tx.init(start))
    for step in range(1, steps + 1):
        gradients, ids = random_like(SHAPES, step), {}
        for name in TABLES:
            rows = np.arange(SHAPES[name].shape[0])
            ids[name] = generator.permutation(rows)[: generator.integers(1, 5)]
            gradients[name] = gradients[name] * np.isin(rows, ids[name])[:, None]
        loss = jnp.float32(step)
        sparse = sparse_step(tx, *sparse, gradients, ids, capacity=4, value=loss)
        lazy = lazy_step(tx, *lazy, gradients, ids, value=loss)
        assert_close(sparse, lazy)
    assert all(np.any(sparse[0][name] != start[name]) for name in SHAPES)


def rule(function):
    """An optimizer that steps by `function(gradient, weights)`."""
    return optax.chain(optax.stateless_with_tree_map(function), optax.sgd(0.1))


@pytest.mark.parametrize("name", catalog.SPARSE)
def test_sparse_optimizers_equal_lazy_dense_optax(name):
    assert analyze(catalog.SPARSE[name], SHAPES, TABLES) == ({}, [])
    assert_sparse_equals_lazy(catalog.SPARSE[name])


@pytest.mark.parametrize("name", catalog.SPARSE)
def test_a_row_that_is_seen_once_learns_as_it_does_in_dense_training(name):
    """Turning the row's gradient around must change where the row ends, in both alike."""
    tx, start = as_transformation(catalog.SPARSE[name]), random_like(SHAPES, 0)
    runs = {}
    for kind, sign in itertools.product(("sparse", "dense"), (1, -1)):
        state = (start, tx.init(start))
        for step in range(7):
            gradients = {n: jnp.ones_like(v) for n, v in start.items()}
            gradients |= {n: jnp.zeros_like(start[n]).at[step].set(sign) for n in TABLES}
            rows = [dict.fromkeys(TABLES, np.array([step])), 2] if kind == "sparse" else []
            take_step = sparse_step if kind == "sparse" else dense_step
            state = take_step(tx, *state, gradients, *rows, value=jnp.float32(7 - step))
        runs[kind, sign] = state[0]["embeddings/a"][3:5]

    sparse, dense = (np.sign(runs[kind, 1] - runs[kind, -1]) for kind in ("sparse", "dense"))
    np.testing.assert_array_equal(sparse, dense)
    assert np.all(dense == -1)


@pytest.mark.parametrize("delay", [1, 3])
def test_an_optimizer_of_your_own_that_holds_gradients_back_runs_dense(delay):
    def update(gradients, waiting, _=None):
        return waiting[0], [*waiting[1:], gradients]

    held = optax.GradientTransformation(lambda v: [optax.tree.zeros_like(v)] * delay, update)

    dense = analyze(
        optax.chain(held, optax.sgd(optax.linear_schedule(0, 1, 2))), SHAPES, TABLES
    ).dense

    assert list(dense) == TABLES
    assert "a later step" in dense[TABLES[0]]


@pytest.mark.parametrize("name", catalog.DENSE)
def test_other_optimizers_run_dense(name):
    with jax.numpy_rank_promotion("allow"):
        analysis = analyze(catalog.DENSE[name], SHAPES, TABLES)
        tx = assemble(catalog.DENSE[name], clip_norm=1.0)
        state = jax.eval_shape(tx.init, SHAPES)
        updates, _ = jax.eval_shape(tx.update, SHAPES, state, SHAPES, value=1.0, rate_scale=1.0)
    assert (list(analysis.dense), analysis.untouched) == (TABLES, [])
    assert updates == SHAPES


@pytest.mark.parametrize("name", ["lamb_warm_up", "block_rms", "adam_then_clip"])
def test_the_reference_tells_a_wrong_sparse_step(name):
    with pytest.raises(AssertionError, match="Not equal"):
        assert_sparse_equals_lazy(catalog.DENSE[name])


@pytest.mark.parametrize("name", catalog.REFUSED)
def test_optimizers_that_need_more_than_gradients_are_refused(name):
    wanted = {"line_search": "value_fn", "backtracking": "value_fn", "sophia": "obj_fn"}
    with pytest.raises(ConfigError, match=wanted.get(name, "not supported")):
        analyze(catalog.REFUSED[name], SHAPES, TABLES)


def test_the_catalog_has_each_of_optax_s_named_optimizers():
    named = {
        name
        for name, value in vars(optax).items()
        if inspect.isfunction(value) and value.__module__ == optax.adam.__module__
    }
    assert named - {*catalog.SPARSE, *catalog.DENSE} == {"optimistic_adam"}  # Deprecated.


def test_the_assembled_chain_stays_sparse():
    tx = assemble(
        optimizers.per_variable(optax.adam(0.1), {"embeddings/b": optimizers.ftrl(0.1)}),
        lr_multipliers={"embeddings/a": catalog.WARM_UP, "embeddings/b": 4.0},
        gradient_multipliers={"embeddings/a": 2.0},
        clip_norm=1e-5,
        loss_scaling=True,
    )
    assert analyze(tx, SHAPES, TABLES).dense == {}
    assert_sparse_equals_lazy(tx)


@jax.custom_jvp
def centered(g):
    return g - g.mean(0, keepdims=True)


centered.defjvp(lambda primals, tangents: (centered(*primals), *tangents))


def scan_twice(step, start):
    return jax.lax.scan(lambda carry, _: (step(carry), None), start, length=2)[0]


def while_twice(step, start):
    return jax.lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, step(c[1])), (0, start))[1]


ROW_WISE = {
    "row_norm": lambda g, w: g / (1 + jnp.linalg.norm(w, axis=1, keepdims=True)),
    "row_mean": lambda g, w: g - g.mean(1, keepdims=True),
    "transposed": lambda g, w: (g.T * w.T.max(0, keepdims=True)).T,
    "largest_gradient": lambda g, w: g / abs(g).max(),
    "vdot": lambda g, w: g / jnp.vdot(g, g),
    "width": lambda g, w: g / g.shape[1],
    "custom_jvp": lambda g, w: jax.nn.relu(g) + w,
    "cond": lambda g, w: jax.lax.cond(g.sum() > 0, lambda: g * w, lambda: jnp.ones_like(g)),
    "scan": lambda g, w: scan_twice(lambda x: x * w + g, jnp.zeros_like(g)),
    "while": lambda g, w: while_twice(lambda x: x * w, g),
}
NOT_ROW_WISE = {
    "mean": lambda g, w: g / jnp.mean(g * g),
    "min": lambda g, w: g * abs(g).min(),
    "signed_max": lambda g, w: g * g.max(),
    "shifted_sum": lambda g, w: g / (g + 1).sum(),
    "count_of_zeros": lambda g, w: g * (g == 0).sum(),
    "gradient_over_weights": lambda g, w: g * (g / w).sum(),
    "size": lambda g, w: g / g.size**0.5,
    "sum_of_ones": lambda g, w: g / jnp.ones_like(g).sum(),
    "python_branch": lambda g, w: g * 2 if len(g) > 5 else g * 3,
    "position": lambda g, w: g * jnp.arange(len(g))[:, None],
    "numpy_position": lambda g, w: g * np.arange(len(g), dtype=np.float32)[:, None],
    "roll": lambda g, w: jnp.roll(g, 1, 0),
    "cumsum": lambda g, w: g.cumsum(0),
    "reshaped": lambda g, w: g.reshape(4, -1).T,
    "gram": lambda g, w: w @ (w.T @ g),
    "in_jit": lambda g, w: jax.jit(lambda g, w: g * w.sum())(g, w),
    "in_custom_jvp": lambda g, w: centered(g),
    "in_cond": lambda g, w: jax.lax.cond(g.sum() > 0, lambda: g, lambda: g / len(g)),
    "in_scan": lambda g, w: scan_twice(lambda c: (c[1] * c[1].sum(), w), (g, g * 0))[0],
    "in_while": lambda g, w: while_twice(lambda x: x / len(x), g),
    "scan_over_rows": lambda g, w: jax.lax.scan(lambda c, x: (c + x, c + x), jnp.zeros(4), g)[1],
}


@pytest.mark.parametrize("name", ROW_WISE)
def test_hand_written_rules_that_work_row_by_row(name):
    assert analyze(rule(ROW_WISE[name]), SHAPES, TABLES).dense == {}
    assert_sparse_equals_lazy(rule(ROW_WISE[name]), steps=1)


@pytest.mark.parametrize("name", NOT_ROW_WISE)
def test_only_the_table_under_a_wrong_rule_runs_dense(name):
    tx = optimizers.per_variable(optax.sgd(0.1), {"embeddings/a": rule(NOT_ROW_WISE[name])})
    assert list(analyze(tx, SHAPES, TABLES).dense) == ["embeddings/a"]


def test_a_table_whose_size_sets_another_variable_s_step_runs_dense():
    def update(gradients, params):
        return gradients | {"dnn/kernel": -gradients["dnn/kernel"] / len(params["embeddings/a"])}

    assert "embeddings/a" in analyze(optax.stateless(update), SHAPES, TABLES).dense


@pytest.mark.parametrize("shape", [(1, 1), (1, 4), (2, 2), (3, 3), (4, 1), (200, 200)])
def test_the_verdict_holds_for_tiny_and_square_tables(shape):
    shapes = SHAPES | {"embeddings/a": jax.ShapeDtypeStruct(shape, jnp.float32)}
    for name in ("clip_then_adam", "rowwise_adagrad", "l2_then_adagrad", "loss_scale"):
        assert analyze(catalog.SPARSE[name], shapes, TABLES).dense == {}, name
    with jax.numpy_rank_promotion("allow"):
        assert list(analyze(catalog.DENSE["adafactor"], shapes, TABLES).dense) == TABLES


@pytest.mark.parametrize(
    "wrap",
    [
        lambda tx: tx,
        lambda tx: optax.chain(optax.clip_by_global_norm(1.0), tx),
        lambda tx: optax.chain(optax.clip(1.0), optax.add_decayed_weights(0.1), tx),
        lambda tx: optax.apply_if_finite(tx, 3),
        optimizers.dynamic_loss_scale,
    ],
)
def test_variables_that_a_mask_leaves_their_raw_gradient_are_found(wrap):
    dense_only = optax.masked(optax.adam(0.1), {name: name not in TABLES for name in SHAPES})
    assert analyze(wrap(dense_only), SHAPES, TABLES).untouched == TABLES


def test_a_part_that_refuses_extra_arguments_is_a_config_error():
    with pytest.raises(ConfigError, match="refuses extra arguments"):
        analyze(optax.chain(optax.clip(1.0), catalog.DENSE["sam"]), SHAPES, TABLES)


def test_a_mask_with_other_keys_is_a_config_error():
    with pytest.raises(ConfigError, match="must have a key for each trainable variable"):
        analyze(optax.masked(optax.adam(0.1), {"kernel": True}), SHAPES, TABLES)


@pytest.mark.parametrize(
    "build",
    [
        lambda keys: optax.partition({"all": optax.sgd(0.1)}, dict.fromkeys(keys, "all")),
        lambda keys: optax.adamw(0.1, mask=dict.fromkeys(keys, True)),
    ],
)
def test_a_dict_that_names_a_frozen_table_is_told_the_trainable_variables(build):
    table = fc.embedding_column(fc.categorical_column_with_identity("id", 2), 1)
    trainable = ["dnn/logits/bias", "dnn/logits/kernel"]

    def train(*keys):
        options = {"optimizer": build(keys), "embedding_lr_multipliers": {table: 0}}
        return es.DNNRegressor([], [table], **options).train(({"id": [0]}, [1.0]))

    for keys in (trainable, trainable[:1]):
        with pytest.raises(ConfigError, match=re.escape(f"{trainable}. A frozen table")):
            train(*keys, table.table_name)
    assert train(*trainable).get_variable_value("dnn/logits/bias") != 0
