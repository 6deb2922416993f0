"""`Input`: the one form that a `Dataset` and the user's own batches both take."""

import abc
import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any

from estimators.data.batching import Cache, Position
from estimators.data.dataset import Dataset
from estimators.data.memory_batch import LabelShapes
from estimators.data.records import SOLE_LABEL, Field, Records
from estimators.data.rows import Rows

Encoded = Generator[tuple[Rows, Position | None], None, None]
"""The rows of each batch, with the position of the next one if the input has positions."""


@dataclasses.dataclass(frozen=True)
class Pass:
    """How one call goes through its input.

    Attributes:
        training: Whether to read as many epochs as the input asks for. Otherwise it is one.
        limit: The most batches to read. Input that does not say how often it is read is repeated
            up to that.
        start: As in `Dataset.batches`, like `salt`, `share`, `cache` and `blocks`.
    """

    training: bool = False
    limit: int | None = None
    start: Position = dataclasses.field(default_factory=Position)
    salt: int = 0
    share: tuple[int, int] = (0, 1)
    cache: Cache | None = None
    blocks: int = 1


class Input(abc.ABC):
    """Examples to read.

    Attributes:
        dataset: The `Dataset`, if the rows lie in files or a table. Those can be read far ahead,
            from any position and by any process. What is taken from a user's stream is gone.
        single: Whether it is one batch, given bare.
        reiterable: Whether it can be read more than once.
    """

    dataset: Dataset | None = None
    single = False
    reiterable = True

    @abc.abstractmethod
    def label_shapes(self) -> LabelShapes: ...

    @abc.abstractmethod
    def spelled(self, spelling: Mapping[str, Any]) -> "Input":
        """Returns the input with these `separators` and `na_values`, unless it has its own."""

    @abc.abstractmethod
    def peek(self, fields: Sequence[Field]) -> Records:
        """Returns the fields of the first batch, and uses nothing up."""

    @abc.abstractmethod
    def blocks(
        self, fields: Sequence[Field], limit: int | None = None
    ) -> Generator[Records, None, None]:
        """Yields the fields of every row. A stream, which may have no end, stops at `limit`."""

    @abc.abstractmethod
    def batches(
        self, fields: Sequence[Field], prepare: Callable[[Records], Rows], how: Pass
    ) -> Encoded:
        """Yields batches that `prepare` has encoded."""

    def epochs(self, how: Pass) -> int | None:
        """Returns how often that goes through the input; `None` for no end."""
        return 1

    def estimated_steps(self, how: Pass) -> float:
        """Returns about how many batches that would be; infinity if there is no telling."""
        return math.inf if how.limit is None else how.limit


class DatasetInput(Input):
    dataset: Dataset

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset

    def label_shapes(self) -> LabelShapes:
        label = self.dataset.label
        return dict.fromkeys([SOLE_LABEL] if isinstance(label, str) else label or ())

    def spelled(self, spelling: Mapping[str, Any]) -> Input:
        lacking = {
            name: own for name, own in spelling.items() if getattr(self.dataset, name) is None
        }
        return DatasetInput(self.dataset.replace(**lacking)) if lacking else self

    def peek(self, fields: Sequence[Field]) -> Records:
        with contextlib.closing(self.blocks(fields)) as blocks:
            records = next(blocks)
        size = self.dataset.batch_size
        columns = {field: array.slice(0, size) for field, array in records.columns.items()}
        return dataclasses.replace(records, columns=columns, size=min(size, records.size))

    def blocks(
        self, fields: Sequence[Field], limit: int | None = None
    ) -> Generator[Records, None, None]:
        return self.dataset.blocks(fields)

    def batches(
        self, fields: Sequence[Field], prepare: Callable[[Records], Rows], how: Pass
    ) -> Encoded:
        batches: Any = self.dataset.batches(
            fields,
            prepare,
            epochs=self.epochs(how),
            start=how.start,
            salt=how.salt,
            share=how.share,
            cache=how.cache,
            blocks=how.blocks,
            ordered=not how.training and how.limit is None,
        )
        with contextlib.closing(batches):
            yield from itertools.islice(batches, how.limit)

    def epochs(self, how: Pass) -> int | None:
        given = self.dataset.epochs
        unlimited = how.limit is None
        if not how.training:
            return None if given is None and not unlimited else 1
        return (1 if unlimited else None) if given == "auto" else given

    def estimated_steps(self, how: Pass) -> float:
        most = super().estimated_steps(how)
        epochs = self.epochs(how)
        size = self.dataset.batch_size
        if not (epochs and (rows := self.dataset.estimated_rows())):
            return most
        steps = (epochs - how.start.epoch) * math.ceil(rows / size) - how.start.row // size
        return min(most, max(steps, 0))
