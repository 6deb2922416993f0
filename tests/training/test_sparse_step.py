import logging
import threading

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import estimators as es
from estimators import feature_column as fc
from estimators.tables.base import Tables
from tests.optimizers import catalog
from tests.training.models import COLUMNS, USER, assert_same, classifier, everything, pair, table

KEY = jax.random.key(0)


def random_model(seed):
    """Returns a `model_fn` over every kind of column, with random sizes, and batches for it."""
    random = np.random.default_rng(seed)

    def size():
        return int(random.integers(2, 40))

    def embedded(ids):
        combiner, max_norm = (
            random.choice(["sum", "mean", "sqrtn"]),
            random.choice([None, None, 0.5]),
        )
        return fc.embedding_column(
            ids, int(random.choice([1, 3, 8, 19])), combiner, max_norm=max_norm
        )

    x = fc.numeric_column("x", 2)
    hashed = fc.categorical_column_with_hash_bucket("word", size())
    listed = fc.categorical_column_with_vocabulary_list(
        "bag", list("abcde"), num_oov_buckets=seed % 2
    )
    weighted, buckets = (
        fc.weighted_categorical_column(listed, "weights"),
        fc.bucketized_column(x, [-1, 0, 1]),
    )
    identities = [fc.categorical_column_with_identity(key, 12) for key in ("item", "items")]
    wide = [
        hashed,
        listed,
        weighted,
        buckets,
        *identities,
        fc.crossed_column([listed, "word"], size()),
    ]
    deep = [x, buckets, *map(embedded, wide), *fc.shared_embeddings(identities, 4)]
    deep += map(fc.indicator_column, [hashed, weighted])
    wide += [x, fc.indicator_column(listed), deep[2]]
    steps = [embedded(fc.sequence_categorical_column_with_hash_bucket("steps", size()))]

    def model_fn(features, labels, mode, params):
        history, _ = es.sequence_input_layer(features, steps)
        inputs = jnp.concatenate([es.input_layer(features, deep), history.sum(axis=1)], axis=1)
        logits = nn.Dense(3)(jnp.tanh(inputs)) + es.linear_model(features, wide, 3, "sqrtn")
        return es.MultiClassHead(3).create_estimator_spec(features, mode, logits, labels)

    def batch():
        bags = [random.choice([*"abcdefg", ""], random.integers(4)).tolist() for _ in range(12)]
        features = {
            "x": random.normal(size=(12, 2)),
            "word": random.choice([*"uvwxyz", ""], 12),
            "bag": bags,
            "steps": [["a", "b", "a"], *bags[1:]],
            "weights": [random.normal(1, size=len(bag)).tolist() for bag in bags],
            "item": random.integers(-1, 12, 12),
            "items": [random.integers(12, size=random.integers(3)).tolist() for _ in range(12)],
        }
        return features, random.integers(3, size=12)

    return model_fn, [*wide, *deep, *steps], [batch() for _ in range(4)]


@pytest.mark.parametrize("seed", range(4))
def test_sparse_and_dense_updates_agree_on_either_routing_and_without_kernels(seed, monkeypatch):
    model_fn, columns, batches = random_model(seed)
    optimizer = optax.sgd(0.3) if seed < 2 else optax.adagrad(0.3)

    def trained(**options):
        model = es.Estimator(model_fn, feature_columns=columns, optimizer=optimizer, **options)
        return everything(model.train(batches))

    sparse = trained()
    on_device = trained(config=es.RunConfig(routing="device"), sparse_updates=seed % 2 == 0)
    assert_same(on_device, sparse, rtol=1e-5, atol=1e-6)
    monkeypatch.setenv("ESTIMATORS_KERNELS", "0")

    assert_same(sparse, trained(sparse_updates=False), rtol=1e-5, atol=1e-6)
    if seed == 3:
        assert_same(sparse, trained(), rtol=1e-5, atol=1e-6)
    assert all(value.any() for name, value in sparse.items() if str(name).startswith("linear/"))


