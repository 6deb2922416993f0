"""The accelerators' path, run on the CPU against the host's."""

import logging

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from sklearn import metrics as sklearn_metrics

import estimators as es
from estimators import feature_column as fc
from tests.optimizers import catalog
from tests.training.models import assert_same, everything

KEY, ON_DEVICE = jax.random.key(0), es.RunConfig(routing="device")
SIZES = {"a": 5, "b": 40, "c": 11}
A, B, C = TABLES = [
    fc.embedding_column(fc.categorical_column_with_identity(key, size), 3)
    for key, size in SIZES.items()
]
CLOSE = {"rtol": 1e-5, "atol": 1e-6}
on_a_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="JAX has an accelerator")


def rows(size=12, seed=0):
    random = np.random.default_rng(seed)
    features = {key: random.integers(-1, most, size) for key, most in SIZES.items()}
    return features, random.integers(2, size=size)


BATCHES = [rows(seed=seed) for seed in range(4)]


def model_fn(features, labels, mode, params):
    logits = nn.Dense(1, use_bias=False, name="dnn")(es.input_layer(features, params["columns"]))
    return es.BinaryClassHead().create_estimator_spec(features, mode, logits, labels)


def declare(make, routing="device", columns=TABLES, **options):
    options.setdefault("config", es.RunConfig(routing=routing))
    return make(model_fn, feature_columns=columns, params={"columns": columns}, **options)


def estimator(routing="device", **options):
    return declare(es.Estimator, routing, **options)


def started(**options):
    program = declare(es.compile_model, **options)
    batch = program.encode(*BATCHES[0])
    return program, program.init(KEY, batch), batch


def assert_trains_as_on_the_host(**options):
    with jax.numpy_rank_promotion("allow"):
        host, device = (estimator(own, **options).train(BATCHES) for own in ("host", "device"))
    assert_same(everything(device), everything(host), **CLOSE)


