"""Growing vocabularies, against a plain Python model of what they should do."""

import collections
import logging
import pickle
import shutil
import tracemalloc
from pathlib import Path

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import optax
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import estimators as es
from estimators import feature_column as fc
from estimators.feature_column import growing

FIXTURE = Path(__file__).parents[1] / "fixtures" / "growing-v1"


# Many tests stop a run before its first step, to see what growing alone has done.
pytestmark = pytest.mark.filterwarnings("ignore:There was nothing left to train")


def vocabulary(key="word", **options):
    return fc.categorical_column_with_vocabulary(key, grow=True, **options)


def day(words, **options):
    words = list(words)
    labels = [sum(str(word).encode()) % 2 for word in words]
    return es.Dataset({"word": words, "y": labels}, "y", **{"batch_size": 64} | options)


def linear(ids, folder=None, **options):
    return es.LinearClassifier([ids], folder, optimizer=optax.adagrad(0.5), **options)


def logits(model, words):
    return np.array([own["logits"] for own in model.predict({"word": list(words)})])


def state_of(model):
    names = [name for name in model.get_variable_names() if name != "global_step"]
    slots = {(n, s): model.get_slot(n, s) for n in names for s in model.get_slot_names(n)}
    return {(name, None): model.get_variable_value(name) for name in names} | slots


class Stop(es.Hook):
    def begin(self, run):
        run.request_stop()


@pytest.mark.parametrize(("max_size", "min_count"), [(None, 1), (None, 3), (12, 1), (12, 2)])
def test_words_are_admitted_by_count_and_the_stalest_make_room(max_size, min_count):
    random = np.random.default_rng(min_count)
    ids = vocabulary(max_size=max_size, min_count=min_count, dtype="int64")
    model = linear(ids)
    expected, counts, last_seen, clock = [], collections.Counter(), {}, 0
    for number in range(8):
        words = (4 * number + random.integers(0, 14, 30)).tolist()
        model.train(day(words), [Stop()])

        counts.update(words)
        last_seen |= {word: clock + place for place, word in enumerate(words)}
        clock += len(words)
        ready = {word for word in words if word not in expected and counts[word] >= min_count}
        for word in sorted(ready, key=lambda word: (-counts[word], word)):
            stale = min(set(expected) - set(words), key=last_seen.get, default=None)
            if len(expected) != max_size:
                expected.append(word)
            elif stale is not None:
                expected[expected.index(stale)] = word
                counts[stale] = 0
            else:
                counts[word] = min_count - 1
        assert model.get_vocabulary(ids) == expected
    assert len(expected) == 12 if max_size else len(expected) > 16


@pytest.mark.parametrize(("routing", "saved"), [("host", True), ("device", False)])
@pytest.mark.parametrize(("max_size", "indicator"), [(4, False), (4, True), (None, True)])
def test_every_kind_of_table_keeps_old_rows_and_starts_new_ones_afresh(
    routing, saved, max_size, indicator, tmp_path
):
    ids = vocabulary(max_size=max_size)
    deep = [fc.embedding_column(ids, 3), fc.numeric_column("x")]
    deep += [fc.indicator_column(ids)] if indicator else []

    def make(folder):
        return es.DNNLinearCombinedClassifier(
            folder,
            linear_feature_columns=[ids],
            linear_optimizer=optax.adagrad(0.5),
            dnn_feature_columns=deep,
            dnn_optimizer=optax.adam(0.1),
            dnn_hidden_units=[5],
            config=es.RunConfig(routing=routing),
        )

    def batch(words):
        return {"word": words, "x": [0.5] * len(words)}, [i % 2 for i in range(len(words))]

    model = make(tmp_path if saved else None).train(batch([*"aabcd", "e" if max_size else "d"]))
    model.train(batch(list("bcdbcd")))
    before, old_words = state_of(model), model.get_vocabulary("word")
    probe = batch([*"bcd", "unknown"])[0]
    predicted = [own["logits"] for own in model.predict(probe)]
    later = ["b", "c", "d", "new", *([] if max_size else map(str, range(20)))]

    model.train(batch(later), [Stop()])

    after, words = state_of(model), model.get_vocabulary("word")
    assert words[:4] == (["new", "b", "c", "d"] if max_size else old_words)
    assert set(words) >= set(later)
    np.testing.assert_allclose([own["logits"] for own in model.predict(probe)], predicted, 1e-5)
    fresh = state_of(make(None).train(batch(words), [Stop()]))
    kept = [row for row, word in enumerate(words) if word in old_words]
    new = [row for row, word in enumerate(words) if word not in old_words]
    for (name, slot), value in after.items():
        if name in ("embeddings/word_embedding", "linear/word"):
            assert (value[[*kept, -1]] == before[name, slot][[*kept, -1]]).all()
            assert (value[new] == fresh[name, slot][new]).all()
        elif name == "dnn/hiddenlayer_0/kernel" and indicator:
            rows = [0, 1, 2, *np.add(kept, 3), -2, -1]
            assert (value[rows] == before[name, slot][rows]).all()
            assert not value[np.add(new, 3)].any()
        else:
            assert (value == before[name, slot]).all()


