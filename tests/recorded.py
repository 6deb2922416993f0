"""Reads what TensorFlow computed, from `conformance/`."""

import dataclasses
import functools
import json
from pathlib import Path

import numpy as np
import pytest

FOLDER = Path(__file__).parent / "conformance"
_DTYPES = {"string": object, "int64": np.int64, "float32": np.float32}


@functools.cache
def load(name):
    return json.loads((FOLDER / name).read_text(encoding="utf-8"))


def cases(name, section="cases"):
    """Parametrizes a test's `case` over one section of a file."""
    return pytest.mark.parametrize("case", load(name)[section], ids=lambda case: case["name"])


def build(declaration, module):
    """Calls what each `type` names in `module`, flattening the lists of shared embeddings."""
    if isinstance(declaration, list):
        built = [(item, build(item, module)) for item in declaration]
        return [
            value
            for item, result in built
            for value in (result if isinstance(item, dict) and type(result) is list else [result])
        ]
    if not isinstance(declaration, dict):
        return declaration
    arguments = {key: build(value, module) for key, value in declaration.items() if key != "type"}
    return getattr(module, declaration["type"])(**arguments)


@dataclasses.dataclass
class Sparse:
    """Stands in for `tf.SparseTensor`."""

    indices: np.ndarray
    values: np.ndarray
    dense_shape: tuple

    @classmethod
    def of(cls, rows, dtype=object):
        rows = [row if isinstance(row, list) else [row] for row in rows]
        indices = [(i, j) for i, row in enumerate(rows) for j in range(len(row))]
        values = np.array([value for row in rows for value in row], dtype)
        shape = (len(rows), max(map(len, rows)))
        return cls(np.array(indices, np.int64).reshape(-1, 2), values, shape)


def features(values, case):
    """Returns features as TensorFlow was fed them, by a case's `dtypes` and `sparse`."""
    return {
        key: (Sparse.of if key in case["sparse"] else np.array)(rows, _DTYPES[case["dtypes"][key]])
        for key, rows in values.items()
    }
