"""The `features` that a `model_fn` receives."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from estimators.encoding.batch import Batch, Place
from estimators.encoding.encoder import Encoder, check_columns, check_distinct_names
from estimators.encoding.packer import places, sequence_lookups
from estimators.errors import ConfigError, suggest
from estimators.feature_column import _kinds as kinds
from estimators.tables.rows import take
from estimators.tables.variables import Variable


class UndeclaredFeatureError(ConfigError, KeyError):
    """A `model_fn` asked for a feature that no numeric column declares."""

    __str__ = ConfigError.__str__


class Features(Mapping[str, jax.Array]):
    """A read-only mapping from the key of each `numeric_column` to its un-normalized values.

    Categorical features are reached through `input_layer`, `linear_model` and
    `sequence_input_layer`. `constants` can be looked up too, but are not listed.
    """

    def __init__(self, inputs: "Inputs", constants: Mapping[str, Any] | None = None) -> None:
        self._inputs = inputs
        self._constants = {} if constants is None else constants
        self._columns = {
            column.key: column
            for column in reversed([*inputs.resolved.values()])
            if column in inputs.encoder.numbers
        }

    def __getitem__(self, key: str) -> jax.Array:
        if key in self._columns:
            column = self._columns[key]
            return self._inputs.numbers(column).reshape(self._inputs.batch.size, *column.shape)
        for others in (self._inputs.batch.extras, self._constants):
            with contextlib.suppress(KeyError):
                return jnp.asarray(others[key])
        raise UndeclaredFeatureError(
            f"`features[{key!r}]` is not declared. For numbers, add `numeric_column({key!r})` to "
            "`feature_columns`; for words and ids, pass their column to `input_layer` or "
            f"`linear_model`. {suggest(key, self)}"
        )

    def __iter__(self) -> Iterator[str]:
        return iter(sorted({*self._columns, *self._inputs.batch.extras}))

    def __len__(self) -> int:
        return sum(1 for _ in self)


class Inputs:
    """A batch with what it takes to read it: the columns, and a source of variables.

    Attributes:
        resolved: Maps each declared column to the one that the encoder knows.
        variable: Returns a variable. For a table, that is the whole of it, or the batch's row
            buffer, or a dict with the rows that have been looked up for each `Place`.
        dtype: The type that the layers return.
        sequence_groups: The places in `batch.sequences` that were used side by side.
    """

    def __init__(
        self,
        encoder: Encoder,
        resolved: Mapping[kinds.Column, Any],
        batch: Batch,
        variable: Callable[[Variable], Any],
        dtype: Any = jnp.float32,
    ) -> None:
        self.encoder, self.resolved, self.batch = encoder, resolved, batch
        self.variable, self.dtype = variable, dtype
        self.sequence_groups: set[tuple[tuple[str, int], ...]] = set()
        self.linear_names: set[str] = set()
        self._places = places(encoder, batch.layout)

    @staticmethod
    def behind(features: object) -> "Inputs":
        if not isinstance(features, Features):
            raise ConfigError(
                f"Expected the `features` that a `model_fn` receives, not a "
                f"{type(features).__name__}. Outside a `model_fn`, use `compile_columns`."
            )
        return features._inputs

    def columns(self, declared: Iterable[kinds.Column], layer: str) -> list[Any]:
        """Returns the resolved columns, in order of name."""
        declared = check_columns(declared, layer)
        if not declared:
            raise ConfigError(f"`{layer}` needs at least one column.")
        check_distinct_names(declared)
        for column in declared:
            if column not in self.resolved:
                raise ConfigError(
                    f"`{layer}` got the column {column.name!r}, which is not in `feature_columns` "
                    "with these arguments. List there every column that the model uses."
                )
        return sorted((self.resolved[column] for column in declared), key=lambda c: c.name)

    def numbers(self, column: kinds.NumericColumn) -> jax.Array:
        return jnp.asarray(self.batch.numbers)[:, self.encoder.numbers[column]]

    def place(self, column: kinds.Column) -> Place:
        return self._places[self.encoder.lookup_of[column]]

    def rows(self, column: kinds.Column, table: Any) -> jax.Array:
        """Returns the table's row for each of a column's positions, and zeros for none."""
        place = self.place(column)
        return table[place] if isinstance(table, dict) else take(table, self.batch.positions(place))

    def weights(self, column: kinds.Column) -> Any:
        return self.batch.bag_weights.get(self.encoder.lookup_of[column])

    def sequence_place(self, column: kinds.Column) -> int:
        lookups = sequence_lookups(self.encoder)
        if isinstance(column, kinds.NumericColumn):
            return len(lookups) + self.encoder.number_sequences.index(column)
        return lookups.index(self.encoder.lookup_of[column])

    def space(self, column: kinds.Column) -> int:
        return self.encoder.lookups[self.encoder.lookup_of[column]].space

    def table(self, column: kinds.EmbeddingColumn) -> Any:
        return self.variable(Variable.of_embedding(column, self.space(column)))

    def ids(self, column: kinds.Column) -> jax.Array:
        """Returns the id at each of a column's positions, and -1 for none."""
        positions = self.batch.positions(self.place(column))
        if self.batch.rows is None:
            return jnp.asarray(positions)
        distinct = self.batch.rows[self.batch.layout.span(self.space(column))]
        return jnp.where(positions < 0, -1, take(distinct, positions))
