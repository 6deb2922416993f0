import re

import numpy as np
import pyarrow as pa
import pytest

from estimators.checkpoint import InputColumn, open_checkpoint, slot_key, split_key, translate
from estimators.errors import CheckpointError
from tests import recorded

MODELS = recorded.FOLDER / "tf_models"
CONTRIB_INPUTS = [
    InputColumn("age", "numeric", 1),
    InputColumn("city_indicator", "indicator", 3),
    InputColumn("tags_embedding", "embedding", 2),
    InputColumn("user_embedding", "embedding", 3),
]
OURS = re.compile(
    r"embeddings/\w+_embedding|linear/\w+|global_step|dnn/(hiddenlayer_\d|logits)/(kernel|bias)"
    r"|dnn/hiddenlayer_\d/batchnorm_\d/(scale|bias|mean|var)"
)
SETTING = re.compile(r"training/\w+/\w+|dnn/\w+_head/dnn/learning_rate")
SLOTS = [set(), {"sum_of_squares"}, {"mu", "nu"}, {"accumulator", "linear"}]


def check_names(theirs, ours):
    variables = {key for key in ours if not split_key(key)[1] and not SETTING.fullmatch(key)}
    assert [name for name in variables if not OURS.fullmatch(name)] == []
    slots = [split_key(key) for key in ours if all(split_key(key))]
    for variable, slot in slots:
        assert ours[slot_key(variable, slot)].shape == ours[variable].shape
        assert {name for owner, name in slots if owner == variable} in SLOTS
    assert len(ours) == len([name for name in theirs if not re.search("/t_[12]/", name)])


@recorded.cases("training.json")
def test_every_name_of_a_training_run_has_one_of_ours(case):
    theirs = {name: np.array(value) for name, value in case["final_variables"].items()}
    check_names(theirs, translate(theirs, CONTRIB_INPUTS))


@pytest.mark.parametrize(
    "name", sorted({path.name for path in MODELS.iterdir()} - {"object_based"})
)
def test_every_name_of_a_checkpoint_has_one_of_ours(name):
    theirs = open_checkpoint(MODELS / name).arrays
    check_names(theirs, translate(theirs, CONTRIB_INPUTS))


@pytest.mark.parametrize(
    ("name", "ours", "slots"),
    [
        ("baseline/bias", None, {"{}/Ftrl": "accumulator", "{}/Ftrl_1": "linear"}),
        ("dnn/logits/bias", None, {"{}/t_0/Adam": "mu", "{}/t_0/Adam_1": "nu"}),
        ("dnn/logits/bias", None, {"{}/RMSProp": "nu", "{}/RMSProp_1": "trace"}),
        ("x", None, {"{}/RMSProp": "nu", "{}/RMSProp_1": "mu", "{}/RMSProp_2": "trace"}),
        ("x", None, {"training/RMSprop/{}/rms": "nu", "training/RMSprop/{}/momentum": "trace"}),
        ("x", None, {"training/Adam/{}/m": "mu", "training/Adam/{}/v": "nu"}),
        ("linear/x/weight", "linear/x", {"OptimizeLoss/{}/Momentum": "trace"}),
        ("linear/bias_weight", "linear/bias", {"{}/part_0/Adagrad": "sum_of_squares"}),
        ("linear/linear_model/Adam/weights", "linear/Adam", {}),
        ("linear/linear_model/c_embedding/embedding_weights", "embeddings/c_embedding", {}),
        ("a_b_shared_embedding", "embeddings/a_b_shared_embedding", {}),
        ("dnn/hiddenlayer_1/batchnorm_1/gamma", "dnn/hiddenlayer_1/batchnorm_1/scale", {}),
        ("dnn/hiddenlayer_1/batchnorm_1/moving_variance", "dnn/hiddenlayer_1/batchnorm_1/var", {}),
    ],
)
def test_each_array_gets_its_own_name(name, ours, slots):
    names = {name: ours or name} | {k.format(name): slot_key(ours or name, slots[k]) for k in slots}
    translated = translate({theirs: np.array(theirs) for theirs in names})
    assert {str(array): key for key, array in translated.items()} == names
    assert translate(translated) == translated


def test_object_based_names_lose_their_suffix_and_keep_their_slots():
    values = recorded.load("tf_models/object_based/model.json")["variables"]
    ours = translate(open_checkpoint(MODELS / "object_based").arrays)
    assert len(ours) == len(values)
    for key, name in {
        "model/table": "model/table",
        slot_key("model/table", "nu"): "model/table/.OPTIMIZER_SLOT/optimizer/v",
        slot_key(None, "count"): "optimizer/iter",
        slot_key(None, "LossScale/scale"): "optimizer/loss_scale/current_loss_scale",
        slot_key(None, "LossScale/finite_steps"): "optimizer/loss_scale/good_steps",
    }.items():
        expected = np.float32(values[f"{name}/.ATTRIBUTES/VARIABLE_VALUE"])
        np.testing.assert_array_equal(ours[key][...], expected)


