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
        self._variables = variables

    def __call__(self, encoded: Rows) -> Predictions:
        forking.check_not_forked()
        found = dict(self._run(encoded))
        return self.graphs.head.decode_predictions(found) if self.graphs.head else found

    def compile(self, largest: int) -> None:
        """Compiles for up to `largest` examples whose lists are about as long as in training."""
        counts = range(1, largest + 1) if self.graphs.independent else [1]
        for size in sorted(set(map(self._padded_size, counts))):
            blank = rows.take(self.encoder.blank(), np.zeros(size, np.int64))
            for graph in range(len(self.graphs.exported)):
                jax.block_until_ready(self._apply(graph, self._pack(blank, graph)))

    def _apply(self, graph: int, batch: Batch) -> Any:
        # The arrays are looked up each time, since a delta replaces them.
        variables = {name: self._variables[name] for name in self.graphs.variables}
        return self.graphs.calls[graph](variables, operands(batch))

    def _padded_size(self, count: int) -> int:
        if not self.graphs.independent:
            return self._shapes.fixed_size or count
        large = max(256, 1 << (count - 1).bit_length())
        return self._shapes.fixed_size or next((n for n in _SMALL_SIZES if n >= count), large)

    def _run(self, encoded: Rows) -> Predictions:
        count = rows.count(encoded)
        size = self._padded_size(count)
        may_cut = count > 1 and self.graphs.independent
        if count > size or (may_cut and self._is_too_long(encoded, size)):
            step = size if count > size else -(-count // 2)
            parts = (rows.take(encoded, slice(i, i + step)) for i in range(0, count, step))
            return dict(rows.concatenate([self._run(part) for part in parts]))
        if size == count:
            return self._call(encoded, count)
        found = self._call(rows.take(encoded, np.arange(size).clip(max=count - 1)), count)
        if not self.graphs.independent:
            self._check_padding_is_harmless(encoded, size, found)
        return found

    def _check_padding_is_harmless(self, encoded: Rows, size: int, found: Predictions) -> None:
        """A graph of one fixed size must be padded, so this tries other padding as well."""
        count, blank = rows.count(encoded), self.encoder.blank()
        padding = rows.take(blank, np.zeros(size - count, np.int64))
        other = self._call(rows.concatenate([{k: encoded[k] for k in blank}, padding]), count)
        if not all(np.array_equal(found[key], other[key], equal_nan=True) for key in found):
            raise DataError(
                f"This model looks across the examples of a batch, and its `model_fn` could be "
                f"exported only for batches of {size}, but this one has {count}. Send {size} at a "
                "time, or export a `model_fn` that does not use the batch size as a Python number."
            )

    def _call(self, encoded: Rows, count: int) -> Predictions:
        """Returns the predictions for the first `count` rows of one batch."""
        graph, batch = 0, self._pack(encoded, 0)
        if batch.layout.bags != tuple(self._shapes.bags[0]):
            graph, batch = -1, self._pack(encoded, -1)
        self._check(batch)
        results = self._apply(graph, batch)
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