@pytest.mark.parametrize(("units", "number", "bag_width"), [(32, "c_x", 16), (96, "A", 37)])
def test_a_first_layer_over_distinct_rows_equals_plain_flax(units, number, bag_width, monkeypatch):
    random = np.random.default_rng(units)
    ids = {key: fc.categorical_column_with_identity(key, 5000) for key in "abcdefg"}
    columns = [
        fc.embedding_column(ids[k], width)
        for k, width in zip("abcde", (16, 5, 48, 16, bag_width), strict=True)
    ]
    columns += [*fc.shared_embeddings([ids["f"], ids["g"]], 32), fc.numeric_column(number, 3)]
    features = {key: random.integers(-1, random.integers(2, 60), 301) for key in "abcfg"}
    features |= {"d": random.integers(5000, size=301), "e": random.integers(9, size=(301, 2))}
    features[number], labels = random.normal(size=(301, 3)), random.normal(size=301)
    params = {"feature_columns": columns, "head": es.RegressionHead(), "hidden_units": [units]}

    def plain_flax(features, labels, mode, params):
        x = nn.Dense(units, name="dnn/hiddenlayer_0")(es.input_layer(features, columns))
        logits = nn.Dense(1, name="dnn/logits")(nn.relu(x))
        return params["head"].create_estimator_spec(features, mode, logits, labels)

    def stepped(model_fn, start=None):
        program = es.compile_model(
            model_fn, feature_columns=columns, params=params, optimizer=optax.sgd(1.0)
        )
        batch = program.encode(features, labels)
        start = start or program.init(KEY, batch)
        step = jax.jit(program.train_step).lower(start, batch)
        state, info = step.compile()(start, batch)
        return start, state.variables | {"loss": info.loss}, "estimators_product" in step.as_text()

    start, quick, used = stepped(es.dnn_model_fn)

    assert used
    assert_same(quick, stepped(plain_flax, start)[1], rtol=1e-5, atol=2e-6)
    monkeypatch.setenv("ESTIMATORS_KERNELS", "0")
    assert_same(quick, stepped(es.dnn_model_fn, start)[1], rtol=1e-5, atol=2e-6)


def test_a_long_input_is_predicted_and_evaluated_as_numpy_would():
    random, rows = np.random.default_rng(0), 200_001
    # The ids spread out as the rows go on, so the row buffers grow, and then outgrow the cache.
    data = {key: random.integers(-1, np.linspace(9, 7000, rows).astype(int)) for key in "abcd"}
    data["y"] = random.normal(size=rows)
    columns = [
        fc.embedding_column(fc.categorical_column_with_identity(k, 7000), 16) for k in "abcd"
    ]
    model = es.DNNRegressor([32], columns).train(({k: data[k][:8] for k in "abcd"}, data["y"][:8]))
    dataset, value = es.Dataset(data, "y", batch_size=65_536), model.get_variable_value

    found = np.concatenate([b["predictions"] for b in model.predict(dataset, None, False)])

    x = np.hstack(
        [value(c)[data[k]] * (data[k][:, None] >= 0) for c, k in zip(columns, "abcd", strict=True)]
    )
    x = np.maximum(x @ value("dnn/hiddenlayer_0/kernel") + value("dnn/hiddenlayer_0/bias"), 0)
    expected = x @ value("dnn/logits/kernel") + value("dnn/logits/bias")
    np.testing.assert_allclose(found, expected, atol=1e-5)
    loss = np.square(expected[:, 0] - data["y"]).mean()
    assert model.evaluate(dataset)["average_loss"] == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize("rows", [127, 129, 512])
def test_each_row_of_a_long_batch_gets_its_own_ids(rows):
    random = np.random.default_rng(rows)
    most = {"a": 1, "b": 3, "c": 1}
    data = {
        key: [random.integers(50, size=random.integers(n + 1)).tolist() for _ in range(rows)]
        for key, n in most.items()
    }
    data["c"][-1] = [7, 8]
    columns = [fc.categorical_column_with_identity(key, 50) for key in most]
    model = es.LinearRegressor(columns).train((data, random.normal(size=rows)))

    found = next(model.predict(data, None, False))["predictions"]

    expected = model.get_variable_value("linear/bias") + sum(
        np.array([model.get_variable_value(column)[ids].sum() for ids in data[key]])
        for key, column in zip(most, columns, strict=True)
    )
    np.testing.assert_allclose(found[:, 0], expected, atol=1e-6)