def test_a_shared_table_grows_by_the_words_of_all_its_fields():
    columns = fc.shared_embeddings([vocabulary("item"), vocabulary("seen")], 2)
    model = es.DNNClassifier([], columns)
    model.train(({"item": ["a", "b"], "seen": [["a"], []]}, [0, 1]))
    before = model.get_variable_value(columns[0])

    model.train(({"item": ["c", None], "seen": [["d", "d"], ["a"]]}, [0, 1]), [Stop()])

    assert model.get_vocabulary(columns[0]) == model.get_vocabulary("seen") == list("abdc")
    assert (model.get_variable_value(columns[0]) == before).all()


def test_words_in_a_parquet_dictionary_count_as_plain_ones_do(tmp_path):
    random = np.random.default_rng(0)
    plain, coded = (linear(vocabulary(max_size=20, min_count=3)) for _ in range(2))
    for number in range(3):
        words = [None, *(15 * number + random.integers(0, 25, 60)).astype(str)]
        table = pa.table(day(words).source)
        pq.write_table(table, tmp_path / f"{number}.parquet", row_group_size=25)

        plain.train(day(words), [Stop()])
        coded.train(es.Dataset(tmp_path / f"{number}.parquet", "y"), [Stop()])

        assert coded.get_vocabulary("word") == plain.get_vocabulary("word")


def test_counts_add_up_over_days_and_restarts_but_the_same_data_counts_once(tmp_path):
    first = day("aaab")
    linear(vocabulary(min_count=3), tmp_path).train(first).train(first).train(first)
    assert es.load(tmp_path).get_vocabulary("word") == ["a"]

    model = linear(vocabulary(min_count=3), tmp_path).train(day("bbcc"))

    assert model.get_vocabulary("word") == ["a", "b"]
    assert pickle.loads(pickle.dumps(model)).train(day("c")).get_vocabulary("word") == list("abc")


def test_an_interrupted_day_resumes_exactly(tmp_path):
    random = np.random.default_rng(0)
    days = [
        day(random.integers(10 * i, 10 * i + 30, 96).astype(str), batch_size=16, shuffle=True)
        for i in range(3)
    ]

    def make(name):
        column = fc.embedding_column(vocabulary(max_size=32, min_count=2), 2)
        return es.DNNClassifier([], [column], tmp_path / name, optimizer=optax.adam(0.1))

    whole = make("whole").train(days[0]).train(days[1]).train(days[2])
    make("cut").train(days[0]).train(days[1], [es.StopAtStepHook(num_steps=2)])
    resumed = make("cut").train(days[1]).train(days[2])

    assert resumed.get_vocabulary("word") == whole.get_vocabulary("word")
    np.testing.assert_equal(state_of(resumed), state_of(whole))


def test_later_days_train_as_a_listed_vocabulary_of_the_same_words_does(tmp_path):
    first, second = day("abcabca"), day("dcdedce", batch_size=2, epochs=2)
    listed = fc.categorical_column_with_vocabulary_list("word", ["a", "b", "c", "d", "e"])
    by_hand = linear(listed).train(first).train(second)

    grown = linear(vocabulary()).train(first).train(second)

    assert (logits(grown, "abcde") == logits(by_hand, "abcde")).all()
    exported = es.load(grown.export(tmp_path))
    assert exported.get_vocabulary("word") == list("abcde")
    np.testing.assert_allclose(logits(exported, "abcde?"), logits(grown, "abcde?"), 1e-6)


def test_steps_compile_only_when_a_table_doubles():
    ids, traces = vocabulary(), []

    def model_fn(features, labels, mode, params):
        traces.append(mode)
        found = es.linear_model(features, [ids])
        return es.BinaryClassHead().create_estimator_spec(features, mode, found, labels)

    model, compiled = es.Estimator(model_fn, feature_columns=[ids]), []
    for number in range(12):
        traces.clear()
        model.train(day(f"{number}/{i}" for i in range(5)))
        compiled += [len(model.get_variable_value(ids))] if traces else []

    assert compiled == [17, 33, 65]


@pytest.mark.parametrize("saved", [True, False])
def test_going_back_to_the_best_gives_no_word_the_row_of_another(saved, tmp_path):
    class Keep(es.Hook):
        def end(self, run):
            run.keep_best()

    class GoBack(es.Hook):
        def end(self, run):
            run.restore_best()

    model = linear(vocabulary(max_size=2), tmp_path if saved else None)
    best = model.train(day("aab"), [Keep()]).get_variable_value("word")

    model.train(day("bc"), [GoBack()])

    assert model.get_vocabulary("word") == ["c", "b"]
    assert best[:2].all()
    assert model.get_variable_value("word").ravel().tolist() == [0, best[1, 0], 0]
    assert model.get_variable_value("global_step") == 2


