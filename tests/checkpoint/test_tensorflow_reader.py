import contextlib
import random
import shutil
import tracemalloc

import numpy as np
import pytest

from estimators.checkpoint import DamagedCheckpointError, open_checkpoint, translate
from estimators.checkpoint.tensorflow.encodings import read_table
from estimators.errors import CheckpointError
from tests import recorded
from tests.checkpoint import bundles

MODELS = recorded.FOLDER / "tf_models"
NAMES = sorted(folder.name for folder in MODELS.iterdir())


def contents(path):
    arrays = translate(open_checkpoint(path).arrays)
    return {name: array[...].tolist() for name, array in arrays.items()}


@pytest.mark.parametrize("name", NAMES)
def test_every_variable_is_read_exactly(name, small_blocks):
    model = recorded.load(f"tf_models/{name}/model.json")
    checkpoint = open_checkpoint(MODELS / name)

    assert checkpoint.format == "tensorflow"
    assert set(checkpoint.arrays) == {*model["variables"], *model.get("partial_variables", [])}
    step = "step/.ATTRIBUTES/VARIABLE_VALUE" if name == "object_based" else "global_step"
    assert checkpoint.step == model["variables"][step]
    for key, values in model["variables"].items():
        array, dtype = checkpoint.arrays[key], model["variable_dtypes"][key]
        if dtype == "string":
            expected = np.array([value.encode() for value in values], object)
        else:
            expected = np.array(values).astype(dtype).reshape(model["shapes"][key])
        if array.shape:
            np.testing.assert_array_equal(array[1:4], expected[1:4], strict=True)
        np.testing.assert_array_equal(array[...], expected, strict=True)


def test_the_slot_of_a_partition_has_only_its_rows():
    arrays = open_checkpoint(MODELS / "partitioned").arrays
    for key, part in recorded.load("tf_models/partitioned/model.json")["partial_variables"].items():
        rows = arrays[key][part["rows"][0] : part["rows"][-1] + 1]
        np.testing.assert_array_equal(rows, np.float32(part["values"]))
        with pytest.raises(CheckpointError, match="slot of one partition"):
            arrays[key][...]


@pytest.mark.parametrize(
    "path",
    [
        "dnn_classifier/model.ckpt-3",
        "dnn_classifier/model.ckpt-3.index",
        "dnn_classifier/model.ckpt-3.data-00000-of-00001",
        "dnn_classifier/checkpoint",
        "saved_model/variables",
        "saved_model/variables/variables",
    ],
)
def test_any_path_into_a_checkpoint_opens_it(path):
    assert contents(MODELS / path) == contents(MODELS / path.split("/")[0])


@pytest.mark.parametrize(
    "named", [f"{MODELS}/partitioned/caf\\303\\251-3", "C:\\\\runs\\\\café-3", "café-3"]
)
def test_a_moved_folder_is_read_whatever_its_checkpoint_file_says(tmp_path, named):
    for file in (MODELS / "dnn_classifier").glob("model.ckpt*"):
        shutil.copy(file, tmp_path / file.name.replace("model.ckpt", "café"))
    (tmp_path / "café-4.index").touch()
    (tmp_path / "checkpoint").write_text(f'model_checkpoint_path: "{named}"\r\n', "utf-8")
    assert open_checkpoint(tmp_path).path == tmp_path / "café-3"


def test_a_stale_checkpoint_file_falls_back_with_a_warning(tmp_path):
    for step in (9, 10):
        bundles.write(tmp_path / f"model.ckpt-{step}", {}, b"")
    (tmp_path / "checkpoint").write_text('model_checkpoint_path: "/gone/model.ckpt-11"')
    with pytest.warns(UserWarning, match="model.ckpt-11"):
        assert open_checkpoint(tmp_path).path.name == "model.ckpt-10"


def test_a_snappy_index_reads_like_a_plain_one(tmp_path):
    folder = shutil.copytree(MODELS / "partitioned", tmp_path / "model")
    index = folder / "model.ckpt-3.index"
    block = bundles.block(read_table(index.read_bytes()))
    index.write_bytes(bundles.table(bundles.snappy(block), compression=1))
    assert contents(folder) == contents(MODELS / "partitioned")


