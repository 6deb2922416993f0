import shutil
import warnings
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import estimators as es
from estimators import feature_column as fc
from estimators.checkpoint import RowReader
from tests.training.models import (
    AGE,
    COLUMNS,
    TAGS,
    USER,
    assert_same,
    classifier,
    everything,
    pair,
    table,
)

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    config = es.RunConfig(save_checkpoints_steps=2)
    return classifier(tmp_path_factory.mktemp("model"), config=config).train(pair(), steps=4)


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original.model_dir, tmp_path / "moved")


def logits(model, features=None, **options):
    return np.array([row["logits"] for row in model.predict(features or pair(seed=9), **options)])


def test_a_moved_folder_loads_and_trains_on_as_if_it_had_never_stopped(original, folder):
    loaded = es.load(folder)

    np.testing.assert_array_equal(logits(loaded), logits(original))
    assert_same(everything(loaded.train(pair())), everything(classifier().train(pair(), steps=5)))


def test_a_folder_of_format_1_opens_whole(tmp_path):
    folder = shutil.copytree(FIXTURES / "model-v1", tmp_path / "model")
    features = {"city": ["b", "a", "new"], "tags": [["x", "y"], [], ["y"]], "age": [30, 50, 70]}
    model = es.load(folder)

    expected = np.loadtxt(FIXTURES / "model-v1.txt")
    np.testing.assert_allclose(logits(model, features)[:, 0], expected[0], atol=1e-6)
    model.train((features, ["yes", "no", "yes"]))
    np.testing.assert_allclose(logits(model, features)[:, 0], expected[1], atol=1e-5)


def test_wrapping_the_optimizer_and_reordering_columns_keeps_the_slots(original, folder, caplog):
    wrapped = es.optimizers.dynamic_loss_scale(optax.chain(optax.clip(9.0), optax.adam(0.01)))
    model = classifier(folder, COLUMNS[::-1], optimizer=wrapped, gradient_clip_norm=1e6)

    model.train(pair())

    kept = {key: value for key, value in everything(model).items() if "LossScale" not in str(key)}
    assert_same(kept, everything(classifier().train(pair(), steps=5)), rtol=1e-5, atol=1e-8)
    assert "LossScale" in caplog.text
    assert "'mu'" not in caplog.text


def test_another_optimizer_keeps_the_variables_and_says_which_slots_start_afresh(
    original, folder, caplog
):
    model = classifier(folder, table_optimizers={USER: optax.adagrad(0.0)}).train(pair())

    np.testing.assert_array_equal(model.get_variable_value(USER), original.get_variable_value(USER))
    assert (
        "afresh, as the checkpoint lacks them: slot 'sum_of_squares' of 'embeddings/user"
        in caplog.text
    )
    reference = classifier().train(pair(), steps=5)
    np.testing.assert_allclose(
        model.get_slot(TAGS, "mu"), reference.get_slot(TAGS, "mu"), rtol=1e-6
    )


def test_freezing_drops_a_tables_slots_and_unfreezing_says_that_they_start_afresh(folder, caplog):
    assert (
        classifier(folder, embedding_lr_multipliers={USER: 0}).train(pair()).get_slot_names(USER)
        == []
    )

    assert classifier(folder).train(pair()).get_slot_names(USER) == ["mu", "nu"]

    assert "lacks them: slot 'mu' of 'embeddings/user_embedding'; slot 'nu'" in caplog.text


def test_a_new_rate_wins_over_an_injected_one(tmp_path):
    def trained(rate):
        model = classifier(tmp_path, optimizer=optax.inject_hyperparams(optax.sgd)(rate))
        return model.train(pair()).get_variable_value(USER)

    np.testing.assert_array_equal(trained(0.5), trained(0.0))


def test_predicting_reads_no_slot_and_an_optimizer_attached_later_finds_them(tmp_path, monkeypatch):
    optimizer = optax.adam(optax.linear_schedule(0.1, 0.0, 10))
    classifier(tmp_path, optimizer=optimizer).train(pair(), steps=2)
    sizes, read = [], RowReader.__getitem__
    monkeypatch.setattr(
        RowReader, "__getitem__", lambda a, rows: sizes.append(a.shape) or read(a, rows)
    )

    model = es.load(tmp_path)
    logits(model)

    assert sizes.count((50, 3)) == 1
    assert model.get_slot(USER, "nu").any()
    with pytest.raises(es.ConfigError, match="optimizer="):
        model.train(pair())
    expected = everything(classifier(optimizer=optimizer).train(pair(), steps=3))
    assert_same(everything(model.set_optimizer(optimizer).train(pair())), expected)


