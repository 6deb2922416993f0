"""The `features` that a `model_fn` receives."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from estimators.encoding.batch import BAG, Batch, Place
from estimators.encoding.column import Column, DenseColumn, shape_of
from estimators.encoding.encoder import Encoder, check_columns, check_distinct_names
from estimators.encoding.packer import places, sequence_lookups
from estimators.errors import ConfigError, suggest
from estimators.feature_column.dense import EmbeddingColumn
from estimators.layers.lookups import by_device, clip_rows, pool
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
        self.inputs = inputs
        self._constants = {} if constants is None else constants
        self._columns = {
            column.name: column
            for column in reversed([*inputs.resolved.values()])
            if column in inputs.encoder.numbers
        }

    def __getitem__(self, key: str) -> jax.Array:
        if key in self._columns:
            column = self._columns[key]
            return self.inputs.numbers(column).reshape(self.inputs.batch.size, *shape_of(column))
        for others in (self.inputs.batch.extras, self._constants):
            with contextlib.suppress(KeyError):
                return jnp.asarray(others[key])
        raise UndeclaredFeatureError(
            f"`features[{key!r}]` is not declared. For numbers, add `numeric_column({key!r})` to "
            "`feature_columns`; for words and ids, pass their column to `input_layer` or "
            f"`linear_model`. {suggest(key, self)}"
        )

    def __iter__(self) -> Iterator[str]:
        return iter(sorted({*self._columns, *self.inputs.batch.extras}))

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
        resolved: Mapping[Column, Any],
        batch: Batch,
        variable: Callable[[Variable], Any],
        dtype: Any = jnp.float32,
    ) -> None:
        self.encoder, self.resolved, self.batch = encoder, resolved, batch
        self.variable, self.dtype = variable, dtype
        self.sequence_groups: set[tuple[tuple[str, int], ...]] = set()
        self.linear_names: set[str] = set()
        self._places = places(encoder, batch.layout)

    def columns(self, declared: Iterable[Column], layer: str) -> list[Any]:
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

    def numbers(self, column: DenseColumn) -> jax.Array:
        if column.is_sequence:
            return jnp.asarray(self.batch.sequences[self.sequence_place(column)][0])
        return jnp.asarray(self.batch.numbers)[:, self.encoder.numbers[column]]

    def embeddings(self, column: EmbeddingColumn) -> jax.Array:
        return self.pooled(column, self.table(column), column.combiner, column.max_norm)

    def pooled(self, column: Column, table: Any, combiner: str, max_norm: float | None) -> Any:
        """Returns the table's rows for a column's ids. Those of a bag are combined."""
        place = self.place(column)
        rows = table[place] if isinstance(table, dict) else take(table, self.batch.positions(place))
        rows = clip_rows(rows, max_norm)
        if place.kind != BAG:
            return rows
        return self._by_example(functools.partial(pool, combiner=combiner), column, rows)

    def counts(self, column: Column) -> jax.Array:
        ids = self.ids(column)
        width = self.encoder.space_sizes[self.space(column)]
        if self.place(column).kind != BAG:
            return jax.nn.one_hot(ids, width, dtype=jnp.float32)

        def count(size: int, examples: Any, ids: Any, weights: Any) -> jax.Array:
            cells = jnp.zeros((size, width), jnp.float32).at[examples, ids]
            return cells.add(1.0 if weights is None else weights, mode="drop")

        return self._by_example(count, column, ids)

    def _by_example(self, reduce: Callable[..., Any], column: Column, values: Any) -> jax.Array:
        examples = self.batch.bags[self.place(column).number][1]
        return by_device(reduce, self.batch.size, examples, values, self.weights(column))

    def place(self, column: Column) -> Place:
        return self._places[self.encoder.lookup_of[column]]

    def weights(self, column: Column) -> Any:
        return self.batch.bag_weights.get(self.encoder.lookup_of[column])

    def sequence_place(self, column: Column) -> int:
        lookups = sequence_lookups(self.encoder)
        if isinstance(column, DenseColumn):
            return len(lookups) + self.encoder.number_sequences.index(column)
        return lookups.index(self.encoder.lookup_of[column])

    def space(self, column: Column) -> int:
        return self.encoder.lookups[self.encoder.lookup_of[column]].space

    def table(self, column: EmbeddingColumn) -> Any:
        return self.variable(Variable.of_embedding(column, self.space(column)))

    def ids(self, column: Column) -> jax.Array:
        """Returns the id at each of a column's positions, and -1 for none."""
        positions = self.batch.positions(self.place(column))
        if self.batch.rows is None:
            return jnp.asarray(positions)
        distinct = self.batch.rows[self.batch.layout.span(self.space(column))]
        return jnp.where(positions < 0, -1, take(distinct, positions))


def inputs_of(features: object) -> Inputs:
    if not isinstance(features, Features):
        raise ConfigError(
            f"Expected the `features` that a `model_fn` receives, not a "
            f"{type(features).__name__}. Outside a `model_fn`, use `compile_columns`."
        )
    return features.inputs