def test_a_call_with_no_step_left_evicts_nothing():
    model = linear(vocabulary(max_size=2)).train(day("ab"), max_steps=1)

    with pytest.warns(UserWarning, match="nothing left to train"):
        model.train(day("cd"), max_steps=1)

    assert model.get_vocabulary("word") == ["a", "b"]


def test_a_frozen_model_can_start_to_grow_in_its_folder(tmp_path):
    frozen = linear(fc.categorical_column_with_vocabulary("word", min_count=2), tmp_path)
    before = logits(frozen.train(day("aabbz")), "ab?")

    model = linear(vocabulary(min_count=2), tmp_path).train(day("cc"), [Stop()])

    assert model.get_vocabulary("word") == list("abc")
    assert (logits(model, "ab?") == before).all()


def test_a_warm_start_with_more_room_keeps_the_words_and_their_counts(tmp_path):
    old = linear(vocabulary(max_size=2, min_count=2), tmp_path).train(day("aabbz"))

    new = linear(vocabulary(max_size=9, min_count=2), warm_start_from=tmp_path)
    new.train(day("zy"), [Stop()])

    assert new.get_vocabulary("word") == list("abz")
    assert (logits(new, "ab?") == logits(old, "ab?")).all()


def test_the_log_says_what_was_admitted_and_evicted(caplog):
    model = linear(vocabulary(max_size=4)).train(day("abc"))

    with caplog.at_level(logging.INFO, "estimators"):
        model.train(day("cdefg"))

    assert (
        "The vocabulary of 'word' admitted 3 words and evicted 2. It is 100% full, with 4 words in "
        "4 rows. There was no room for 1 more."
    ) in caplog.messages


@pytest.mark.parametrize(("max_size", "min_count"), [(None, 50), (3, 1)])
def test_counting_takes_bounded_memory_and_finds_the_frequent(max_size, min_count, monkeypatch):
    monkeypatch.setattr(growing, "MAX_WAITING", 2000)
    ids = vocabulary(max_size=max_size, min_count=min_count, dtype="int64")

    def peak(blocks):
        def batches():
            for start in range(10, 10 + 1000 * blocks, 1000):
                yield {"word": np.r_[1, 1, 1, 2, 2, 3, start : start + 1000]}

        tracemalloc.start()
        columns = es.compile_columns([ids], learn_from=batches)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert columns.ids({"word": [1, 2, 3]}) == {"word": [[0], [1], [2]]}
        return most

    peak(50)
    assert peak(500) < 1.5 * peak(50)


def test_a_cross_of_growing_ids_is_refused_and_one_of_the_field_keeps_its_meaning():
    ids = vocabulary(max_size=2)
    first = {"word": ["a", "b"], "city": ["x", "x"]}, [0, 1]
    with pytest.raises(es.ConfigError, match="Cross the field by its name, 'word'"):
        linear(fc.crossed_column([ids, "city"], 100)).train(first)

    model = es.LinearClassifier([ids, fc.crossed_column(["word", "city"], 100)]).train(first)
    before = model.get_variable_value("linear/city_X_word")
    model.train(({"word": ["c"], "city": ["x"]}, [0]), [Stop()])

    assert (model.get_variable_value("linear/city_X_word") == before).all()


def test_an_indicator_whose_weights_cannot_be_found_is_refused():
    column = fc.indicator_column(vocabulary())

    def model_fn(features, labels, mode, params):
        found = nn.Dense(1)(jnp.flip(es.input_layer(features, [column]), 1))
        return es.BinaryClassHead().create_estimator_spec(features, mode, found, labels)

    with pytest.raises(es.ConfigError, match="'word_indicator' grows"):
        es.Estimator(model_fn, feature_columns=[column]).train(day("ab"))


def test_an_iterator_cannot_be_counted_and_nothing_is_lost():
    model = linear(vocabulary()).train(day("ab"))
    batches = iter([({"word": ["c"]}, [1])])

    with pytest.raises(es.DataError, match="can be read only once"):
        model.train(batches)

    assert model.train(list(batches)).get_vocabulary("word") == list("abc")


@pytest.mark.parametrize("min_count", [1, 2])
def test_a_frozen_vocabulary_warns_of_far_more_unknown_words_than_in_training(min_count):
    rare = [f"rare {i}" for i in range(80)]
    model = linear(fc.categorical_column_with_vocabulary("word", min_count=min_count))
    model.train(day([*"ab" * 60, *rare])).train(day([*"ab" * 60, *rare][::-1]))

    later = day([*"ab" * 20, *map(str, range(160))])
    with pytest.warns(
        UserWarning, match=f"80% .* 'word' .* against {40 * (min_count - 1)}% .*grow"
    ):
        model.train(later)


def test_the_stored_counts_of_version_1_still_open(tmp_path):
    """The fixture is `linear(vocabulary(max_size=3, min_count=2))`, trained on `day("bbaaccz")`."""
    shutil.copytree(FIXTURE, tmp_path / "model")

    model = linear(vocabulary(max_size=3, min_count=2), tmp_path / "model").train(day("z"))

    assert model.get_vocabulary("word") == list("azc")