def test_set_optimizer_keeps_a_model_that_lives_only_in_memory():
    model = classifier().train(pair(), steps=2).set_optimizer(optax.adam(0.01)).train(pair())

    assert_same(everything(model), everything(classifier().train(pair(), steps=3)))


def test_a_pure_restore_reports_what_it_matched_and_may_come_before_the_slots(original):
    def program(optimizer):
        return es.compile_model(
            es.dnn_model_fn, feature_columns=COLUMNS, params=original.params, optimizer=optimizer
        )

    adam, adagrad = program(optax.adam(0.1)), program(optax.adagrad(0.1))
    fresh = adam.init(jax.random.key(5), adam.encode(*pair()))

    state, report = adam.restore(original.model_dir, fresh._replace(slots=None))
    report.assert_existing_objects_matched()
    with pytest.raises(es.CheckpointError, match=r"Nothing took.*slot 'mu'"):
        report.assert_consumed()
    state, report = adam.restore(original.model_dir, state._replace(slots=fresh.slots))
    report.assert_consumed()
    assert state.step == 4
    np.testing.assert_array_equal(
        optax.tree.get(state.slots, "mu")[USER.table_name], original.get_slot(USER, "mu")
    )
    _, report = adagrad.restore(
        original.model_dir, adagrad.init(jax.random.key(5), adagrad.encode(*pair()))
    )
    assert len(report.missing) == len(state.variables)


def test_a_pure_state_is_saved_and_restored(original, tmp_path):
    program = es.compile_model(es.dnn_model_fn, feature_columns=COLUMNS, params=original.params)
    batch = program.encode(*pair())
    state, _ = jax.jit(program.train_step)(program.init(jax.random.key(1), batch), batch)

    program.save(tmp_path / "saved", state)
    restored, _ = program.restore(tmp_path / "saved", program.init(jax.random.key(2), batch))

    assert jax.tree.all(jax.tree.map(lambda a, b: (a == b).all(), state, restored))


def test_a_pure_restore_warns_if_the_columns_have_learned_otherwise(tmp_path):
    columns = [fc.categorical_column_with_vocabulary("city")]
    params = {"head": es.BinaryClassHead(), "feature_columns": columns}

    def compiled(cities):
        batch = {"city": list(cities)}, [0, 1, 1]
        program = es.compile_model(
            es.models.linear_model_fn, feature_columns=columns, params=params, learn_from=batch
        )
        return program, program.init(jax.random.key(0), program.encode(*batch))

    program, state = compiled("aab")
    program.save(tmp_path, state)
    with warnings.catch_warnings(action="error"):
        program.restore(tmp_path, state)

    other, state = compiled("abb")
    with pytest.warns(UserWarning, match="another vocabulary of city"):
        other.restore(tmp_path, state)


def test_a_damaged_newest_checkpoint_is_reported_and_kept_and_training_goes_on_before_it(folder):
    for file in (folder / "step-4").glob("data-*/*/0"):
        file.write_bytes(bytes(byte ^ 1 for byte in file.read_bytes()))

    with pytest.warns(UserWarning, match="damaged.*trying step 2"):
        model = classifier(folder).train(pair(), steps=2)

    assert_same(everything(model), everything(classifier().train(pair(), steps=4)))
    assert list(folder.glob("damaged-step-4*"))


def test_a_second_writer_is_refused_and_a_reader_follows_the_checkpoints(folder):
    reader, seen = classifier(folder), []

    class Meddle(es.Hook):
        def after_step(self, run):
            run.save()
            run._manager.store.wait()
            seen.append(reader.evaluate(pair())["global_step"])
            with pytest.raises(es.CheckpointError, match="writ"):
                classifier(folder).train(pair())

    classifier(folder).train(pair(), [Meddle()], steps=2)

    assert seen == [5, 6]


