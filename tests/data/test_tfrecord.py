import gzip
import random
import struct

import numpy as np
import pytest

from estimators.data import Dataset, Field
from estimators.errors import DataError
from tests import recorded
from tests.data.reading import ID, LABEL, checked, delimited, example, feature, tfrecord
from tests.data.reading import read as read_flat

FILES = recorded.load("tfrecord/expected.json")["files"]
KINDS = {"bytes_list": "string", "float_list": "float", "int64_list": "integer", None: "float"}


@pytest.fixture
def dataset(tmp_path):
    def make(content, label=None, **arguments):
        (tmp_path / "data").write_bytes(content)
        return Dataset(tmp_path / "data", label, **arguments)

    return make


def read(data, *fields):
    """Returns lists, also where each record has one value and so the field comes flat."""
    found = read_flat(data, *fields) if len(fields) > 1 else [read_flat(data, *fields)]
    columns = [[v if isinstance(v, list) else [v] for v in column] for column in found]
    return columns[0] if len(fields) == 1 else columns


def _open(case):
    return Dataset(recorded.FOLDER / "tfrecord" / case["file"])


@pytest.mark.parametrize(
    "case", [c for c in FILES if c["examples"] and "error" not in c], ids=lambda c: c["file"]
)
def test_values_are_tensorflows(case):
    kinds = {}
    for features in case["examples"]:
        kinds |= {key: f["kind"] for key, f in features.items() if not kinds.get(key)}
    assert _open(case).keys() == sorted(kinds)
    for key, kind in kinds.items():
        rows = read(_open(case), Field(key, KINDS[kind]))
        expected = [features.get(key, {"values": []})["values"] for features in case["examples"]]
        if kind == "bytes_list":
            expected = [[bytes.fromhex(value) or None for value in row] for row in expected]
        if kind == "float_list":
            expected = [
                [None if v == "NaN" else float(np.float32(v)) for v in row] for row in expected
            ]
        assert rows == expected


@pytest.mark.parametrize("case", [c for c in FILES if "error" in c], ids=lambda c: c["file"])
def test_damage_is_refused_at_its_record(case):
    with pytest.raises(DataError, match=f"{case['file']}, record {len(case['examples']) + 1}: "):
        read(_open(case), Field("age", "float"))


def test_a_file_with_no_records_is_refused():
    with pytest.raises(DataError, match="empty"):
        read(_open({"file": "no_records.tfrecord"}), ID)


def test_feature_lists_are_flattened_by_step(dataset):
    data = dataset(tfrecord([example({"id": [7]}, {"xy": [[1.0, 2.0], [], [3.0]]}), example({})]))

    assert read(data, ID, Field("xy", "float")) == [[[7], []], [[1, 2, 3], []]]


def _entry(*parts):
    return delimited(1, delimited(1, b"".join(parts)))


KEY = delimited(1, b"id")
UNKNOWN = b"\x48\x07" + delimited(9, b"abc") + b"\x4d1234" + b"\x4912345678"
ALLOWED = {
    "unpacked": _entry(KEY, delimited(2, delimited(3, b"\x08\x01\x08\x02"))),
    "packed and not": _entry(KEY, delimited(2, delimited(3, b"\x08\x01" + delimited(1, b"\x02")))),
    "unknown fields": UNKNOWN + _entry(UNKNOWN, KEY, delimited(2, feature([1, 2]) + UNKNOWN)),
    "the value first": _entry(delimited(2, feature([1, 2])), KEY),
    "a repeated key": example({"id": [9]}) + example({"id": [1, 2]}),
    "merged messages": example({"id": [1, 2]}) + example({"x": [9]}),
    "merged lists": _entry(KEY, delimited(2, feature([1]) + feature([2]))),
    "merged values": _entry(delimited(2, feature([1])), KEY, delimited(2, feature([2]))),
    "the last kind": _entry(KEY, delimited(2, feature([9]) + feature([b"a"]) + feature([1, 2]))),
}


@pytest.mark.parametrize("way", ALLOWED)
def test_what_protocol_buffers_allow_is_read(dataset, way):
    assert read(dataset(tfrecord([example({"id": [0]}), ALLOWED[way]])), ID) == [[0], [1, 2]]


def test_an_absent_key_warns_with_the_nearest(dataset):
    with pytest.warns(UserWarning, match="no 'id'. Did you mean 'ids'"):
        assert read(dataset(tfrecord([example({"ids": [1]})])), ID) == [[]]


