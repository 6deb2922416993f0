"""The interface of a column, which ours and those of plug-ins implement."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Protocol, dataclass_transform

import numpy as np

from estimators import registry
from estimators.data import Field, Ragged, Records
from estimators.encoding.values import MISSING, one_each
from estimators.errors import ConfigError

Learned = Mapping[str, Any]
"""What a model's columns have learned, as JSON, by `Column.learned_key`."""

COMBINERS = ("sum", "mean", "sqrtn")
"""The ways to combine the vectors of an example's ids."""


class Learner(Protocol):
    """Learns from the training data, in one pass before the first step.

    Attributes:
        fields: What it reads. A learner with no fields needs no data.
    """

    @property
    def fields(self) -> Sequence[Field]: ...

    def add(self, records: Records) -> None:
        """Takes the next block of examples. Where blocks are cut must not change the result."""

    def result(self) -> Any:
        """Returns what was learned, as JSON: lists, dicts, text and numbers."""


class ColumnInputs(Protocol):
    """A batch on the device, as `Column.apply` gets it."""

    def numbers(self, column: "DenseColumn") -> Any:
        """Returns the `float32[batch, encoded_width]` that the column's `encode` made."""

    def counts(self, column: "Column") -> Any:
        """Returns `float32[batch, num_buckets]`: how often each example has each id."""

    def embeddings(self, column: Any) -> Any:
        """Returns the combined vectors of an `embedding_column`."""

    def variable_of(self, column: Any) -> Any:
        """Returns the trained array of a column that has a `variable_shape` and `initializer`."""


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(dataclasses.field,))
class Column:
    """A declaration of how to turn fields into a model's input: a value that holds no arrays.

    Each subclass is made a frozen dataclass. Its attributes are stored with the model, so they are
    text, numbers, tuples of those, or other columns. Subclass `DenseColumn` or `CategoricalColumn`.
    """

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    learns_from_labels: ClassVar[bool] = False
    """Whether `learner` needs `Records.targets`. It then runs after all the others."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, eq=False)(cls)

    @functools.cached_property
    def kind(self) -> str:
        """The name under which the class is registered."""
        if name := registry.full_name("column", type(self)):
            return name
        raise ConfigError(
            f"The column class {type(self).__name__} cannot be stored, since it has no name. "
            "Decorate it with `@estimators.plugins.register('column', NAME)`."
        )

    @property
    def name(self) -> str:
        """Orders dense inputs and names variables. By default it is the attribute `key`."""
        return self.key  # type: ignore[attr-defined]

    @property
    def is_sequence(self) -> bool:
        return False

    @property
    def width(self) -> int:
        """The number of values that `apply` gives for an example."""
        raise NotImplementedError

    @property
    def fields(self) -> Sequence[Field]:
        """What `encode` reads. By default it is what the columns inside this one read."""
        return [field for part in self._parts().values() for field in part.fields]

    @property
    def learned_key(self) -> str | None:
        """Where the result of `learner` is stored. Columns that would learn the same share it."""
        return None

    def learner(self) -> Learner:
        """Returns a new learner. It is called only if there is a `learned_key`."""
        raise NotImplementedError

    def with_learned(self, learned: Learned) -> "Column":
        """Returns the column that encodes, with what was learned written into it.

        A model is also traced before it has learned anything. Then `learned_key` is absent, and
        any stand-in will do. By default this passes `learned` on to the columns inside this one.
        """
        parts = {name: part.with_learned(learned) for name, part in self._parts().items()}
        return dataclasses.replace(self, **parts) if parts else self

    def apply(self, inputs: ColumnInputs) -> Any:
        """Returns `float32[batch, width]` on the device. It is traced by JAX."""
        raise ConfigError(
            f"The categorical column {self.name!r} gives ids, and this layer needs vectors. Wrap "
            "it in an `embedding_column` or an `indicator_column`."
        )

    def walk(self) -> Iterator["Column"]:
        """Yields the columns that this one is made from, innermost first, and then itself."""
        for part in self._parts().values():
            yield from part.walk()
        yield self

    def _parts(self) -> dict[str, "Column"]:
        values = {name: getattr(self, name) for name in self.__dataclass_fields__}
        return {name: value for name, value in values.items() if isinstance(value, Column)}

    @functools.cached_property
    def _identity(self) -> tuple[Any, ...]:
        fields = dataclasses.fields(self)
        return (self.kind, *(getattr(self, field.name) for field in fields if field.compare))

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Column) and self._identity == other._identity)

    def __hash__(self) -> int:
        # Columns key many dicts, and hashing a vocabulary each time would be slow.
        return hash((self.kind, self.name))


class DenseColumn(Column):
    """A column that gives each example `width` numbers."""

    @property
    def encoded_width(self) -> int:
        """The number of values that `encode` gives for an example, for `apply` to work on."""
        return self.width

    def encode(self, records: Records) -> Any:
        """Returns `float32[records.size, encoded_width]`, on the host, in several threads."""
        raise NotImplementedError

    def apply(self, inputs: ColumnInputs) -> Any:
        return inputs.numbers(self)


class CategoricalColumn(Column):
    """A column that gives each example a bag of ids, from 0 to `num_buckets - 1`."""

    @property
    def num_buckets(self) -> int | None:
        """How many ids there are, or `None` until that has been learned from data or a file."""
        raise NotImplementedError

    @property
    def is_sequence(self) -> bool:
        return False

    @property
    def width(self) -> int:
        return self.num_buckets or 0

    def encode(self, records: Records) -> Any:
        """Returns ids on the host: an array with one for each example, or a `Ragged`.

        The id -1 adds nothing. Several threads call this at once.
        """
        raise NotImplementedError


class WrapperColumn(Column):
    """A column that turns the ids of another into vectors."""

    categorical_column: CategoricalColumn

    @property
    def is_sequence(self) -> bool:
        return self.categorical_column.is_sequence


def ids_of(column: Column) -> CategoricalColumn | None:
    """Returns the categorical column that a column is or wraps; `None` for a dense one."""
    if isinstance(column, WrapperColumn):
        return column.categorical_column
    return column if isinstance(column, CategoricalColumn) else None


def shape_of(column: DenseColumn) -> tuple[int, ...]:
    """Returns the shape of one example's numbers in `features`."""
    return getattr(column, "shape", None) or (column.encoded_width,)


def padding_of(column: Column) -> Any:
    """Returns what stands in the steps past the end of a sequence."""
    return getattr(column, "default_value", None) or 0.0


def read_ids(column: CategoricalColumn, records: Records) -> Ragged:
    """Returns a column's `int64` ids. A plug-in's are checked, since kernels check no bounds."""
    ids = column.encode(records)
    if registry.is_built_in(type(column)):
        return ids
    values, offsets = (ids.values, ids.offsets) if isinstance(ids, Ragged) else (ids, None)
    values = np.asarray(values)
    offsets = one_each(records.size) if offsets is None else np.array(offsets, np.int64)
    rows_fit = offsets.shape == (records.size + 1,) and offsets[0] == 0
    if not (rows_fit and values.shape == (offsets[-1],) and (np.diff(offsets) >= 0).all()):
        raise ConfigError(f"Column {column.name!r}: `encode` must give a row for each example.")
    in_range = values.dtype.kind in "iu" and ((values >= MISSING) & (values < column.width)).all()
    if values.size and not in_range:
        raise ConfigError(
            f"Column {column.name!r}: `encode` must give integers from -1 to {column.width - 1}, "
            f"but gave {values.dtype} from {values.min()} to {values.max()}."
        )
    return Ragged(values.astype(np.int64), offsets)