def test_an_earlier_checkpoint_can_be_evaluated(original):
    metrics = original.evaluate(pair(), checkpoint_path=f"{original.model_dir}/step-2")

    assert metrics == classifier().train(pair(), steps=2).evaluate(pair())


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda d: classifier(d, [USER, TAGS]), "'age' is no longer declared"),
        (
            lambda d: classifier(d, [fc.embedding_column(USER.categorical_column, 5), TAGS, AGE]),
            "`dimension` was 3 and is now 5",
        ),
        (lambda d: classifier(d, label_vocabulary=["no", "yes"]), "`label_vocabulary` was None"),
        (lambda d: es.DNNClassifier([4], COLUMNS, d), "`activation_fn` was 'tanh'"),
        (
            lambda d: es.DNNClassifier([6], COLUMNS, d, activation_fn="tanh"),
            r"hiddenlayer_0/bias.*\(6,\).*\(4,\)",
        ),
        (lambda d: classifier(d, batch_norm=True), "only the model has.*batchnorm"),
    ],
)
def test_a_model_that_no_longer_fits_its_folder_is_refused_with_the_difference(
    folder, model, message
):
    with pytest.raises(es.CheckpointError, match=f"{message}.*warm_start_from"):
        model(folder).train(pair())


def test_a_label_map_with_another_meaning_is_refused(tmp_path):
    rows = table() | {"y": ["no", "yes"] * 32}
    classifier(tmp_path).train(es.Dataset(rows, label="y", label_map={"no": 0, "yes": 1}))

    with pytest.raises(es.CheckpointError, match="`label_map` takes 'no' to 1"):
        classifier(tmp_path).train(es.Dataset(rows, label="y", label_map={"no": 1, "yes": 0}))


@pytest.mark.parametrize("maps", [(None, {0: 1, 1: 0}), ({0: 1, 1: 0}, None)])
def test_a_label_map_that_comes_or_goes_may_not_swap_classes(maps):
    model = classifier().train(es.Dataset(table(), label="y", label_map=maps[0]))

    with pytest.raises(es.CheckpointError, match="`label_map` takes '0'"):
        model.train(es.Dataset(table(), label="y", label_map=maps[1]))


def test_training_on_with_another_label_gets_a_warning():
    model = classifier().train(es.Dataset(table(), label="y"))

    with pytest.warns(UserWarning, match="trained on the label 'y', and goes on with 'z'"):
        model.train(es.Dataset(table() | {"z": 1 - table()["y"]}, label="z"))


def test_later_input_is_read_with_the_separators_and_na_values_of_training(tmp_path):
    (file := tmp_path / "a.csv").write_text("tags,age,y\n1|2,-999,1\n3,0.5,0\n")
    columns = [TAGS, fc.numeric_column("age", default_value=2)]
    data = es.Dataset(file, "y", separators={"tags": "|"}, na_values=["-999"])
    trained = classifier(tmp_path / "model", columns).train(data)
    expected = logits(trained, {"tags": [[1, 2], [3]], "age": [2, 0.5]})

    for model in (trained, es.load(tmp_path / "model"), es.load(trained.export(tmp_path / "out"))):
        for given in (file, {"tags": ["1|2", "3"], "age": [-999, 0.5]}):
            np.testing.assert_allclose(logits(model, given), expected, atol=1e-6)
    assert es.load(tmp_path / "model").evaluate(es.Dataset(file, "y")) == trained.evaluate(data)


def words_model(ids, model_dir=None, **options):
    column = fc.embedding_column(ids, 2, initializer=0.5)
    return classifier(model_dir, [column], **options)


WORDS = ({"w": [*"abcz"] * 3}, [0, 1, 1, 0, 0, 1, 0, 1, 0, 1, 1, 1])


def test_a_reordered_vocabulary_is_refused_and_a_warm_start_moves_its_rows(tmp_path):
    def listed(words):
        return fc.categorical_column_with_vocabulary_list("w", list(words), num_oov_buckets=1)

    old = words_model(listed("abc"), tmp_path / "old").train(WORDS, steps=3)
    with pytest.raises(es.CheckpointError, match=r"vocabulary_list\[0\]` was 'a' and is now 'c'"):
        words_model(listed("cda"), tmp_path / "old").train(WORDS)

    settings = es.WarmStartSettings(tmp_path / "old", include_slots=True)
    new = words_model(listed("cda"), warm_start_from=settings)

    a, _, c, unknown = old.get_variable_value("w_embedding")
    np.testing.assert_array_equal(
        new.get_variable_value("w_embedding"), [c, [0.5, 0.5], a, unknown]
    )
    a, _, c, unknown = old.get_slot("w_embedding", "mu")
    np.testing.assert_array_equal(new.get_slot("w_embedding", "mu"), [c, [0, 0], a, unknown])


def words(key, vocabulary):
    return fc.categorical_column_with_vocabulary_list(key, list(vocabulary))


