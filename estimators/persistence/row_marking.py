"""Records in a `RowLog` the rows that each train step writes."""

import itertools
import math

import numpy as np

from estimators.checkpoint.row_log import RowLog
from estimators.data import Rows
from estimators.data.compiled import array_kernel
from estimators.distributed import hosts
from estimators.step.steps import Steps

# A smaller table is compared with the last export in no time.
LEAST_TABLE_BYTES = 2**20


class RowMarker:
    """Marks a batch's ids. A sparse update writes those rows, and no others.

    Attributes:
        log: Covers the large tables that get no dense updates. It is the log that was given, unless
            that is of other tables.
    """

    def __init__(self, steps: Steps, log: RowLog) -> None:
        structure = steps.structure
        encoder = steps.model.encoder
        sizes = {
            table.name: table.shape[0]
            for table in structure.tables
            # A process of a cluster sees only its own share of each batch.
            if hosts.count() == 1
            and 4 * math.prod(table.shape) >= LEAST_TABLE_BYTES
            and table.name not in steps.updates.dense
        }
        self.log = log if log.sizes == sizes else RowLog(sizes)
        trained = [name for name in sizes if name in steps.updates.trainable]
        by_stream: list[list[int]] = [[] for _ in encoder.streams]
        for name, lookup in itertools.product(trained, encoder.lookups):
            if lookup.space == structure.spaces[name]:
                by_stream[lookup.stream].append(self.log.places[name].start)
        # A stream may address several tables, such as an embedding and linear weights.
        self._passes = [np.array(own) for own in itertools.zip_longest(*by_stream, fillvalue=-1)]

    def mark(self, rows: Rows) -> None:
        period = self.log.begin_change()
        for starts in self._passes:
            _mark(self.log.periods, period, rows["ids"].values, rows["counts"], starts)


@array_kernel
def _mark(
    periods: np.ndarray, period: int, ids: np.ndarray, counts: np.ndarray, starts: np.ndarray
) -> None:
    """`starts` says where each stream's table begins in `periods`, or is -1 to skip the stream."""
    place = 0
    for row in range(counts.shape[0]):
        for stream in range(counts.shape[1]):
            start = starts[stream]
            end = place + counts[row, stream]
            while place < end:
                if start >= 0 and ids[place] >= 0:
                    periods[np.uint64(start + ids[place])] = period
                place += 1