def test_rows_are_verified_and_read_without_holding_the_table(tmp_path, monkeypatch):
    monkeypatch.setattr("estimators.checkpoint.tensorflow.bundle.BLOCK_BYTES", 2**16)
    table = np.arange(2**20, dtype="f").reshape(-1, 4)
    data = table.tobytes()
    entries = {b"table": bundles.entry(table.shape, data)}
    array = open_checkpoint(bundles.write(tmp_path / "m", entries, data)).arrays["table"]
    with bounded_memory(table.nbytes // 8):
        rows = array[1000:1002]
    np.testing.assert_array_equal(rows, table[1000:1002])

    array = open_checkpoint(bundles.write(tmp_path / "m", entries, data[:-1] + b"?")).arrays[
        "table"
    ]
    with pytest.raises(DamagedCheckpointError, match="'table' does not match its checksum"):
        array[1000:1002]


def test_what_is_not_read_is_refused_by_name(tmp_path):
    prefix = bundles.write(tmp_path / "m", {b"iterator": bundles.entry((), b"x", dtype=21)}, b"x")
    with pytest.raises(CheckpointError, match=r"'iterator'.* type 21"):
        contents(prefix)
    with pytest.raises(CheckpointError, match="big-endian"):
        contents(bundles.write(prefix, {}, b"", header=b"\x08\x01\x10\x01"))


@contextlib.contextmanager
def bounded_memory(limit):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()


def mutate(data, rng):
    at = rng.randrange(len(data))
    extreme = bundles.varint(rng.choice([0, -1, 2**31, 2**40, 2**62]))
    middle = rng.choice([bytes([data[at] ^ 1 << rng.randrange(8)]), rng.randbytes(2), extreme, b""])
    return data[:at] + middle + (data[at + 1 :] if rng.random() < 0.9 else b"")


@pytest.mark.parametrize("name", ["partitioned", "object_based"])
def test_damage_to_any_file_is_an_error_or_changes_nothing(tmp_path, name):
    folder, rng = shutil.copytree(MODELS / name, tmp_path / name), random.Random(0)
    expected, refused = contents(folder), 0
    for file in sorted(folder.glob("*ckpt*")):
        sound = file.read_bytes()
        for _ in range(60):
            file.write_bytes(mutate(sound, rng))
            try:
                assert contents(folder) == expected
            except DamagedCheckpointError:
                refused += 1
        file.write_bytes(sound)
    assert refused > 60


@pytest.mark.filterwarnings("ignore:.*keeps its name")
@pytest.mark.parametrize("name", ["partitioned", "object_based"])
def test_any_index_with_valid_checksums_gives_arrays_or_our_error(tmp_path, name):
    folder, rng = shutil.copytree(MODELS / name, tmp_path / name), random.Random(0)
    (index,) = folder.glob("*.index")
    entries, refused = read_table(index.read_bytes()), 0
    contents(folder), bundles.snappy(b"")
    for _ in range(100):
        key = rng.choice(list(entries))
        for content in (
            bundles.table(bundles.block({**entries, key: mutate(entries[key], rng)})),
            bundles.table(mutate(bundles.block(entries), rng)),
            bundles.table(mutate(bundles.snappy(bundles.block(entries)), rng), compression=1),
        ):
            index.write_bytes(content)
            with bounded_memory(2**22):
                try:
                    contents(folder)
                except CheckpointError:
                    refused += 1
    assert refused > 150


@pytest.mark.parametrize("shape", [(2**40,), (2**62, 0, 2**62), (-1,), (1,) * 99])
@pytest.mark.parametrize("dtype", [1, 7])
def test_an_impossible_shape_is_damage(tmp_path, shape, dtype):
    entries = {b"x": bundles.entry(shape, bytes(4), dtype=dtype)}
    with pytest.raises(DamagedCheckpointError, match="'x' is impossible"):
        contents(bundles.write(tmp_path / "m", entries, bytes(4)))