def test_lazy_adam_leaves_an_unseen_row_alone_and_dense_adam_lets_it_drift():
    column = fc.embedding_column(fc.categorical_column_with_identity("k", 3), 2)
    for sparse in (True, False):
        model = classifier(columns=[column], sparse_updates=sparse).train(({"k": [0]}, [1]))
        before = model.get_variable_value(column)[0], model.get_slot(column, "mu")[0]

        model.train(({"k": [2]}, [1]), steps=3)

        after = model.get_variable_value(column)[0], model.get_slot(column, "mu")[0]
        assert [np.array_equal(a, b) for a, b in zip(before, after, strict=True)] == [sparse] * 2


SAMPLED = ["adamw", "clip_then_adam", "partition", "per_variable", "inject_hyperparams", "plateau"]
SAMPLED += ["lamb_warm_up", "adafactor", "multi_steps", "noisy_sgd", "schedule_free_sgd"]


@pytest.mark.parametrize("name", SAMPLED)
def test_the_step_equals_plain_optax_on_whole_tables(name, caplog, tmp_path):
    """With every row in the batch, lazy is dense. `tests/optimizers` covers absent rows."""
    optimizer, ids = (catalog.SPARSE | catalog.DENSE)[name], np.array([0, 1, 2, 3, 4, 1, 1])
    column = fc.embedding_column(fc.categorical_column_with_identity("k", 5), 3)
    targets = np.random.default_rng(0).normal(size=(7, 3)).astype("f")

    def model_fn(features, labels, mode, params):
        x = nn.Dense(3, use_bias=False, name="dnn")(es.input_layer(features, [column]))
        return es.EstimatorSpec(mode, x, None if labels is None else jnp.square(x - labels).mean())

    def loss(variables):
        return jnp.square(
            variables[column.table_name][ids] @ variables["dnn/kernel"] - targets
        ).mean()

    @jax.jit
    def reference(variables, slots):
        value, gradients = jax.value_and_grad(loss)(variables)
        updates, slots = optax.with_extra_args_support(optimizer).update(
            gradients, slots, variables, value=value
        )
        return optax.apply_updates(variables, updates), slots

    expected = {column.table_name: targets[:5], "dnn/kernel": targets[4:]}
    options = {"feature_columns": [column], "optimizer": optimizer, "model_dir": tmp_path}
    with jax.numpy_rank_promotion("allow"):
        es.Estimator(model_fn, warm_start_from=expected, **options).train(
            ({"k": ids}, targets), steps=3
        )
        model = es.Estimator(model_fn, **options).train(({"k": ids}, targets), steps=3)
        slots = optimizer.init(expected)
        for _ in range(6):
            expected, slots = reference(expected, slots)

    assert_same({k: model.get_variable_value(k) for k in expected}, expected, rtol=1e-4, atol=1e-5)
    assert ("dense updates" in caplog.text) == (name in catalog.DENSE)
    assert "afresh" not in caplog.text


def test_a_run_compiles_a_small_fixed_number_of_times(caplog):
    traces = []

    def model_fn(features, labels, mode, params):
        traces.append(mode)
        return es.dnn_model_fn(features, labels, mode, params)

    params = {"feature_columns": COLUMNS, "head": es.BinaryClassHead(), "hidden_units": [4]}
    model = es.Estimator(model_fn, feature_columns=COLUMNS, params=params)
    data = es.Dataset(table(3000), label="y", batch_size=64, epochs=3, shuffle=True)

    model.train(data)

    # Once to find the variables, once for full batches and once for the short last one.
    assert traces.count(es.ModeKeys.TRAIN) == 3
    model.evaluate(data), list(model.predict(data))
    traces.clear()
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        model.train(data), model.evaluate(data), list(model.predict(data))
    assert traces == []
    assert "Compiling" not in caplog.text


