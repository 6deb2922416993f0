"""The compiled passes over text, against Python's own `float` and `split`."""

import random
import struct

import pyarrow as pa
import pytest

from estimators.data import Dataset, Field
from estimators.errors import DataError
from tests.data.reading import read


def decimal(rng, most):
    digits = "".join(rng.choices("0123456789", k=rng.randint(1, most)))
    point = rng.randint(0, len(digits))
    return rng.choice(["", "-"]) + rng.choice([digits, f"{digits[:point]}.{digits[point:]}"])


@pytest.mark.parametrize("most", [3, 15, 16, 25])
def test_decimals_are_rounded_as_python_rounds_them(most):
    rng = random.Random(most)
    texts = [decimal(rng, most) for _ in range(3000)]

    *numbers, blank = read(Dataset(pa.table({"x": [*texts, ""]})), Field("x", "float"))

    assert blank is None
    assert struct.pack("3000d", *numbers) == struct.pack("3000d", *map(float, texts))


@pytest.mark.parametrize("text", ["-", ".", "-.", "1.2.3", "1-2", "--1", "1/2", "1:2"])
def test_what_only_looks_like_a_decimal_is_refused(text):
    with pytest.raises(DataError, match=r"row 1.*should be a number"):
        read(Dataset(pa.table({"x": ["1.5", text, "2"]})), Field("x", "float"))


@pytest.mark.parametrize("separator", ["|", "||", "|a", "é"])
def test_lists_are_split_as_python_splits_them(separator):
    rng = random.Random(separator)
    letters = ["a", "bcdefghijklmnopqrstu", " ", "\t", "|", "é", "è"]
    texts = ["".join(rng.choices(letters, k=rng.randrange(12))) for _ in range(2000)]
    table = pa.table({"x": [None, *texts]}).slice(1)

    found = read(Dataset(table, separators={"x": separator}), Field("x", "string"))

    parts = [text.strip().split(separator) if text.strip() else [] for text in texts]
    assert found == [[part.strip().encode() or None for part in own] for own in parts]
