"""Runs exported graphs on encoded rows, at a few padded sizes."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from estimators import forking
from estimators.data import Ragged, Rows, rows
from estimators.encoding.batch import Batch
from estimators.encoding.encoder import Encoder
from estimators.encoding.packer import Packer, check_equal_lengths
from estimators.errors import DataError
from estimators.export.graphs import Graphs, operands
from estimators.inference import Predictions

_SMALL_SIZES = (1, 4, 16, 64)
_MOST_PLACES = 1 << 20


class Predictor:
    """Runs an export's graphs. It keeps no capacity, so a long example slows only its own call."""

    def __init__(self, encoder: Encoder, graphs: Graphs, variables: Mapping[str, Any]) -> None:
        self.encoder, self.graphs, self._shapes = encoder, graphs, graphs.shapes
        self._variables = {name: variables[name] for name in graphs.variables}
        self._calls = [jax.jit(graph.call) for graph in graphs.exported]

    def __call__(self, encoded: Rows) -> Predictions:
        forking.check_not_forked()
        found = dict(self._run(encoded))
        return self.graphs.head.decode_predictions(found) if self.graphs.head else found

    def compile(self, largest: int) -> None:
        """Compiles for up to `largest` examples whose lists are about as long as in training."""
        for size in sorted({self._padded_size(count) for count in range(1, largest + 1)}):
            blank = rows.take(self.encoder.blank(), np.zeros(size, np.int64))
            for graph, call in enumerate(self._calls):
                jax.block_until_ready(call(self._variables, operands(self._pack(blank, graph))))

    def _padded_size(self, count: int) -> int:
        large = max(256, 1 << (count - 1).bit_length())
        return self._shapes.fixed_size or next((n for n in _SMALL_SIZES if n >= count), large)

    def _run(self, encoded: Rows) -> Predictions:
        count = rows.count(encoded)
        size = self._padded_size(count)
        if count > size or (count > 1 and self._is_too_long(encoded, size)):
            step = size if count > size else -(-count // 2)
            parts = (rows.take(encoded, slice(i, i + step)) for i in range(0, count, step))
            return dict(rows.concatenate([self._run(part) for part in parts]))
        if size > count:
            encoded = rows.take(encoded, np.arange(size).clip(max=count - 1))
        graph, batch = 0, self._pack(encoded, 0)
        if batch.layout.bags != tuple(self._shapes.bags[0]):
            graph, batch = -1, self._pack(encoded, -1)
        self._check(batch)
        results = self._calls[graph](self._variables, operands(batch))
        return {k: np.asarray(v)[:count] for k, v in zip(self.graphs.keys, results, strict=True)}

    def _is_too_long(self, encoded: Rows, size: int) -> bool:
        """Whether padding every example to the longest one would take too much memory."""
        lists = (own for own in encoded.values() if isinstance(own, Ragged))
        return size * max(int(own.lengths.max()) for own in lists) > _MOST_PLACES

    def _pack(self, encoded: Rows, graph: int) -> Batch:
        layout = self._shapes.layout(graph, rows.count(encoded))
        return Packer(self.encoder, deduplicate=False, layout=layout)(encoded)

    def _check(self, batch: Batch) -> None:
        check_equal_lengths(batch, self.graphs.sequence_groups)
        names = {place: name for group in self.graphs.sequence_groups for name, place in group}
        for place, most in enumerate(self._shapes.steps if self._shapes.fixed_steps else ()):
            if batch.layout.steps[place] > most:
                raise DataError(
                    f"The sequence {names.get(place, place)!r} has more than {most} steps, and the "
                    "`model_fn` works only at a fixed length. Shorten the sequence."
                )
