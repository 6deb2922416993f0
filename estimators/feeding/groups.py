"""Tells a `model_fn` the groups of its batch, and pads a batch of whole groups to a fixed size."""

import numpy as np

from estimators.data import Rows, rows
from estimators.data.groups import GROUP
from estimators.encoding.batch import GROUPS
from estimators.encoding.packer import EXTRAS


def padded_size(count: int, batch_size: int) -> int:
    """Returns `batch_size`, doubled as often as it takes to hold `count` rows.

    >>> padded_size(70, 100), padded_size(250, 100)
    (100, 400)
    """
    return batch_size << ((count - 1) // batch_size).bit_length()


def with_group_numbers(encoded: Rows, size: int, first: int = 0) -> Rows:
    """Returns `size` rows, with the feature `GROUPS`.

    The padding repeats the rows in turn, so that their statistics change little under batch norm.

    Args:
        encoded: Rows that have their `GROUP`.
        size: How many rows to return.
        first: The lowest number to give a group, if other processes give lower ones.
    """
    count = rows.count(encoded)
    numbers = np.full(size, -1, np.int32)
    numbers[:count] = first + np.unique(encoded[GROUP], return_inverse=True)[1]
    padded = rows.take(encoded, np.arange(size) % count) if count < size else encoded
    return {**padded, EXTRAS + GROUPS: numbers}