def test_the_slots_of_partitions_are_joined():
    partial = recorded.load("tf_models/partitioned/model.json")["partial_variables"]
    ours = translate(open_checkpoint(MODELS / "partitioned").arrays)
    rows = [row for name in sorted(partial) if "user" in name for row in partial[name]["values"]]
    slot = ours[slot_key("embeddings/user_embedding", "sum_of_squares")]
    np.testing.assert_array_equal(slot[...], np.float32(rows))


def test_the_first_kernel_of_contrib_and_its_slot_take_our_order():
    theirs = open_checkpoint(MODELS / "contrib_dnn_classifier").arrays
    ours, order = translate(theirs, CONTRIB_INPUTS), [8, 5, 6, 7, 0, 1, 2, 3, 4]
    kernel, weights = "dnn/hiddenlayer_0/kernel", "dnn/hiddenlayer_0/weights"
    slot = theirs[f"{weights}/hiddenlayer_0/weights/part_0/Adagrad"]

    np.testing.assert_array_equal(ours[kernel][...], theirs[weights][...][order])
    np.testing.assert_array_equal(ours[slot_key(kernel, "sum_of_squares")][...], slot[...][order])
    assert ours["dnn/logits/kernel"] is theirs["dnn/logits/weights"]
    with pytest.raises(CheckpointError, match=r"\[9, 5\], but the dense inputs are 8 wide"):
        translate(theirs, CONTRIB_INPUTS[1:])[kernel][...]


def test_contrib_orders_by_kind_then_by_what_is_wrapped_then_by_key():
    inputs = [
        InputColumn("a_embedding", "embedding", 1, "vocabulary_list"),
        InputColumn("b2_embedding", "embedding", 1),
        InputColumn("b_embedding", "embedding", 1),
        InputColumn("z_bucketized", "bucketized", 1),
    ]
    ours = translate({"dnn/logits/weights": np.arange(4)}, inputs)
    assert ours["dnn/logits/kernel"][...].tolist() == [3, 2, 1, 0]


def first_taxi_examples(shared_data, count):
    """Parses the records, in each of which a feature has one float or one small integer."""
    from estimators.checkpoint.tensorflow.encodings import varint

    def fields(data):
        position = 0
        while position < len(data):
            tag = data[position]
            size, position = varint(data, position + 1)
            yield tag >> 3, data[position : position + size]
            position += size

    (file,) = (shared_data / "chicago_taxi/transformed_eval").iterdir()
    with pa.input_stream(file) as stream:
        for _ in range(count):
            record = stream.read(int.from_bytes(stream.read(12)[:8], "little") + 4)[:-4]
            example = {}
            for _, entry in fields(dict(fields(record))[1]):
                key, feature = dict(fields(entry))[1].decode(), dict(fields(entry))[2]
                ((kind, values),) = fields(feature)
                packed = dict(fields(values))[1]
                example[key] = np.frombuffer(packed, "f")[0] if kind == 2 else varint(packed, 0)[0]
            yield example


@pytest.mark.parametrize(
    ("year", "step", "logits"),
    [
        (2019, 10000, [-2.257847, -2.281757, -2.168516]),
        (2022, 1000, [-1.494842, -1.643332, -1.561638]),
    ],
)
def test_the_taxi_checkpoints_give_tensorflows_logits(shared_data, year, step, logits):
    checkpoint = open_checkpoint(shared_data / f"chicago_taxi/model_{year}")
    ours = {name: array[...] for name, array in translate(checkpoint.arrays).items()}
    check_names(checkpoint.arrays, ours)
    assert checkpoint.step == step

    for example, logit in zip(first_taxi_examples(shared_data, 3), logits, strict=True):
        x = np.array([example[key] for key in ("fare_xf", "trip_miles_xf", "trip_seconds_xf")])
        for layer in (f"dnn/hiddenlayer_{index}" for index in range(4)):
            x = np.maximum(x @ ours[f"{layer}/kernel"] + ours[f"{layer}/bias"], 0)
        total = x @ ours["dnn/logits/kernel"] + ours["dnn/logits/bias"] + ours["linear/bias"]
        for key, value in example.items():
            if (table := ours.get(f"linear/{key}")) is not None:
                total += table[value if value < len(table) else 0]
        assert total[0] == pytest.approx(logit, abs=1e-5)
