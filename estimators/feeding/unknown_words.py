"""Warns when a frozen vocabulary knows far less of the data than it did in its training."""

import threading
import warnings

import numpy as np

from estimators.data import Rows, rows
from estimators.encoding.encoder import Encoder
from estimators.encoding.values import MISSING
from estimators.feature_column.composite import undecorated
from estimators.feature_column.vocabulary import LearnedListColumn

_FAR_MORE = 0.25
_ENOUGH_VALUES = 100
_ROWS_SAMPLED_IN_A_BLOCK = 256
# The first rows say little, since logs are sorted by time. But an input may have no end.
_MOST_ROWS = 1_000_000


class UnknownWords:
    """Counts the ids of unknown words in a sample of each encoded block, from any thread."""

    def __init__(self, encoder: Encoder) -> None:
        columns = enumerate(map(undecorated, encoder.streams))
        self._frozen = {
            stream: (column, column.unknown_share)
            for stream, column in columns
            if isinstance(column, LearnedListColumn) and column.unknown_share is not None
        }
        self._capacities = np.zeros(len(encoder.streams), np.int64)
        for stream, (column, _) in self._frozen.items():
            self._capacities[stream] = column.capacity
        self._present = np.zeros(len(encoder.streams), np.int64)
        self._unknown = np.zeros(len(encoder.streams), np.int64)
        self._rows = 0
        self._lock = threading.Lock()

    def see(self, encoded: Rows) -> None:
        if not self._frozen:
            return
        size, streams = encoded["counts"].shape
        stride = max(size // _ROWS_SAMPLED_IN_A_BLOCK, 1)
        sample = rows.take({k: encoded[k] for k in ("ids", "counts")}, np.arange(0, size, stride))
        ids, counts = sample["ids"].values, sample["counts"]
        stream_of = np.tile(np.arange(streams), len(counts)).repeat(counts.ravel())
        is_unknown = (ids == -1) | (ids >= self._capacities[stream_of])
        with self._lock:
            self._rows += size
            self._present += stride * np.bincount(stream_of[ids != MISSING], minlength=streams)
            self._unknown += stride * np.bincount(stream_of[is_unknown], minlength=streams)

    def report(self, *, finished: bool = False) -> None:
        """Warns once, at the end of the input or after many rows of it."""
        if not (finished or self._rows >= _MOST_ROWS):
            return
        frozen, self._frozen = self._frozen, {}
        for stream, (column, in_training) in frozen.items():
            share = self._unknown[stream] / max(self._present[stream], 1)
            if self._present[stream] >= _ENOUGH_VALUES and share >= in_training + _FAR_MORE:
                warnings.warn(
                    f"About {share:.0%} of the values of {column.key!r} are unknown to its frozen "
                    f"vocabulary, against {in_training:.0%} of those that it was learned from. "
                    "To admit new words in training, declare the column with `grow=True`.",
                    stacklevel=2,
                )