OPTIMIZERS = {
    name: own
    for name, own in (catalog.SPARSE | catalog.DENSE).items()
    if name in catalog.SPARSE or name in ("lamb", "adafactor", "multi_steps", "noisy_sgd")
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_trains_stacked_tables_as_it_does_separate_ones(name):
    assert_trains_as_on_the_host(optimizer=OPTIMIZERS[name])


def by_name(**values):
    return {"dnn/kernel": values["a"]} | {t.table_name: values[t.name[0]] for t in TABLES}


def scaled_by_norm_of(*groups):
    """Divides each group's updates by their joint norm."""

    def update(updates, _):
        norms = {
            t.table_name: optax.tree.norm([updates[u.table_name] for u in g])
            for g in groups
            for t in g
        }
        return {name: -0.1 * own / (1 + norms.get(name, 0)) for name, own in updates.items()}

    return optax.stateless(update)


def starting_from(**values):
    momentum, starts = optax.sgd(0.1, momentum=0.9), by_name(**values)

    def init(params):
        trace = {name: 0 * own + starts[name] for name, own in params.items()}
        return optax.tree.set(momentum.init(params), trace=trace)

    return optax.GradientTransformation(init, momentum.update)


SCHEDULE = optax.linear_schedule(1.0, 3.0, 3)
FROZEN = fc.embedding_column(C.categorical_column, 3, trainable=False)
PARTS = {"fast": optax.adam(0.1), "slow": optax.adam(0.01)}
OWN_WAYS = {
    "all alike": ({}, 1),
    "clipped by us": ({"gradient_clip_norm": 0.01}, 1),
    "clipped in the chain": (
        {"optimizer": optax.chain(optax.clip_by_global_norm(0.01), optax.sgd(1))},
        1,
    ),
    "a norm for each table": ({"optimizer": scaled_by_norm_of([A], [B], [C])}, 3),
    "a norm for two": ({"optimizer": scaled_by_norm_of([A, C], [B])}, 2),
    "a mask": (
        {"optimizer": optax.adamw(0.1, weight_decay=0.5, mask=by_name(a=True, b=False, c=True))},
        2,
    ),
    "labels": ({"optimizer": optax.partition(PARTS, by_name(a="fast", b="slow", c="slow"))}, 2),
    "slots that start apart": ({"optimizer": starting_from(a=0.0, b=1.0, c=0.0)}, 2),
    "an optimizer of its own": ({"table_optimizers": {B: es.optimizers.ftrl(0.1)}}, 2),
    "multipliers": ({"embedding_lr_multipliers": {A: 4, C: 4.0}}, 2),
    "schedules": ({"embedding_lr_multipliers": {B: SCHEDULE, C: SCHEDULE}}, 2),
    "gradient multipliers": ({"optimizer": optax.sgd(1), "gradient_multipliers": {B: 0.5}}, 2),
    "frozen": ({"embedding_lr_multipliers": {A: 0}, "columns": [A, B, FROZEN]}, 2),
    "dense": ({"sparse_updates": False}, 3),
}


@pytest.mark.parametrize("name", OWN_WAYS)
def test_tables_share_an_array_just_when_one_update_serves_them(name):
    options, arrays = OWN_WAYS[name]

    assert len(jax.tree.leaves(started(**options)[1].variables)) == arrays + 1
    assert_trains_as_on_the_host(**options)


def test_loss_scaling_skips_the_same_steps():
    def trained(routing):
        config = es.RunConfig(routing=routing, precision="float16")
        optimizer = es.optimizers.dynamic_loss_scale(optax.sgd(0.1), initial_scale=2.0**21)
        return everything(estimator(config=config, optimizer=optimizer).train(BATCHES))

    found = trained("device")

    assert 2**17 < found[None, "LossScale/scale"] < 2**21
    assert_same(found, trained("host"), rtol=1e-3, atol=1e-4)


def test_a_state_shows_and_takes_each_table_by_name():
    (program, state, batch), (host, expected, host_batch) = started(), started(routing="host")
    assert_same(dict(state.variables), expected.variables)
    changed = {B.table_name: np.ones((40, 3), np.float32)}
    expected = expected._replace(variables=expected.variables | changed)
    expected, _ = jax.jit(host.train_step)(expected, host_batch)

    for variables in (state.variables | changed, {**state.variables, **changed}):
        found, _ = jax.jit(program.train_step)(state._replace(variables=variables), batch)
        assert_same(dict(found.variables), expected.variables, **CLOSE)
    (adam,), (host_adam,) = (s.slots.inner_state[-1][:1] for s in (found, expected))
    assert_same(dict(adam.mu), host_adam.mu, **CLOSE)


def test_restoring_at_the_pure_level_leaves_the_given_state_whole(tmp_path):
    program, state, batch = started()
    later, _ = jax.jit(program.train_step)(state, batch)
    before = jax.device_get(dict(state.variables))
    program.save(tmp_path / "saved", later)

    restored, report = program.restore(tmp_path / "saved", state)

    report.assert_consumed()
    assert_same(dict(restored.variables), dict(later.variables))
    assert_same(dict(state.variables), before)


@pytest.mark.parametrize(("first", "second"), [("host", "device"), ("device", "host")])
def test_a_checkpoint_trains_on_and_exports_on_the_other_path(first, second, tmp_path):
    saved = everything(estimator(first, model_dir=tmp_path).train(BATCHES[:2]))
    moved = estimator(second, model_dir=tmp_path)
    moved.evaluate(BATCHES)
    assert_same(everything(moved), saved)

    moved.train(BATCHES[2:])

    expected = estimator("host").train(BATCHES)
    assert_same(everything(moved), everything(expected), **CLOSE)
    logits = [
        next(model.predict(BATCHES[0][0], None, False))["logits"]
        for model in (expected, moved, es.load(moved.export(tmp_path / "export")))
    ]
    np.testing.assert_allclose(logits[1:], logits[:1] * 2, atol=1e-6)


def test_a_warm_start_moves_rows_with_their_words_inside_a_stack(tmp_path):
    def columns(words):
        ids = fc.categorical_column_with_vocabulary_list("c", words, dtype="int64")
        return [A, B, fc.embedding_column(ids, 3)]

    estimator("host", columns=columns([1, 2, 3]), model_dir=tmp_path).train(BATCHES)
    source = es.WarmStartSettings(str(tmp_path), include_slots=True)

    def warm(routing):
        model = estimator(routing, columns=columns([3, 9, 1, 4]), warm_start_from=source)
        return everything(model.train(BATCHES, max_steps=4))

    assert_same(warm("device"), warm("host"))


def test_a_stopped_run_resumes_to_the_same_bits(tmp_path):
    features, labels = rows(200)
    features["b"] = [list(range(i % 7 * i // 50)) for i in range(200)]  # Bags that grow.
    data = es.Dataset(features | {"y": labels}, "y", batch_size=16, epochs=2)
    estimator(model_dir=tmp_path).train(data, [es.StopAtStepHook(5)])

    resumed = estimator(model_dir=tmp_path).train(data)

    assert_same(everything(resumed), everything(estimator().train(data)))


def test_single_ids_never_recompile_however_many_are_distinct():
    column = fc.embedding_column(fc.categorical_column_with_identity("k", 10_000), 2)
    program = declare(es.compile_model, columns=[column])
    batches = [program.encode({"k": np.arange(2000) % n}, np.ones(2000)) for n in (1, 40, 2000)]
    state, step = program.init(KEY, batches[0]), jax.jit(program.train_step, donate_argnums=0)

    for batch in batches:
        state, _ = step(state, batch)

    assert step._cache_size() == 1
    np.testing.assert_array_equal(batches[1].singles[:, 0], np.arange(2000) % 40)


def large(count):
    ids = [fc.categorical_column_with_hash_bucket(f"k{i}", 50_000) for i in range(count)]
    program = declare(es.compile_model, columns=[fc.embedding_column(own, 8) for own in ids])
    batch = program.encode({own.key: ["a", "b"] for own in ids}, [0, 1])
    return jax.jit(program.train_step, donate_argnums=0), program.init(KEY, batch), batch


def test_the_compiled_step_updates_the_stack_in_place():
    step, state, batch = large(4)

    memory, stack_bytes = step.lower(state, batch).compile().memory_analysis(), 200_000 * 8 * 4

    assert memory.alias_size_in_bytes > 3 * stack_bytes
    assert memory.temp_size_in_bytes < stack_bytes / 20


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_step_lowers_to_one_sort_and_as_many_scatters_for_any_number_of_tables(platform):
    def counts(tables):
        step, *arguments = large(tables)
        text = step.trace(*arguments).lower(lowering_platforms=(platform,)).as_text()
        return [text.count(f'"stablehlo.{name}"') for name in ("sort", "scatter", "custom_call")]

    assert counts(2) == counts(8) == [1, 5, 0]


def scoring(metrics):
    """Returns a model on the device whose score is the feature `x`."""

    def model_fn(features, labels, mode, params):
        x = features["x"][:, 0] + 0 * nn.Dense(1)(np.ones((1, 1), "f"))[0]
        found = {} if labels is None else metrics(labels, x, features["w"][:, 0])
        return es.EstimatorSpec(mode, x, loss=0 * jax.numpy.nan_to_num(x), metrics=found)

    columns = [fc.numeric_column("x"), fc.numeric_column("w")]
    model = es.Estimator(model_fn, feature_columns=columns, config=ON_DEVICE)
    return model.train(({"x": [0.5], "w": [1.0]}, [1]))


@pytest.mark.parametrize(("size", "digits", "tolerance"), [(1000, 2, 1e-7), (3_300_000, 9, 1e-6)])
def test_metrics_add_up_on_the_device_to_those_of_scikit_learn(
    size, digits, tolerance, monkeypatch
):
    random = np.random.default_rng(0)
    x, w = random.normal(size=size).round(digits).astype("f"), random.integers(3, size=size)
    y = (x + random.normal(size=size) > 1).astype(int)
    model = scoring(
        lambda y, x, w: {
            "auc": es.metrics.auc(y, x, w),
            "rmse": es.metrics.root_mean_squared_error(y, x, w),
            "recall": es.metrics.recall(y, x, w),
        }
    )
    handed, add = [], es.metrics.Tally.add
    monkeypatch.setattr(es.metrics.Tally, "add", lambda t, m: (handed.extend(m), add(t, m)))

    found = model.evaluate(es.Dataset({"x": x, "w": w, "y": y}, "y", batch_size=size // 9))

    expected = {
        "auc": sklearn_metrics.roc_auc_score(y, x, sample_weight=w),
        "rmse": sklearn_metrics.root_mean_squared_error(y, x, sample_weight=w),
        "recall": sklearn_metrics.recall_score(y, x > 0.5, sample_weight=w),
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=tolerance)
    assert handed.count("auc") == handed.count("rmse") == 1


def test_every_metric_of_a_head_is_that_of_the_host_whatever_the_batch_sizes(tmp_path):
    model = estimator("host", model_dir=tmp_path).train(BATCHES)
    data = [rows(size, size) for size in (7, 300, 1)]

    assert estimator(model_dir=tmp_path).evaluate(data) == pytest.approx(model.evaluate(data))


def test_bad_labels_and_scores_show_as_they_do_on_the_host():
    model, ones = scoring(lambda y, x, w: {"auc": es.metrics.auc(y, x)}), [1.0] * 3

    with pytest.raises(es.DataError, match="needs labels from 0 to 1, but got 2"):
        model.evaluate(({"x": [0.1, 0.2, 0.3], "w": ones}, [0, 2, 1]))
    with pytest.warns(UserWarning, match="a score is NaN"):
        assert np.isnan(model.evaluate(({"x": [0.1, np.nan, 0.3], "w": ones}, [0, 0, 1]))["auc"])


def test_predict_answers_each_batch_of_an_endless_stream():
    model, stream = estimator().train(BATCHES), (rows(seed=i)[0] for i in range(10**9))

    first = next(model.predict(stream, None, False))["logits"]

    np.testing.assert_array_equal(first, next(model.predict(rows()[0], None, False))["logits"])


@pytest.mark.filterwarnings("ignore:The feature 'b' is missing")
def test_a_ruined_table_is_named_though_it_lies_in_a_stack():
    def ruin(updates, _):
        return {
            n: own / 0 if n in (B.table_name, C.table_name) else -own for n, own in updates.items()
        }

    model = estimator(optimizer=optax.chain(optax.stateless(ruin), optax.scale(0.1)))

    with pytest.raises(es.NanLossError, match="'embeddings/c_embedding' holds NaN"):
        model.train(({"a": [1], "b": [-1], "c": [2]}, [1]))


@on_a_cpu
@pytest.mark.parametrize("routing", ["auto", "device"])
def test_training_says_where_it_runs(routing, caplog):
    with caplog.at_level(logging.INFO, "estimators"):
        estimator(routing).train(BATCHES[0])

    where = "host" if routing == "auto" else "device"
    assert f"Training on the CPU, with ids routed on the {where}." in caplog.text


@on_a_cpu
def test_a_gpu_that_jax_cannot_see_gets_a_warning_unless_it_was_hidden(
    tmp_path, monkeypatch, recwarn
):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(
        "estimators.tables.devices._NVIDIA_DEVICE_FILES", f"{tmp_path}/nvidia[0-9]*"
    )
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    for visible, count in (("", 0), ("0", 1)):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        estimator("auto").train(BATCHES[0])
        assert (
            sum("NVIDIA GPU" in str(w.message) and ".[cuda]" in str(w.message) for w in recwarn)
            == count
        )


@pytest.mark.parametrize("routing", ["host", "device"])
def test_running_out_of_memory_gives_the_size_of_the_tables_and_ways_out(routing):
    # Past the address space, so that no system grants it.
    huge = fc.embedding_column(fc.categorical_column_with_identity("b", 2 * 10**9), 50_000)
    expected = r"out of memory on the .*400,000.00 GB.*b_embedding' has 2,000,000,000 rows.*fewer"

    with pytest.raises(es.ConfigError, match=expected):
        estimator(routing, columns=[A, huge]).train(BATCHES[0], steps=5)


def test_deterministic_asks_xla_for_repeatable_kernels_in_every_step(monkeypatch):
    asked, jit = {}, jax.jit

    def recording(function, **options):
        asked[function.__name__] = options.get("compiler_options")
        return jit(function, **options)

    monkeypatch.setattr(jax, "jit", recording)
    config = es.RunConfig(routing="device", deterministic=True)
    found = estimator(config=config).train(BATCHES).evaluate(BATCHES)

    expected = {"xla_gpu_deterministic_ops": True}
    assert [asked[f"{name}_step"] for name in ("train", "eval", "predict")] == [expected] * 3
    assert declare(es.compile_model, config=config).compiler_options == expected
    assert found == estimator().train(BATCHES).evaluate(BATCHES)


@pytest.mark.parametrize("setting", [{"routing": "gpu"}, {"deterministic": "yes"}])
def test_a_wrong_setting_is_named(setting):
    with pytest.raises(es.ConfigError, match=f"`{next(iter(setting))}`"):
        es.RunConfig(**setting)
