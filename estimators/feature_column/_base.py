"""What all columns share."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, ClassVar, TypeVar, dataclass_transform

_C = TypeVar("_C", bound="Column")


class Column:
    """A declaration of how to turn fields into a model's input: a value that holds no arrays."""

    kind: ClassVar[str]
    """The name under which this class is stored and shown."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    @property
    def name(self) -> str:
        """TensorFlow's name for the column. It orders dense inputs and names variables."""
        return self.key  # type: ignore[attr-defined]

    def walk(self) -> Iterator["Column"]:
        """Yields the columns that this one is made from, innermost first, and then itself."""
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            for part in value if field.name == "keys" else (value,):
                if isinstance(part, Column):
                    yield from part.walk()
        yield self

    @functools.cached_property
    def _identity(self) -> tuple[Any, ...]:
        fields = dataclasses.fields(self)
        return (self.kind, *(getattr(self, field.name) for field in fields if field.compare))

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Column) and self._identity == other._identity)

    def __hash__(self) -> int:
        # Columns key many dicts, and hashing a vocabulary each time would be slow.
        return hash((self.kind, self.name))


class CategoricalColumn(Column):
    """A column that gives each example a bag of ids, from 0 to `num_buckets - 1`."""

    @property
    def num_buckets(self) -> int | None:
        """How many ids there are, or `None` until that has been learned from data or a file."""
        raise NotImplementedError

    @property
    def is_sequence(self) -> bool:
        return False


KINDS: dict[str, type[Column]] = {}


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def column(cls: type[_C]) -> type[_C]:
    """Makes a class a frozen column that can be stored."""
    KINDS[cls.kind] = dataclasses.dataclass(frozen=True, eq=False)(cls)
    return cls