def test_ever_more_distinct_ids_recompile_at_most_three_times_and_none_is_dropped():
    column = fc.categorical_column_with_identity("k", 10_000)
    params = {"feature_columns": [column], "head": es.RegressionHead()}
    program = es.compile_model(es.models.linear_model_fn, feature_columns=[column], params=params)

    batches = [
        program.encode({"k": np.arange(2000) % n}, np.ones(2000)) for n in range(1, 2001, 37)
    ]

    assert len({batch.layout for batch in batches}) <= 4
    for n, batch in zip(range(1, 2001, 37), batches, strict=True):
        np.testing.assert_array_equal(batch.rows[batch.singles[:, 0]], np.arange(2000) % n)


@pytest.fixture(scope="module")
def large():
    columns = [
        fc.embedding_column(fc.categorical_column_with_hash_bucket("user", 200_000), 8),
        *COLUMNS[1:],
    ]
    params = {"feature_columns": columns, "head": es.BinaryClassHead(), "hidden_units": [4]}
    program = es.compile_model(
        es.dnn_model_fn, feature_columns=columns, params=params, gradient_clip_norm=1.0
    )
    batch = program.encode(*pair())
    return program, program.init(KEY, batch), batch


@pytest.mark.parametrize("kernels", ["1", "0"])
def test_the_compiled_step_updates_every_table_in_place(large, kernels, monkeypatch):
    program, state, batch = large
    monkeypatch.setenv("ESTIMATORS_KERNELS", kernels)

    step = (
        jax.jit(lambda *a: program.train_step(*a), donate_argnums=0).lower(state, batch).compile()
    )

    memory, table_bytes = step.memory_analysis(), 200_000 * 8 * 4
    assert memory.alias_size_in_bytes > 3 * table_bytes
    assert memory.temp_size_in_bytes < table_bytes / 20
    assert memory.output_size_in_bytes - memory.alias_size_in_bytes < 1000
    assert ("estimators_scatter" in step.as_text()) == (kernels == "1")


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_steps_lower_for_accelerators_with_no_call_to_the_host(large, platform):
    program, state, batch = large
    train, predict = jax.jit(program.train_step, donate_argnums=0), jax.jit(program.predict_step)

    texts = [
        jax.export.export(f, platforms=[platform])(state, batch).mlir_module()
        for f in (train, predict)
    ]

    assert not any("callback" in text or "estimators_" in text for text in texts)
    signature = next(line for line in texts[0].splitlines() if "@main" in line)
    assert signature.count("tensor<200000x8xf32> {tf.aliasing_output") == 3


def test_a_batch_is_as_few_arrays_for_many_columns_as_for_one_of_each_kind():
    def arrays(count):
        kinds = {"word": ["a", "b"], "bag": [["a", "b"], []], "number": [0.5, 1.0]}
        data = {f"{kind}{i}": values for kind, values in kinds.items() for i in range(count)}
        columns = [
            fc.numeric_column(key)
            if key.startswith("number")
            else fc.embedding_column(fc.categorical_column_with_hash_bucket(key, 1000), 4)
            for key in data
        ]
        params = {"feature_columns": columns, "head": es.BinaryClassHead(), "hidden_units": [4]}
        program = es.compile_model(es.dnn_model_fn, feature_columns=columns, params=params)
        return len(jax.tree.leaves(program.encode(data, [0, 1])))

    assert arrays(20) == arrays(1) <= 5


def test_the_next_batch_is_sent_to_the_device_while_the_loop_is_busy(monkeypatch):
    sent, put, waits = threading.Semaphore(0), Tables.put_batch, []
    monkeypatch.setattr(Tables, "put_batch", lambda *a, **k: (put(*a, **k), sent.release())[0])

    class Busy(es.Hook):
        def after_step(self, run):
            if run.step == 1:
                waits.extend(sent.acquire(timeout=30) for _ in range(2))

    classifier().train(es.Dataset(table(64), "y", batch_size=16), [Busy()])

    assert waits == [True, True]


