"""What a config's text means. Nothing here trains."""

import codecs
import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import estimators as es
from estimators import feature_column as fc
from estimators.step.definition import unwrap

BASE = """\
data: {train: d.csv, label: y}
columns:
  age: {type: numeric}
  city: {type: embedding, categorical_column: {type: vocabulary}, dimension: 2}
model:
  type: DNNClassifier
  hidden_units: [4]
"""
AGE = fc.numeric_column("age")
CITY = fc.embedding_column(fc.categorical_column_with_vocabulary("city"), 2)


@pytest.fixture
def read(tmp_path):
    def read(text=BASE, *overrides, **options):
        path = tmp_path / "c.yaml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return es.from_config(path, overrides, **options)

    return read


@pytest.fixture
def columns(read):
    def columns(entries, model="type: LinearClassifier"):
        text = f"data: {{train: d.csv, label: y}}\nmodel: {{{model}}}\ncolumns:\n"
        return list(read(text + "".join(f"  {e}\n" for e in entries)).estimator.feature_columns)

    return columns


def steps_of(optimizer, count=3):
    weights = {"w": jnp.array([1.0, -2.0])}
    state = optimizer.init(weights)
    for _ in range(count):
        updates, state = optimizer.update({"w": 3 * weights["w"]}, state, weights)
        weights = optax.apply_updates(weights, updates)
    return weights["w"]


def test_a_config_equals_its_python_twin(read, tmp_path):
    experiment = read(BASE + "  n_classes: 3\nrun: {seed: 7}\nmodel_dir: runs/a")

    assert type(experiment.estimator) is es.DNNClassifier
    assert experiment.estimator.feature_columns == (AGE, CITY)
    assert experiment.estimator.params["head"].n_classes == 3
    assert experiment.estimator.config == es.RunConfig(seed=7)
    assert experiment.train_data.source == str(tmp_path / "d.csv")
    assert experiment.eval_data is None


def test_model_dir_is_relative_to_the_working_folder(read, tmp_path, monkeypatch):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(elsewhere)

    assert read(BASE + "model_dir: a").estimator.model_dir == str(elsewhere / "a")
    assert read(BASE + "model_dir: a", model_dir="b").estimator.model_dir == str(elsewhere / "b")


@pytest.mark.parametrize(
    ("written", "words"),
    [
        ("[NO, SE, on]", ("NO", "SE", "on")),
        ("[007, 8]", ("007", "8")),
        ("[1.10, 1.1, 1e3]", ("1.10", "1.1", "1e3")),
        ("[2024-01-02, 12:30, true, null, ~]", ("2024-01-02", "12:30", "true", "null", "~")),
        ("[1, A]", ("1", "A")),
        ("['1', '2']", ("1", "2")),
        ("[1, 2], dtype: string", ("1", "2")),
        ("[1, -2, 9007199254740993]", (1, -2, 9007199254740993)),
    ],
)
def test_words_stay_as_written(columns, written, words):
    (column,) = columns([f"c: {{type: vocabulary_list, vocabulary_list: {written}}}"])

    assert column.vocabulary_list == words


def test_names_and_labels_stay_as_written(read):
    data = read(
        BASE,
        "data.label=007",
        "data.label_map={NO: 0, yes: 1, 1.10: 1, 01: 0, null: 0}",
        "data.na_values=[-999, 1.50, null]",
        "data.names=[age, city, 007]",
    ).train_data

    assert data.label == "007"
    assert data.label_map == {"NO": 0, "yes": 1, "1.10": 1, "01": 0, "null": 0}
    assert data.na_values == ["-999", "1.50", "null"]


