import datetime
import decimal
import math

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from estimators.data import SOLE_LABEL, Dataset, Field, as_input, from_arrays
from estimators.errors import DataError
from tests.data.reading import ID, LABEL
from tests.recorded import Sparse

NAN = float("nan")


def column(value, kind, **options):
    field = Field("x", kind, **options)
    array = from_arrays({"x": value}, None, [field]).columns[field]
    array.validate(full=True)
    return array


@pytest.mark.parametrize(
    ("value", "kind", "expected"),
    [
        (["a", "", "NA"], "string", [b"a", b"", b"NA"]),
        (np.array(["é", "b"] * 20), "string", ["é".encode(), b"b"] * 20),
        (np.array([b"\xff\x00a"] * 40), "string", [b"\xff\x00a"] * 40),
        (["a", NAN, None, 7, 2.0], "string", [b"a", None, None, b"7", b"2"]),
        (np.array([2**64 - 1], np.uint64), "string", [b"18446744073709551615"]),
        ([2**70], "string", [str(2**70).encode()]),
        ([2**53 + 1, NAN, 2**53], "integer", [2**53 + 1, None, 2**53]),
        (pd.Series([12, None, -1]), "integer", [12, None, -1]),
        (pd.Series([12, None]), "string", [b"12", None]),
        (pd.Series([2**53 + 1, None], dtype="Int64"), "integer", [2**53 + 1, None]),
        (pd.Series(["a", 1, None], dtype=object), "string", [b"a", b"1", None]),
        (pd.Series(["b", "a", None], dtype="category"), "string", [b"b", b"a", None]),
        (pl.Series(["a", "", "?"]), "string", [b"a", None, None]),
        (pl.Series([1.5, NAN]), "float", [1.5, None]),
        (pl.Series([["a"], [], None]), "string", [[b"a"], [], None]),
        (pa.chunked_array([[1], [2]], pa.int8()), "number", [1, 2]),
        (pa.array([[1], [2, 3], [4]])[1:], "integer", [[2, 3], [4]]),
        (pa.array([decimal.Decimal("2.00")]), "string", [b"2"]),
        (jnp.array([[1.5], [2.0]], jnp.bfloat16), "float", [1.5, 2.0]),
        (np.arange(8, dtype=">i4").reshape(2, 2, 2), "integer", [[0, 1, 2, 3], [4, 5, 6, 7]]),
        (np.ma.array([1, 2], mask=[0, 1]), "integer", [1, None]),
        ([[[1, 2], [3]], [[4]]], "integer", [[1, 2, 3], [4]]),
        ([["a", "b"], "c", NAN], "string", [[b"a", b"b"], [b"c"], []]),
        ([np.ones((2, 2)), np.ones((1, 2))], "float", [[1] * 4, [1] * 2]),
        ([True, False], "float", [1.0, 0.0]),
        (["1.0", " +2", "TRUE", "1e3", ""], "integer", [1, 2, 1, 1000, None]),
        ([3.0], "any", [3]),
        (["3"], "any", [b"3"]),
        ([datetime.date(2013, 1, 31)], "string", [b"2013-01-31"]),
        (np.array(["2013-01-31T05:00:10"], "M8[ns]"), "string", [b"2013-01-31 05:00:10"]),
        (pd.Series([pd.Timestamp("2013-01-31 05:00Z")]), "any", [b"2013-01-31 05:00:00+00:00"]),
        ([], "float", []),
    ],
)
def test_values_read_as_the_field_declares(value, kind, expected):
    assert column(value, kind).to_pylist() == expected


@pytest.mark.parametrize("size", [1, 100])
def test_nan_in_a_plain_array_stays_nan(size):
    assert math.isnan(column(np.full(size, NAN), "float")[0].as_py())


@pytest.mark.parametrize(("value", "expected"), [([1], pa.int64()), ([1.0], pa.float64())])
def test_number_keeps_integers_apart_from_floats(value, expected):
    assert column(value, "number").type == column(value * 100, "number").type == expected