def test_reading_saving_and_evaluating_leave_tables_where_they_are(tmp_path):
    column = fc.embedding_column(fc.categorical_column_with_hash_bucket("user", 600_000), 8)
    addresses = []

    class Addresses(es.Hook):
        def begin(self, run):
            arrays = jax.tree.leaves(run.loaded.state)
            addresses.append([a.unsafe_buffer_pointer() for a in arrays if a.size > 10_000])

        end = begin

    for columns in ([column], [fc.embedding_column(column.categorical_column, 1)]):
        folder = tmp_path / str(columns[0].dimension)
        classifier(folder, columns).train(pair())
        addresses.clear()
        model = classifier(folder, columns).train(pair(), [Addresses()], steps=2)
        copy = model.get_variable_value(columns[0])
        model.evaluate(pair()), list(model.predict(pair()))
        model.train(pair(), [Addresses()])

        assert len(addresses[0]) == 3
        assert addresses == addresses[:1] * 4
        assert not np.array_equal(copy, model.get_variable_value(columns[0]))


def test_the_estimator_is_a_loop_over_the_pure_steps():
    params = {
        "feature_columns": COLUMNS,
        "head": es.BinaryClassHead(),
        "hidden_units": [4],
        "dropout": 0.3,
    }
    program = es.compile_model(es.dnn_model_fn, feature_columns=COLUMNS, params=params)
    pairs, step = (
        [pair(seed=seed) for seed in range(3)],
        jax.jit(program.train_step, donate_argnums=0),
    )
    state = program.init(KEY, program.encode(*pairs[0]))
    for features, labels in pairs:
        state, info = step(state, program.encode(features, labels))

    model = es.Estimator(es.dnn_model_fn, feature_columns=COLUMNS, params=params).train(pairs)

    assert np.isfinite(info.loss)
    assert_same({name: model.get_variable_value(name) for name in state.variables}, state.variables)
    (predicted,) = model.predict(features, yield_single_examples=False)
    logits = program.predict_step(state, program.encode(features))["logits"]
    np.testing.assert_allclose(predicted["logits"], logits, atol=1e-6)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_lower_precision_computes_in_that_type_over_float32_variables(precision):
    seen = []

    def model_fn(features, labels, mode, params):
        logits = nn.Dense(1)(es.input_layer(features, COLUMNS))
        seen.append(logits.dtype.name)
        return es.BinaryClassHead().create_estimator_spec(features, mode, logits, labels)

    def trained(precision):
        options = {"optimizer": optax.sgd(0.5), "gradient_clip_norm": 0.1}
        model = es.Estimator(
            model_fn, feature_columns=COLUMNS, config=es.RunConfig(precision=precision), **options
        )
        return model.train(pair(), steps=5)

    expected = trained("float32").get_variable_value("Dense_0/kernel")
    model = trained(precision)

    assert seen[-1] == precision
    assert model.get_variable_value(USER).dtype == np.float32
    np.testing.assert_allclose(model.get_variable_value("Dense_0/kernel"), expected, atol=5e-3)
    assert ("LossScale/scale" in model.get_slot_names(None)) == (precision == "float16")


def test_a_step_that_overflows_float16_changes_nothing_but_the_saved_scale(tmp_path):
    def regressor():
        config = es.RunConfig(precision="float16")
        return es.DNNRegressor([4], COLUMNS, tmp_path, batch_norm=True, config=config)

    features, labels = pair()
    before = everything(regressor().train((features, labels * 1e-3), steps=12))

    regressor().train((features, labels * 1e6))

    after = everything(regressor())
    assert before[USER.table_name, "mu"].any()
    assert after.pop((None, "LossScale/scale")) == before.pop((None, "LossScale/scale")) / 2
    changed = {key for key in before if not np.array_equal(before[key], after[key])}
    assert {key for key in changed if "LossScale" not in str(key)} == {"global_step"}