@pytest.mark.parametrize(
    ("written", "twin"),
    [
        ("{type: sgd, learning_rate: 1e-3}", optax.sgd(0.001)),
        ("{type: optax.adagrad, learning_rate: .5}", optax.adagrad(0.5)),
        ("{type: ftrl, learning_rate: 0.1, beta: 1}", es.optimizers.ftrl(0.1, beta=1.0)),
        ("Adagrad", es.optimizers.tensorflow_optimizer("Adagrad", 0.001)),
        (
            "{type: Adam, learning_rate: 0.1, beta_1: 0.5}",
            es.optimizers.tensorflow_optimizer("Adam", 0.1, beta_1=0.5),
        ),
        (
            "[zero_nans, {type: clip, max_delta: 1}, {type: sgd, learning_rate: 0.1}]",
            optax.chain(optax.clip(1), optax.sgd(0.1)),
        ),
        (
            "{type: sgd, learning_rate: {type: piecewise_constant, init_value: 0.1,"
            " boundaries_and_scales: {1: 0.5}}}",
            optax.sgd(optax.piecewise_constant_schedule(0.1, {1: 0.5})),
        ),
        (
            "{type: MultiSteps, every_k_schedule: 2, opt: {type: sgd, learning_rate: 0.1}}",
            optax.MultiSteps(optax.sgd(0.1), 2),
        ),
    ],
)
def test_an_optimizer_steps_like_its_twin_also_when_rebuilt(read, written, twin):
    from estimators.config.optimizers import build_optimizer

    declared = read(BASE + f"  optimizer: {written}").estimator._manager.definition.optimizer
    rebuilt = build_optimizer(json.loads(json.dumps(declared.config)))

    np.testing.assert_array_equal(steps_of(unwrap(declared)), steps_of(twin))
    np.testing.assert_array_equal(steps_of(rebuilt), steps_of(twin))


def test_an_initializer_is_jaxs(read):
    setting = "columns.city.initializer={type: normal, stddev: 3}"
    made, key = read(BASE, setting).estimator.feature_columns[1].initializer, jax.random.key(1)

    np.testing.assert_array_equal(made(key, (3, 2)), jax.nn.initializers.normal(3)(key, (3, 2)))


def test_for_each_reaches_nested_columns_and_pairs_with_another(columns):
    found = columns(
        [
            "bins: {type: bucketized, for_each: [a, b], source_column: nums, boundaries: [1]}",
            "nums: {type: numeric, for_each: [a, b]}",
            "ids: {type: indicator, for_each: [c, d], categorical_column: {type: vocabulary}}",
        ],
        "type: LinearClassifier, feature_columns: [bins, nums.a, d]",
    )

    a, b = fc.numeric_column("a"), fc.numeric_column("b")
    d = fc.indicator_column(fc.categorical_column_with_vocabulary("d"))
    assert found == [fc.bucketized_column(a, [1]), fc.bucketized_column(b, [1]), a, d]


def test_a_cross_takes_categorical_entries_and_otherwise_fields(columns):
    (cross,) = columns(
        [
            "a: {type: identity, num_buckets: 3}",
            "b: {type: numeric}",
            "c: {type: embedding, categorical_column: {type: vocabulary}, dimension: 2}",
            "d: {type: vocabulary}",
            "x: {type: crossed, keys: [a, b, c, {raw: d}, e, x], hash_bucket_size: 1e3}",
        ],
        "type: LinearClassifier, feature_columns: [x]",
    )

    assert cross == fc.crossed_column([fc.categorical_column_with_identity("a", 3), *"bcdex"], 1000)


def test_a_network_by_default_leaves_out_the_ids_that_it_embeds_and_the_weight(columns):
    entries = [
        "ids: {type: hash_bucket, for_each: [a, b], hash_bucket_size: 5}",
        "both: {type: shared_embeddings, categorical_columns: [ids], dimension: 2}",
        "w: {type: numeric}",
    ]
    ids = [fc.categorical_column_with_hash_bucket(key, 5) for key in "ab"]
    shared, weight = fc.shared_embeddings(ids, 2), fc.numeric_column("w")

    assert columns(entries, "type: DNNClassifier, hidden_units: [2], weight_column: w") == shared
    assert columns(entries) == [*ids, *shared, weight]