@pytest.mark.parametrize(
    ("value", "kind", "message"),
    [
        ([1.0, 2.5], "integer", "row 1: the feature 'x' should be a whole number"),
        ([2.0**53], "string", "too large to tell one id from the next"),
        (np.array([2**24 + 2], np.float32), "integer", "too large"),
        (np.array([1, 2**63], np.uint64), "integer", "row 1: .* does not fit"),
        ([["1"], [], ["2", "x"]], "float", "row 2: .* is 'x'"),
        (["1.23457E+15"], "integer", "written in full"),
        ("abc", "string", r"pass \[value\]"),
        (np.float32(1), "float", "scalar"),
        ([{"a": 1}], "float", "cannot be read as float"),
        ([object()], "string", "should hold numbers or text"),
        ([1j], "float", "Cannot read the feature 'x'"),
        (np.zeros((1, 2**20 + 1), np.int8), "integer", "the limit is 1,048,576"),
        (Sparse(np.array([[0, 10**12]]), np.array([1]), (1, 10**13)), "integer", "spans more"),
        (Sparse(np.array([[2, 0]]), np.array([1]), (2, 1)), "integer", "outside"),
        (Sparse(np.array([[0, 0], [0, 0]]), np.array([1, 2]), (1, 1)), "integer", "twice"),
    ],
)
def test_unreadable_values_are_refused(value, kind, message):
    with pytest.raises(DataError, match=message):
        column(value, kind)


def test_text_only_refuses_numbers():
    with pytest.raises(DataError, match="should be text"):
        column([1], "string", text_only=True)


def test_sparse_input_stays_ragged_with_nulls_for_gaps():
    sparse = Sparse(np.array([[2, 0], [0, 2], [0, 0]]), np.array([7, 6, 5]), (4, 9))

    records = from_arrays({"id": sparse}, None, [ID])

    assert records.columns[ID].to_pylist() == [[5, None, 6], [], [7], []]
    assert records.sparse == {"id"}


@pytest.mark.parametrize("frame", [dict, pd.DataFrame, pl.DataFrame, pa.table])
def test_frames_and_dict_labels(frame):
    click, absent = Field("click", "float", label=True), Field("w", "float", optional=True)

    records = from_arrays(frame({"id": [4, 5]}), frame({"click": [0, 1]}), [absent, ID, click])

    assert [records.columns[f].to_pylist() for f in (absent, ID, click)] == [
        [None, None],
        [4, 5],
        [0, 1],
    ]


@pytest.mark.parametrize(
    ("features", "labels", "message"),
    [
        ({"ids": [1]}, [1], "Did you mean 'ids'"),
        ({"id": [1, 2]}, [1], "'id' has 2 and the label has 1"),
        ({"id": [1]}, None, "no labels"),
        ({"id": [1]}, {"a": [1], "b": [1]}, "takes one label"),
        (np.ones(3), [1], "should be a mapping"),
    ],
)
def test_batches_that_do_not_fit_are_refused(features, labels, message):
    with pytest.raises(DataError, match=message):
        from_arrays(features, labels, [ID, Field(SOLE_LABEL, "float", label=True)])


def _pairs():
    return [({"id": [1, 2]}, [0, 1]), ({"id": [3]}, [1])]


def _ids(pairs):
    return [block.columns[ID].to_pylist() for block in pairs.blocks([ID])]


class _Pipeline:
    """Iterable again and again, like `tf.data.Dataset`."""

    def __iter__(self):
        return iter(_pairs())


@pytest.mark.parametrize(
    "input_fn",
    [
        _pairs(),
        tuple(_pairs()),
        _pairs,
        _Pipeline(),
        lambda: iter(_pairs()),
        [{"id": [1, 2]}, {"id": [3]}],
    ],
)
def test_iterables_can_be_read_again(input_fn):
    pairs = as_input(input_fn)

    assert pairs.peek([ID]).size == 2
    assert _ids(pairs) == _ids(pairs) == [[1, 2], [3]]
    assert (pairs.single, pairs.reiterable) == (False, True)


@pytest.mark.parametrize(
    "input_fn", [_pairs()[0], {"id": [1, 2]}, lambda: _pairs()[0], pd.DataFrame({"id": [1, 2]})]
)
def test_one_batch_is_single(input_fn):
    assert as_input(input_fn).single
    assert _ids(as_input(input_fn)) == [[1, 2]]


def test_peeking_loses_nothing_of_an_iterator():
    pairs = as_input(iter(_pairs()))

    assert pairs.peek([ID]).size == pairs.peek([LABEL]).size == 2
    assert not pairs.reiterable
    assert _ids(pairs) == [[1, 2], [3]]
    with pytest.raises(DataError, match="used up"):
        _ids(pairs)


def test_errors_name_the_batch_and_row():
    with pytest.raises(DataError, match=r"^batch 1, row 1: the feature 'id'"):
        _ids(as_input([{"id": [1]}, {"id": [1, 2.5]}, {"id": [1]}]))


@pytest.mark.parametrize("input_fn", [None, 3, [], lambda: None, (np.ones(2), np.ones(2))])
def test_other_inputs_are_refused(input_fn):
    with pytest.raises(DataError):
        _ids(as_input(input_fn))


def test_a_path_is_a_dataset(tmp_path):
    assert isinstance(as_input(tmp_path / "a.csv").dataset, Dataset)
