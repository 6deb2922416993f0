import jax
import numpy as np
import pytest

from estimators.checkpoint import (
    RowReader,
    VocabInfo,
    WarmStartSettings,
    open_checkpoint,
    plan_warm_start,
    row_blocks,
    selects,
    slot_key,
    source_metadata,
    write_checkpoint,
)
from estimators.errors import CheckpointError, ConfigError
from tests import recorded

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

TABLE, KERNEL, BIAS = "embeddings/word_embedding", "dnn/logits/kernel", "linear/bias"
THEIR_TABLE = "dnn/input_from_feature_columns/input_layer/word_embedding/embedding_weights"
NORM = [f"dnn/hiddenlayer_0/batchnorm_0/{leaf}" for leaf in ("scale", "mean", "var")]
MU, COUNT = slot_key(TABLE, "mu"), slot_key(None, "ScaleByAdam/count")
VARIABLES = [TABLE, KERNEL, BIAS, *NORM]
OLD = {
    TABLE: np.float32([[1], [2], [3], [4]]),
    KERNEL: np.float32([[1, 2, 3], [4, 5, 6]]),
    **{name: np.ones(1, "f") for name in [BIAS, *NORM]},
    MU: np.float32([[10], [20], [30], [40]]),
    COUNT: np.int32(7),
    "global_step": np.int32(7),
}
FRESH = {name: np.full_like(array, -1) for name, array in OLD.items()}


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    path = tmp_path_factory.mktemp("old")
    write_checkpoint(path, OLD, {"learned": ["a"]})
    return path


def values(plan):
    return {name: array[...].tolist() for name, array in plan.items()}


def remap(source, info, fresh=FRESH, variable=TABLE):
    settings = WarmStartSettings(source, None, {variable: info}, include_slots=True)
    return values(plan_warm_start(settings, fresh))


def test_a_path_brings_the_variables_alone(old):
    plan = plan_warm_start(old, FRESH)
    assert values(plan) == {name: OLD[name].tolist() for name in VARIABLES}
    assert "global_step" not in plan
    assert source_metadata(old) == {"learned": ["a"]}
    assert source_metadata(OLD) == {}


def test_slots_and_the_step_come_on_request(old):
    for source in (WarmStartSettings(old, include_slots=True), OLD):
        plan = plan_warm_start(source, FRESH)
        assert (values(plan), plan["global_step"]) == ({k: v.tolist() for k, v in OLD.items()}, 7)


@pytest.mark.parametrize(
    ("pattern", "chosen"),
    [
        ("embeddings/", [TABLE]),
        (".*input_layer.*", [TABLE]),
        (THEIR_TABLE, [TABLE]),
        ("dnn/", [KERNEL, *NORM]),
        ("(?!embeddings)", [KERNEL, BIAS, *NORM]),
        ("(?!.*input_layer)", [KERNEL, BIAS, *NORM]),
        (["linear/linear_model", "dnn/logits/kernel[^/]"], [KERNEL, BIAS]),
        (".*/gamma", NORM),
    ],
)
def test_patterns_may_be_ours_or_tensorflows(old, pattern, chosen):
    settings = WarmStartSettings(old, pattern)
    assert list(plan_warm_start(settings, FRESH)) == chosen
    assert [name for name in VARIABLES if selects(settings, name)] == chosen


def test_a_renamed_variable_brings_its_slots(old):
    new = "embeddings/term_embedding"
    fresh = {new: FRESH[TABLE], slot_key(new, "mu"): FRESH[MU]}
    settings = WarmStartSettings(old, ".*", None, {new: THEIR_TABLE}, include_slots=True)
    assert list(values(plan_warm_start(settings, fresh)).values()) == [
        OLD[TABLE].tolist(),
        OLD[MU].tolist(),
    ]
    assert selects(settings, new)
    assert not selects(old, new)