def test_wide_and_deep_by_default_gives_ids_to_the_wide_part(read):
    text = BASE.replace("DNNClassifier", "DNNLinearCombinedClassifier").replace("hid", "dnn_hid")
    params = read(text, "columns.zip={type: vocabulary}").estimator.params

    assert params["linear_feature_columns"] == [fc.categorical_column_with_vocabulary("zip")]
    assert params["dnn_feature_columns"] == [AGE, CITY]


def test_settings_by_variable_take_entries_and_names(read):
    recipe = read(
        BASE,
        "columns.e={type: embedding, for_each: [a, b], categorical_column: {type: vocabulary},"
        " dimension: 2}",
        "model.embedding_lr_multipliers={a: 0, e: 2, city_embedding: 3}",
        "model.gradient_multipliers={dnn/logits/bias: 0.5}",
        "model.table_optimizers.city={type: rowwise_adagrad, learning_rate: 0.1}",
    ).estimator._manager.definition

    assert recipe.embedding_lr_multipliers == {
        "embeddings/a_embedding": 0,
        "embeddings/b_embedding": 2,
        "city_embedding": 3,
    }
    assert recipe.gradient_multipliers == {"dnn/logits/bias": 0.5}
    assert list(recipe.table_optimizers) == ["embeddings/city_embedding"]


def test_any_ready_made_class_takes_a_head(read):
    heads = "[{type: BinaryClassHead, name: a}, {type: RegressionHead, name: b}]"
    settings = ("model.type=MMoEEstimator", f"model.head={{type: MultiHead, heads: {heads}}}")
    head = read(BASE, *settings, "model.num_experts=3").estimator.params["head"]

    assert [type(part) for part in head.heads] == [es.BinaryClassHead, es.RegressionHead]


def test_warm_start_settings_take_paths_beside_the_file(read, tmp_path):
    info = "{new_vocab: [NO, b], new_vocab_size: 2, num_oov_buckets: 0, old_vocab: old.txt}"
    setting = f"{{ckpt_to_initialize_from: old, var_name_to_vocab_info: {{t: {info}}}}}"
    session = read(BASE, f"model.warm_start_from={setting}").estimator._manager

    expected = {"t": es.VocabInfo(["NO", "b"], 2, 0, str(tmp_path / "old.txt"))}
    assert session._warm_start_from == es.WarmStartSettings(
        str(tmp_path / "old"), var_name_to_vocab_info=expected
    )


def test_each_side_has_its_own_options(read, tmp_path):
    experiment = read(
        BASE,
        "data.train=[a.csv, 'package://p/b.csv']",
        "data.eval={source: e*.csv, skip_rows: 1}",
        *("data.epochs=3", "data.shuffle=true", "data.delimiter=|"),
    )
    train, held_out = experiment.train_data, experiment.eval_data

    assert train.source == [str(tmp_path / "a.csv"), "package://p/b.csv"]
    assert (train.skip_rows, train.epochs, train.shuffle, train.delimiter) == (0, 3, True, "|")
    assert (held_out.skip_rows, held_out.epochs, held_out.shuffle) == (1, "auto", False)
    assert (held_out.source, held_out.delimiter) == (str(tmp_path / "e*.csv"), "|")


def test_a_glob_works_in_a_folder_with_brackets(tmp_path):
    (folder := tmp_path / "run [1]").mkdir()
    (folder / "d1.csv").write_text("age,city,y\n1,a,0\n")
    (folder / "c.yaml").write_text(BASE.replace("d.csv", "d*.csv"))

    assert es.from_config(folder / "c.yaml").train_data.keys() == ["age", "city", "y"]


def test_an_override_does_not_reach_through_an_alias(read):
    text = BASE.replace("age: {type: numeric}", "a: &n {type: numeric}\n  b: *n\n  c: {<<: *n}")
    estimator = read(text, "columns.a.default_value=1", "model.hidden_units.0=9").estimator

    assert [c.default_value for c in estimator.feature_columns[:3]] == [(1.0,), None, None]
    assert estimator.params["hidden_units"] == [9]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_any_ordinary_encoding_reads_alike(read, encoding, newline):
    text = BASE.replace("age", "âge").replace("\n", newline)

    assert read(text.encode(encoding)).estimator.feature_columns == (fc.numeric_column("âge"), CITY)


