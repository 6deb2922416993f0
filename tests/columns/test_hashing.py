import numpy as np
import pytest

import estimators as es
from estimators import feature_column as fc
from estimators.encoding.values import as_arrow, hash_words
from tests import recorded
from tests.deviations import DEVIATIONS

HASHING = recorded.load("hashing.json")


def value_of(case):
    return bytes.fromhex(case["hex"]) if "hex" in case else case["value"]


@pytest.mark.parametrize("section", ["strings", "bytes", "integers"])
@pytest.mark.parametrize("place", range(len(HASHING["bucket_sizes"])))
def test_hash_buckets_are_tensorflows(section, place):
    dtype = "int64" if section == "integers" else "string"
    column = fc.categorical_column_with_hash_bucket("k", HASHING["bucket_sizes"][place], dtype)
    values = [value_of(case) for case in HASHING[section]]

    ids = es.compile_columns([column]).ids({"k": values})["k"]

    assert ids == [
        [] if value in ("", b"", -1) else [case["buckets"][place]]
        for value, case in zip(values, HASHING[section], strict=True)
    ]


def test_every_bit_of_a_fingerprint_is_tensorflows():
    cases = HASHING["strings"]

    hashes, _ = hash_words(as_arrow([case["value"] for case in cases], "string"))

    assert hashes.tolist() == [int(case["fingerprint64"]) for case in cases]


@recorded.cases("hashing.json", "crosses")
def test_crosses_are_tensorflows(case):
    sparse = [key for key in case["column"]["keys"] if key in case["sparse"]]
    column = recorded.build(case["column"] | {"sparse_keys": sparse}, fc)

    ids = es.compile_columns([column]).ids(recorded.features(case["features"], case))

    expected = [[], [], []] if case["name"] in DEVIATIONS else case["ids"]
    assert ids == {case["column_name"]: expected}


def test_a_sparse_raw_key_that_tensorflow_would_hash_elsewhere_gets_a_warning():
    columns = es.compile_columns([fc.crossed_column(["a", "b"], 100)])

    with pytest.warns(UserWarning, match=r"sparse_keys=\['b'\]"):
        columns.ids({"a": ["x"], "b": recorded.Sparse.of([["y"]])})


def test_a_raw_key_of_integers_is_crossed_alike_from_text_and_from_numbers(tmp_path):
    numbers = np.random.default_rng(0).integers(-(2**63), 2**63, 50).tolist()
    numbers += [0, -(2**63), 2**63 - 1, 7]
    (tmp_path / "a.csv").write_text("n,w\n" + "".join(f"{n},x\n" for n in numbers))
    cross, words = fc.crossed_column(["n", "w"], 10**9), ["x"] * len(numbers)
    expected = es.compile_columns([cross]).ids({"n": numbers, "w": words})

    learned = es.compile_columns([cross], learn_from=es.Dataset(tmp_path / "a.csv"))

    assert learned.ids({"n": list(map(str, numbers)), "w": words}) == expected
    assert learned.ids({"n": numbers, "w": words}) == expected
    others = learned.ids({"n": ["7", "007", "A7", "-0", "0"], "w": words[:5]})["n_X_w"]
    assert len({ids[0] for ids in others}) == 5


def test_a_huge_cross_is_refused_before_it_is_made():
    columns = es.compile_columns([fc.crossed_column(["a", "b", "c"], 100)])
    many = [["x"], list(map(str, range(2000)))]

    with pytest.raises(es.DataError, match=r"row 1.*8,000,000,000 combinations"):
        columns.ids({"a": many, "b": many, "c": many})