def test_what_the_source_lacks_is_named_in_one_warning(old):
    fresh = FRESH | {"extra": np.zeros(1), slot_key(TABLE, "nu"): FRESH[MU]}
    with pytest.warns(UserWarning, match=f"afresh: 'extra', slot 'nu' of '{TABLE}'") as caught:
        plan = plan_warm_start(WarmStartSettings(old, include_slots=True), fresh)
    assert len(caught) == 1
    assert list(plan) == list(FRESH)


@pytest.mark.parametrize(
    ("arguments", "fresh", "message"),
    [
        ((["dnn", "logits"],), FRESH, "'logits' matches the start of no variable"),
        ((), {"other": np.zeros(1)}, "No variable of the model is in"),
        (("other",), {"other": np.zeros(1)}, "'other' is not in"),
        ((), {TABLE: np.zeros((5, 1))}, rf"'{TABLE}' has the shape \[5, 1\].* but \[4, 1\]"),
        ((".*", None, {"linear/bia": BIAS}), FRESH, "Did you mean 'linear/bias'"),
        ((".*", None, {BIAS: "linear/bia"}), FRESH, "'linear/bia' is not in"),
        (("dnn", None, {BIAS: BIAS}), FRESH, "which `vars_to_warm_start` omits"),
    ],
)
def test_a_mistake_is_an_error(old, arguments, fresh, message):
    with pytest.raises(CheckpointError, match=message):
        plan_warm_start(WarmStartSettings(old, *arguments), fresh)


@pytest.mark.parametrize(
    "declare",
    [
        lambda: WarmStartSettings(""),
        lambda: WarmStartSettings("a", "*"),
        lambda: WarmStartSettings("a", [3]),
        lambda: WarmStartSettings("a", None),
        lambda: WarmStartSettings("a", var_name_to_vocab_info={"x": "file"}),
        lambda: VocabInfo([], 0, 0, [], axis=2),
        lambda: VocabInfo([], 0, -1, []),
        lambda: VocabInfo([], 0, 0, [], backup_initializer="zeros"),
    ],
)
def test_settings_check_themselves(declare):
    with pytest.raises(ConfigError):
        declare()


def test_a_dict_takes_lists_and_tensorflows_names():
    source = {
        "linear/linear_model/post_code/weights": [[1], [2]],
        "training/Ftrl/linear/linear_model/post_code/weights/linear": [[3], [4]],
        "training/Ftrl/learning_rate": 0.2,
        "linear/a/weights": [[5], [6]],
    }
    names = ["linear/post code", slot_key("linear/post code", "linear"), "linear/a/weights"]
    plan = plan_warm_start(
        source, {name: np.zeros((2, 1), "f") for name in [*names, "global_step"]}
    )

    assert list(values(plan).values()) == [[[1], [2]], [[3], [4]], [[5], [6]]]
    assert {array[...].dtype for array in plan.values()} == {np.dtype("f")}
    assert "global_step" not in plan


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"linear/bia": [1]}, "Did you mean 'linear/bias'"),
        ({BIAS: [1], slot_key(BIAS, "mu"): [1]}, "which the model lacks"),
        ({BIAS: ["1"]}, "not numbers"),
        ({BIAS: [1, [2]]}, "not an array"),
        ({BIAS: [1], "global_step": 1.5}, "whole number"),
    ],
)
def test_a_mistake_in_a_dict_is_an_error(source, message):
    with pytest.raises(CheckpointError, match=message):
        plan_warm_start(source, FRESH)


def test_training_goes_on_where_tensorflow_stopped():
    folder = recorded.FOLDER / "tf_models/adam_shared_embeddings"
    theirs = open_checkpoint(folder).arrays
    names = {
        "embeddings/history_item_shared_embedding": "history_item_shared_embedding",
        KERNEL: KERNEL,
        slot_key(KERNEL, "mu"): f"training/Adam/{KERNEL}/m",
        COUNT: "global_step",
    }
    fresh = {ours: np.zeros(theirs[name].shape, "f") for ours, name in names.items()}
    step = {"global_step": np.int32(0)}
    plan = plan_warm_start(WarmStartSettings(folder, include_slots=True), fresh | step)

    assert plan.pop("global_step") == 3
    assert values(plan) == {ours: theirs[name][...].tolist() for ours, name in names.items()}
    assert source_metadata(folder) == {}