def test_no_break_spaces_count_as_spaces_outside_values(read):
    text = BASE.replace("  age: {", "\xa0\xa0age:\xa0{key: a\xa0b, ")

    assert read(text).estimator.feature_columns == (fc.numeric_column("a\xa0b"), CITY)


WARM_START = "  warm_start_from:\n    ckpt_to_initialize_from: old\n"
VOCAB_INFO = """\
    var_name_to_vocab_info: {table: {
      new_vocab: [a], new_vocab_size: 1, num_oov_buckets: 0, old_vocab: [a],
"""
MISTAKES = [
    (BASE.replace("hidden", "hiden"), 7, "Did you mean 'hidden_units'"),
    (BASE + "  hidden_units: [2]", 8, "twice, first at line 7"),
    (BASE + "modeldir: x", 8, "Did you mean 'model_dir'"),
    (BASE.replace("DNNClassifier", "DNNClasifier"), 6, "Did you mean 'DNNClassifier'"),
    (BASE.replace("numeric", "numerical"), 3, "Did you mean 'numeric'"),
    (BASE.replace("numeric", "os.system"), 3, "no column 'os.system'"),
    (BASE.replace("{type: numeric}", "{key: age}"), 3, "needs a `type`"),
    (BASE.replace(", dimension: 2", ""), 4, "needs `dimension`"),
    (BASE.replace("dimension: 2", "dimension: 2.5"), 4, "a whole number, but got '2.5'"),
    (BASE.replace("dimension: 2", "\n    dimension: 0"), 5, "at least 1"),
    (BASE.replace("numeric", "numeric,\n    normalizer_fn: standart"), 4, "mean 'standard'"),
    (BASE.replace("[4]", "\n    - 4\n    - many"), 9, "`hidden_units` takes a whole number"),
    (BASE + "  dropout: 2", 8, "share to drop"),
    (BASE + "  activation_fn: rellu", 8, "Did you mean 'relu'"),
    (BASE + "  feature_columns:\n  - age\n  - ctiy", 10, "Did you mean 'city'"),
    (BASE + "  embedding_lr_multipliers: {ctiy: 1}", 8, "Did you mean 'city'"),
    (BASE + "  embedding_lr_multipliers: {embeddings/x: 1}", 8, "'embeddings/city_embedding'"),
    (BASE + "  optimizer: {type: adam, lr: 1}", 8, "no key 'lr'"),
    (BASE + "  optimizer: {type: adagard, learning_rate: 1}", 8, "(?i)Did you mean 'adagrad'"),
    (BASE + "  optimizer: {type: adamw, learning_rate: 1, mask: x}", 8, "Python code"),
    (BASE + "  optimizer: {type: adam, learning_rate: -1}", 8, "0 or more"),
    (BASE + "  optimizer: {type: adam, learning_rate: .nan}", 8, "0 or more"),
    (BASE + "  optimizer: {type: ftrl, learning_rate: 1,\n    beta: -1}", 9, "`beta` must be"),
    (BASE + "  optimizer: {type: SGD,\n    momentum: 9}", 9, "`momentum` must be"),
    (BASE + WARM_START + "    vars_to_warm_start: '('", 10, "regular expressions"),
    (BASE + WARM_START + "    vars_to_warm_start: []", 10, "selects nothing"),
    (BASE + WARM_START + VOCAB_INFO + "      axis: 3}}", 12, "`axis` must be 0 or 1"),
    (BASE + "run:\n  seed: 1\n  tf_random_seed: 2", 10, "another name for `seed`"),
    (BASE + "  optimizer: []", 8, "empty chain"),
    (BASE + "run:\n  precision: float8", 9, "Did you mean"),
    (BASE + "train:\n  early_stopping: {patience: 2}", 9, "needs rows to evaluate on"),
    (BASE + "train:\n  validation: 20", 9, "between 0 and 1"),
    (BASE + "train:\n  max_steps: 0", 9, "at least 1"),
    (BASE.replace("label: y", "label: y,\n  batch_size: 0"), 2, "whole number from 1"),
    (BASE.replace("label: y", "label: y,\n  format: cvs"), 2, "Did you mean 'csv'"),
    (BASE.replace("{type: numeric}", "{type: bucketized, source_column: age}"), 3, "from itself"),
    (BASE.replace("{type: vocabulary}", "b\n    , key: x"), 5, "no key 'key'"),
    (BASE + "\thidden: 1", 8, "spaces, not tabs"),
    (BASE + "  dropout: !!python/object/apply:os.getcwd []", 8, "runs no code"),
    (BASE + "  dropout: *x", 8, "No anchor"),
    (BASE + "---\na: 1", 9, "second document"),
    (BASE + "x: " + "[" * 5000, 8, "deeper than the limit"),
    ("a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(99)), 32, "deeper"),
    (
        "a0: &a0 x\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 10}]\n" for i in range(9)),
        7,
        "passes 200,000 values",
    ),
    ("```yaml\n" + BASE + "```", 1, "Markdown"),
    ("", 1, "needs `data` and `model`"),
    ("age,city,y\n1,a,0\n", 1, "Expected a config"),
]


