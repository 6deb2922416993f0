"""Reads whatever stands in the place of an `input_fn`."""

import itertools
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any

from estimators.data import arrays
from estimators.data.dataset import Dataset
from estimators.data.input import DatasetInput, Encoded, Input, Pass
from estimators.data.memory_batch import LabelShapes, from_arrays, label_shapes
from estimators.data.paths import is_paths
from estimators.data.records import Field, Records
from estimators.data.rows import Rows
from estimators.errors import DataError

_EXPECTED = "a Dataset, a pair (features, labels), features alone, or an iterable of either"


class Pairs(Input):
    """Batches that the user made, each `(features, labels)` or features alone."""

    def __init__(self, batches: Any, remake: Callable[[], Any] | None = None) -> None:
        self.single = _is_batch(batches)
        self._one_shot = not self.single and isinstance(batches, Iterator)
        self.reiterable = not self._one_shot or remake is not None
        self._batches = [batches] if self.single else batches
        self._remake = remake
        self._spelling: Mapping[str, Any] = {}
        self._used = False
        self._peeked: tuple[Any, Iterator[Any]] | None = None

    def spelled(self, spelling: Mapping[str, Any]) -> Input:
        self._spelling = spelling
        return self

    def blocks(
        self, fields: Sequence[Field], limit: int | None = None
    ) -> Generator[Records, None, None]:
        first, rest = self._peeked or self._begin()
        self._peeked = None
        for number, batch in enumerate(itertools.islice(itertools.chain([first], rest), limit)):
            yield self._read(batch, number, fields)

    def batches(
        self, fields: Sequence[Field], prepare: Callable[[Records], Rows], how: Pass
    ) -> Encoded:
        for block in self.blocks(fields, how.limit):
            yield from itertools.repeat((prepare(block), None), (self.single and how.limit) or 1)

    def peek(self, fields: Sequence[Field]) -> Records:
        self._peeked = self._peeked or self._begin()
        return self._read(self._peeked[0], 0, fields)

    def label_shapes(self) -> LabelShapes:
        self._peeked = self._peeked or self._begin()
        first = self._peeked[0]
        return label_shapes(first[1] if _is_batch(first) and not _is_features(first) else None)

    def _begin(self) -> tuple[Any, Iterator[Any]]:
        remade = self._remake() if self._one_shot and self._used and self._remake else None
        batches = iter(self._batches if remade is None else remade)
        used = self._used
        self._used = True
        for first in batches:
            return first, batches
        if used and self._one_shot:
            raise DataError(
                "The input is an iterator that has been used up. "
                "Pass a list, or a function that makes a new iterator."
            )
        raise DataError("The input holds no batches.")

    def _read(self, batch: Any, number: int, fields: Sequence[Field]) -> Records:
        if not _is_batch(batch):
            raise DataError(
                f"Batch {number} should be a pair (features, labels) or features alone, with the "
                f"features in a mapping or a frame, but is {_describe_type(batch)}."
            )
        features, labels = (batch, None) if _is_features(batch) else batch
        if self.single:
            return from_arrays(features, labels, fields, **self._spelling)
        prefix = f"batch {number}"
        try:
            where = f"{prefix}, row {{}}".format
            return from_arrays(features, labels, fields, where=where, **self._spelling)
        except DataError as error:
            if str(error).startswith(prefix):
                raise
            raise DataError(f"{prefix}: {error}") from None


def as_input(input_fn: Any) -> Input:
    """Returns the input that an argument of `train`, `evaluate` or `predict` stands for.

    Example:
        >>> as_input(lambda: ({"age": [31.0]}, [1])).single
        True
    """
    made = callable(input_fn) and not isinstance(input_fn, Iterable)
    value = input_fn() if made else input_fn
    if isinstance(value, Input):
        return value
    if isinstance(value, Dataset):
        return DatasetInput(value)
    if isinstance(value, str | os.PathLike) or (is_paths(value) and value):
        return DatasetInput(Dataset(value))
    if not _is_batch(value) and not isinstance(value, Iterable):
        raise DataError(f"The input should be {_EXPECTED}, but is {_describe_type(value)}.")
    return Pairs(value, input_fn if made else None)


def _is_features(value: Any) -> bool:
    return type(value) is dict or isinstance(value, Mapping) or arrays.is_frame(value)


def _is_batch(value: Any) -> bool:
    if _is_features(value):
        return True
    if not isinstance(value, tuple | list) or len(value) != 2 or not _is_features(value[0]):
        return False
    # A list of two mappings with the same keys is two batches, not features and dict labels.
    return (
        isinstance(value, tuple)
        or not _is_features(value[1])
        or set(arrays.as_columns(value[0])) != set(arrays.as_columns(value[1]))
    )


def _describe_type(value: Any) -> str:
    if isinstance(value, tuple) and len(value) <= 4:
        return f"a tuple of ({', '.join(type(item).__name__ for item in value)})"
    return "None" if value is None else f"a {type(value).__name__}"