def test_rows_and_their_slots_follow_their_words(old):
    new = remap(old, VocabInfo(["c", "d", "a"], 3, 1, ["a", "b", "c"]), variable=THEIR_TABLE)
    assert (new[TABLE], new[MU]) == ([[3], [-1], [1], [4]], [[30], [-1], [10], [40]])
    assert KERNEL not in new


def test_buckets_start_afresh_if_their_number_changes(old):
    new = remap(old, VocabInfo([8, 7, 9], 2, 2, [7, 8, 9, 6], 3, backup_initializer=0))
    assert (new[TABLE], new[MU]) == ([[2], [1], [0], [0]], [[20], [10], [-1], [-1]])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["", "\r\n\r\n"])
def test_a_vocabulary_file_reads_however_it_was_saved(old, tmp_path, encoding, end):
    (tmp_path / "old.txt").write_bytes(f"a b\r\né\r\nc{end}".encode(encoding))
    new = remap(old, VocabInfo(["é", "c", "a b"], -1, 1, tmp_path / "old.txt"))
    assert new[TABLE] == [[2], [3], [1], [4]]


def test_classes_follow_their_words_along_axis_1(old):
    info = VocabInfo(["z", "new"], 2, 0, ["x", "y", "z"], axis=1)
    assert remap(old, info, {KERNEL: np.zeros((2, 2), "f")}, KERNEL) == {KERNEL: [[3, 0], [6, 0]]}


@pytest.mark.parametrize(
    ("info", "message"),
    [
        (VocabInfo(["a"], 1, 1, ["a"]), r"1 new words and 1 buckets for \[4, 1\]"),
        (VocabInfo(list("abc"), 3, 1, list("abcde")), r"5 old words for the shape \[4, 1\]"),
        (VocabInfo(["a"], 3, 1, ["a"]), "has 1 words, but `new_vocab_size` is 3"),
        (VocabInfo(list("aba"), 3, 1, ["a"]), "'a' twice, as words 1 and 3"),
        (VocabInfo("absent.txt", 3, 1, ["a"]), "Cannot read absent.txt"),
    ],
)
def test_a_vocabulary_that_does_not_fit_is_an_error(old, info, message):
    with pytest.raises((CheckpointError, ConfigError), match=message):
        remap(old, info)


@pytest.mark.parametrize("initializer", [None, jax.nn.initializers.uniform()])
def test_a_table_is_remapped_a_block_at_a_time_in_any_order(small_blocks, initializer):
    rng, reads = np.random.default_rng(0), []
    table, fresh = rng.random((100, 2), "f") + 1, rng.random((120, 2), "f")
    words = rng.permutation(150)[:120]
    source = RowReader(table.shape, table.dtype, lambda a, b: reads.append(b - a) or table[a:b])
    info = VocabInfo(words, 120, 0, range(100), backup_initializer=initializer)
    new = plan_warm_start(WarmStartSettings({TABLE: source}, None, {TABLE: info}), {TABLE: fresh})
    assert reads == []

    whole, known = new[TABLE][...], words < 100
    np.testing.assert_array_equal(whole[known], table[words[known]])
    assert np.array_equal(whole[~known], fresh[~known]) == (initializer is None)
    assert len(np.unique(whole)) == whole.size
    for rows in [
        *row_blocks(fresh),
        *(slice(*sorted(rng.integers(121, size=2))) for _ in range(9)),
    ]:
        np.testing.assert_array_equal(new[TABLE][rows], whole[rows])
    assert max(reads) == 8