@pytest.mark.parametrize(("text", "line", "message"), MISTAKES, ids=[m[2] for m in MISTAKES])
def test_a_mistake_is_named_with_its_file_and_line(read, text, line, message):
    with pytest.raises(es.ConfigError, match=message) as caught:
        read(text)

    assert f"c.yaml, line {line}: " in str(caught.value)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        (
            [
                "a: {type: indicator, categorical_column: b}",
                "b: {type: weighted, categorical_column: a, weight_feature_key: w}",
            ],
            "a -> b -> a",
        ),
        (
            [
                "n: {type: numeric, for_each: [a]}",
                "v: {type: vocabulary, for_each: [a]}",
                "i: {type: indicator, categorical_column: a}",
            ],
            "Say 'n.a' or 'v.a'",
        ),
        (
            ["n: {type: numeric, key: a}", "x: {type: crossed, keys: [n, b], hash_bucket_size: 9}"],
            "the entry 'n' is neither",
        ),
        (
            [
                f"x{i + 1}: {{type: crossed, keys: [x{i}, x{i}], hash_bucket_size: 9}}"
                for i in range(60)
            ],
            "The limit is 64",
        ),
    ],
)
def test_entries_that_do_not_resolve_are_refused(columns, entries, message):
    with pytest.raises(es.ConfigError, match=message):
        columns(entries)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.epoch=2", "Did you mean 'epochs'"),
        ("data.epochs", "Expected KEY=VALUE"),
        ("data.epochs=two", "a whole number or 'auto', but got 'two'"),
        ("data.epochs='5'", "but got the text '5'"),
        ("model.hidden_units.3=1", "a list of 1"),
        ("model.hidden_units=[1", "not valid YAML"),
    ],
)
def test_a_mistake_in_an_override_is_laid_to_it(read, setting, message):
    with pytest.raises(es.ConfigError, match=message) as caught:
        read(BASE, setting)

    assert str(caught.value).startswith(f"--set {setting}: ")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"#" * (2**20 + 1), "larger than a config may be"),
        (codecs.BOM_UTF16_LE + b"a", "Save it as UTF-8"),
        (pickle.dumps({"a": 1}), "Expected text|Save it as UTF-8"),
    ],
    ids=["large", "cut", "binary"],
)
def test_a_file_that_is_no_config_is_refused(read, content, message):
    with pytest.raises(es.ConfigError, match=message):
        read(content)


def test_a_missing_config_names_the_nearest(read, tmp_path):
    read()

    with pytest.raises(es.ConfigError, match=r"Did you mean 'c\.yaml'"):
        es.from_config(tmp_path / "c.yml")
