"""The order in which `tf.contrib.learn` feeds its columns to the first layer."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Literal

import numpy as np

from estimators.checkpoint.arrays import LazyArray, failing_array, take

# contrib sorts columns by their printed form: the class, the class within it, then the key.
_KINDS = ("bucketized", "embedding", "indicator", "numeric")
_CATEGORICALS = (
    "crossed",
    "hash_bucket",
    "identity",
    "vocabulary_list",
    "vocabulary_file",
    "weighted",
)
_SUFFIX = re.compile(r"_(bucketized|(shared_)?embedding|indicator)$")


@dataclasses.dataclass(frozen=True)
class InputColumn:
    """One of the dense inputs that are concatenated for the first layer.

    Attributes:
        name: The column's name.
        kind: What it is.
        width: How many of the first kernel's rows it takes.
        categorical: For an embedding or an indicator, what it wraps: `crossed`, `hash_bucket`,
            `identity`, `vocabulary_list`, `vocabulary_file` or `weighted`.
    """

    name: str
    kind: Literal["embedding", "indicator", "bucketized", "numeric"]
    width: int
    categorical: str = "hash_bucket"


def in_our_order(name: str, kernel: LazyArray, inputs: Sequence[InputColumn]) -> LazyArray:
    """Returns contrib's first kernel, or a slot of it, with its rows in the order of `inputs`."""
    ends = np.cumsum([0, *(column.width for column in inputs)])
    if kernel.shape[:1] != (ends[-1],) or not inputs:
        problem = (
            f"{name!r} has the shape {list(kernel.shape)}, but the dense inputs are {ends[-1]} "
            "wide. Declare the columns that it was trained with."
        )
        return failing_array(kernel.shape, kernel.dtype, problem)
    theirs = sorted(range(len(inputs)), key=lambda index: _sort_key(inputs[index]))
    our_rows = np.concatenate([np.arange(ends[index], ends[index + 1]) for index in theirs])
    return take(kernel, np.argsort(our_rows), fill=kernel)


def _sort_key(column: InputColumn) -> tuple[int, int, str]:
    key = column.name if column.kind == "numeric" else _SUFFIX.sub("", column.name)
    return _KINDS.index(column.kind), _CATEGORICALS.index(column.categorical), key + "'"