def test_a_warm_start_moves_the_rows_of_a_renamed_table_and_of_its_namesake(tmp_path):
    batch = {"city": list("abc"), "town": list("abc")}, [0, 1, 1]
    old = es.LinearClassifier([words("city", "abc"), words("town", "abc")], tmp_path).train(batch)
    old.train(({"city": ["b"], "town": ["c"]}, [0]))
    renames = {"linear/home_city": "linear/town"}

    new = es.LinearClassifier(
        [words("city", "cab"), words("home_city", "bca")],
        warm_start_from=es.WarmStartSettings(tmp_path, var_name_to_prev_var_name=renames),
    )

    for name, before, rows in [("city", "city", [2, 0, 1]), ("home_city", "town", [1, 2, 0])]:
        np.testing.assert_array_equal(
            new.get_variable_value(name), old.get_variable_value(before)[rows]
        )


def test_a_warm_start_leaves_a_shared_table_as_it_is_when_its_columns_swap_places(tmp_path):
    columns = fc.shared_embeddings([words("city", "abc"), words("town", "cba")], 2)
    old = classifier(tmp_path, columns).train(({"city": ["a"], "town": ["b"]}, [1]))

    new = classifier(None, columns[::-1], warm_start_from=tmp_path)

    np.testing.assert_array_equal(*(model.get_variable_value(columns[0]) for model in (new, old)))


def test_a_warm_start_warns_of_weights_that_cannot_follow_their_words(tmp_path):
    def model(words, **options):
        ids = fc.categorical_column_with_vocabulary_list("w", list(words))
        cross = fc.crossed_column([ids, "w"], 10)
        return classifier(columns=[fc.indicator_column(cross)], **options)

    model("abc", model_dir=tmp_path).train(WORDS)

    with pytest.warns(UserWarning, match="vocabulary of the column 'w_X_w_indicator' differs"):
        model("cab", warm_start_from=tmp_path).get_variable_names()


def test_a_model_keeps_its_vocabulary_when_the_file_is_edited_or_deleted(tmp_path):
    (file := tmp_path / "words.txt").write_text("a\nb\nc\n")
    column, folder = fc.categorical_column_with_vocabulary_file("w", file), tmp_path / "model"
    expected = logits(words_model(column, folder).train(WORDS, steps=3), WORDS)

    file.write_text("c\nb\n")
    with pytest.warns(UserWarning, match="has changed since training"):
        np.testing.assert_array_equal(logits(words_model(column, folder), WORDS), expected)
    other = fc.categorical_column_with_vocabulary_file("w", file.rename(tmp_path / "other.txt"))
    np.testing.assert_array_equal(logits(es.load(folder), WORDS), expected)
    with pytest.raises(es.CheckpointError, match="`vocabulary_file` has other words"):
        words_model(other, folder).train(WORDS)


def test_nothing_is_learned_twice_and_a_warm_start_brings_what_was(tmp_path):
    column, later = fc.categorical_column_with_vocabulary("w"), ({"w": ["z", "q"]}, [0, 1])
    expected = logits(words_model(column, tmp_path).train(WORDS, steps=3), WORDS)

    for model in (
        words_model(column, warm_start_from=tmp_path, optimizer=optax.sgd(0.0)),
        words_model(column, tmp_path, optimizer=optax.sgd(0.0)),
    ):
        np.testing.assert_array_equal(logits(model.train(later), WORDS), expected)


def test_a_checkpoint_in_model_dir_wins_over_the_warm_start(original, folder):
    model = classifier(folder, warm_start_from={USER.table_name: np.zeros((50, 3))})

    np.testing.assert_array_equal(logits(model), logits(original))


def test_a_warm_start_by_pattern_brings_only_what_matches_and_starts_at_step_0(original):
    model = classifier(warm_start_from=es.WarmStartSettings(original.model_dir, "embeddings/"))

    np.testing.assert_array_equal(model.get_variable_value(USER), original.get_variable_value(USER))
    assert not model.get_variable_value("dnn/logits/bias").any()
    assert not model.get_slot(USER, "mu").any()
    assert model.evaluate(pair())["global_step"] == 0


def test_a_column_can_name_the_checkpoint_of_its_table(original):
    ids = fc.categorical_column_with_hash_bucket("buyer", 50)
    source = {"ckpt_to_load_from": original.model_dir, "tensor_name_in_ckpt": USER.table_name}
    buyer = fc.embedding_column(ids, 3, trainable=False, **source)

    model = classifier(columns=[buyer]).train(({"buyer": ["u1"]}, [1]))

    np.testing.assert_array_equal(
        model.get_variable_value(buyer), original.get_variable_value(USER)
    )
