"""`Feeder`: makes a model's feeds, and keeps what one call can hand on to the next."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from estimators.data import Cache, Input, Pass, Position
from estimators.encoding.batch import Layout
from estimators.encoding.packer import Packer
from estimators.feeding.encoded_input import EncodedInput
from estimators.feeding.feed import Control, Feed
from estimators.step.steps import Steps

_MANY_ROWS = 200_000


class Feeder:
    """Keeps the last layouts, to compile less, and encoded rows, to parse less."""

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._packers: dict[tuple[bool, bool], Packer] = {}
        self._caches: dict[bool, tuple[Any, Cache]] = {}

    def for_training(
        self,
        encoded: EncodedInput,
        how: Pass,
        layout: Layout | None,
        starts: Sequence[Position] = (),
        control: Control | None = None,
    ) -> Feed:
        """Returns a feed that goes on from the `layout` of the last step."""
        packer = self._steps.packer(layout=layout)
        return Feed(encoded, self._steps, packer, self._with_cache(encoded, how), starts, control)

    def for_inference(self, encoded: EncodedInput, how: Pass) -> Feed:
        row_buffers = _repays_row_buffers(encoded.source)
        last = self._packers.get(key := (encoded.labelled, row_buffers))
        packer = self._packers[key] = self._steps.packer(row_buffers, last.layout if last else None)
        return Feed(encoded, self._steps, packer, self._with_cache(encoded, how))

    def _with_cache(self, encoded: EncodedInput, how: Pass) -> Pass:
        """Adds the cache of the dataset that was last trained on, or last evaluated on.

        A call that reads a dataset once fills no cache, unless an earlier call read it too.
        """
        if not (encoded.labelled and (dataset := encoded.given.dataset)):
            return how
        key = (dataset, encoded.fields, encoded.raw_keys)
        last_key, cache = self._caches.get(how.training, (None, None))
        if last_key != key:
            cache = Cache(dataset.cache_bytes)
            self._caches[how.training] = (key, cache)
            if not how.training or encoded.source.epochs(how) == 1:
                return how
        return dataclasses.replace(how, cache=cache)


def _repays_row_buffers(source: Input) -> bool:
    """Row buffers let the CPU kernels run, which is worth a few more compiles on a long input."""
    rows = source.dataset and source.dataset.estimated_rows()
    return jax.default_backend() == "cpu" and (rows or 0) >= _MANY_ROWS
