import jax
import numpy as np
import pytest

import estimators as es
from estimators import feature_column as fc
from tests import recorded
from tests.deviations import DEVIATIONS

CASES = {case["name"]: case for case in recorded.load("columns.json")["cases"]}
OURS = {
    "identity_default_value_sparse_minus_one": [[0], [3], [3], [], [3]],
    "hash_bucket_sparse_empty_string": [[], [655], []],
    "identity_too_large_indicator": es.DataError,
    "identity_negative_embedding": es.DataError,
    "numeric_default_value_absent_key": [[7.0], [7.0]],
    "hash_bucket_int_without_dtype": CASES["hash_bucket_int64"]["output"],
}


def compute(case):
    declared = recorded.build(case["columns"], fc)
    columns = es.compile_columns(declared)
    features = recorded.features(case["features"], case)
    if "column_names" in case:
        assert [column.name for column in declared] == case["column_names"]
    if case["op"] == "ids":
        return columns.ids(features)[declared[0].name]
    recorded_tables = {k: np.array(v, np.float32) for k, v in case.get("variables", {}).items()}
    tables, batch = recorded_tables or columns.init(jax.random.key(0)), columns.encode(features)
    if case["op"] == "linear_model":
        return columns.apply_linear(tables, batch, case["kwargs"].get("sparse_combiner", "sum"))
    if case["op"] == "dense_features":
        return jax.jit(columns.apply)(tables, batch)
    output, lengths = columns.apply_sequence(tables, batch)
    assert lengths.tolist() == case["sequence_length"]
    return output


@pytest.mark.parametrize("name", [name for name in CASES if name in OURS or name not in DEVIATIONS])
def test_column_gives_tensorflows_values(name, tmp_path, monkeypatch):
    case = CASES[name]
    monkeypatch.chdir(tmp_path)
    for file, text in case.get("files", {}).items():
        (tmp_path / file).write_bytes(text.encode())
    expected = OURS.get(name, case.get("output", es.EstimatorsError))

    if isinstance(expected, type):
        with pytest.raises(expected):
            compute(case)
    elif case["op"] == "ids":
        assert compute(case) == expected
    else:
        output = compute(case)
        assert output.shape == np.shape(expected)
        np.testing.assert_allclose(output, np.array(expected, np.float32), rtol=1e-5, atol=1e-6)


def test_a_hashed_column_is_crossed_by_its_ids():
    case = CASES["crossed_hashed_key"]
    features = recorded.features(case["features"], case)
    hashed = es.compile_columns([fc.categorical_column_with_hash_bucket("a", 5)]).ids(features)
    by_id = fc.crossed_column([fc.categorical_column_with_identity("a", 5), "b"], 6)

    ids = es.compile_columns([by_id]).ids(features | hashed)["a_X_b"]

    np.testing.assert_array_equal(compute(case), [np.bincount(row, minlength=6) for row in ids])


def test_a_dense_weight_of_zero_stays_with_its_value():
    table = np.arange(12.0).reshape(6, 2)
    case = CASES["weighted_dense_zero_weight"] | {"variables": {"k_weighted_by_v_embedding": table}}

    np.testing.assert_allclose(compute(case), [2 * table[2], 1.5 * table[3] + 0.5 * table[4]])


def test_the_deviations_table_lists_the_cases_that_differ():
    tested_apart = {"crossed_hashed_key", "weighted_dense_zero_weight"}

    assert DEVIATIONS.keys() & CASES.keys() == OURS.keys() | tested_apart


def test_parse_spec_is_tensorflows():
    case = recorded.load("tfrecord/expected.json")["parse"][0]

    spec = fc.make_parse_example_spec(recorded.build(case["columns"], fc))

    described = {
        key: {"type": type(feature).__name__}
        | {k: list(v) if isinstance(v, tuple) else v for k, v in feature._asdict().items()}
        for key, feature in spec.items()
    }
    assert described == case["spec"]