def test_rows_with_no_label_can_be_skipped(dataset):
    content = tfrecord([example({"id": [1], "y": [b"yes"]}), example({"id": [2]})])
    data = dataset(content, "y", label_map={"yes": 1}, skip_missing_labels=True)

    assert read(data, ID, LABEL) == [[[1]], [[1]]]


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        (tfrecord([example({"id": [1.5]})]), "another kind of list"),
        (tfrecord([b"\x0a\x7f"]), "not a valid tf.Example"),
        (checked(struct.pack("<Q", 1 << 40)), "longer than the limit"),
    ],
)
def test_bad_records_are_refused(dataset, rest, message):
    with pytest.raises(DataError, match=f"record 2: .*{message}"):
        read(dataset(tfrecord([example({"id": [1]})]) + rest), ID)


def test_a_length_that_looks_like_gzip(dataset):
    message = next(
        m for n in range(35_580, 35_615) if len(m := example({"x": [b"a" * n]})) == 0x8B1F
    )

    assert len(read(dataset(tfrecord([message])), Field("x", "string"))) == 1


def _random_features(rng):
    makers = {
        "id": lambda: rng.getrandbits(rng.randint(1, 63)) * rng.choice([1, -1]),
        "f": lambda: rng.randrange(1000) / 8,
        "s" * 200: lambda: b"<" + rng.randbytes(rng.choice([0, 7, 8, 200])) + b">",
    }
    keys = rng.sample(list(makers), rng.randint(0, 3))
    return {key: [makers[key]() for _ in range(rng.randrange(4))] for key in keys}


FIELDS = (ID, Field("f", "float"), Field("s" * 200, "string"))


def test_random_examples_read_back(dataset):
    rng = random.Random(0)
    rows = [_random_features(rng) for _ in range(3000)]

    columns = read(dataset(tfrecord(map(example, rows))), *FIELDS)

    assert columns == [[row.get(field.key, []) for row in rows] for field in FIELDS]


@pytest.mark.filterwarnings("ignore")
def test_damaged_messages_raise_only_data_errors(dataset):
    rng, refused = random.Random(1), 0
    for _ in range(600):
        message = bytearray(example(_random_features(rng), {"f": [[1.0], [2.0]]}))
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(message))
            message[at : at + rng.randint(0, 1)] = rng.choice(
                [rng.randbytes(1), b"\xff" * 9 + b"\1"]
            )
        try:
            read(dataset(tfrecord([bytes(message)])), *FIELDS)
        except DataError:
            refused += 1
    assert 300 < refused < 600


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_no_flipped_bit_changes_a_value_in_silence(dataset, pack):
    content = pack(tfrecord(example({"id": [i]}) for i in range(3)))
    rng, refused = random.Random(2), 0
    for at in range(len(content)):
        damaged = bytearray(content)
        damaged[at] ^= 1 << rng.randrange(8)
        try:
            assert read(dataset(bytes(damaged)), ID) == [[0], [1], [2]]
        except DataError:
            refused += 1
    # A gzip header has a few bytes, such as its date, that nothing depends on.
    assert refused >= len(content) - (0 if pack is bytes else 10)


def test_taxi_trips_are_the_same_in_csv_and_tfrecord(shared_data):
    fields = Field("trip_start_timestamp", "integer"), Field("company", "string")
    folder = shared_data / "chicago_taxi"
    in_csv = set(zip(*read_flat(Dataset(folder / "data.csv.gz"), *fields), strict=True))
    columns = read(Dataset(folder / "data_tfrecord-*"), *fields)
    trips = [tuple(v[0] if v else None for v in row) for row in zip(*columns, strict=True)]

    assert len(trips) == 15_000
    # One trip is in the TFRecord files alone.
    assert set(trips) - in_csv == {(1398436200, b"Taxi Affiliation Services")}
    assert b"nan" not in read_flat(Dataset(folder / "data.parquet"), fields[1])


def test_real_files(shared_data):
    folder, bag = shared_data / "tfrecord", Field("Cat_set_1", "string")
    expected = read_flat(Dataset(folder / "toy/toy.csv", separators={"Cat_set_1": " "}), bag)

    for pattern in ("toy.tfe-*", "toy.nocompress-*"):
        bags = read(Dataset(folder / "toy" / pattern), bag)
        assert [sorted(b"".join(row).upper()) for row in bags] == [
            sorted(b"".join(row)) for row in expected
        ]
    assert len(read(Dataset(folder / "penguin"), Field("species", "integer"))) == 234
    assert read(Dataset(folder / "sequence"), Field("s", "string"))[1] == [b"1", b"2"]
