"""`input_layer`, `sequence_input_layer` and `linear_model`."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from estimators.encoding.batch import DENSE
from estimators.encoding.column import COMBINERS, Column, DenseColumn, padding_of
from estimators.errors import ConfigError, suggest
from estimators.feature_column.dense import EmbeddingColumn, IndicatorColumn
from estimators.layers.features import Inputs, inputs_of
from estimators.layers.lookups import Term, combine
from estimators.layers.product import product
from estimators.tables.variables import Variable


def input_layer(features: Mapping[str, Any], feature_columns: Iterable[Column]) -> jax.Array:
    """Returns `[batch, total width]`: dense columns side by side, in order of name."""
    return input_with_product(features, feature_columns)[0]


def input_with_product(
    features: Mapping[str, Any], feature_columns: Iterable[Column]
) -> tuple[jax.Array, Callable[[jax.Array], jax.Array]]:
    """Returns `input_layer`, and the quickest function that multiplies it by a kernel."""
    inputs = inputs_of(features)
    terms = _Terms(inputs)
    for column in inputs.columns(feature_columns, "input_layer"):
        _refuse_sequence(column, "input_layer")
        if isinstance(column, EmbeddingColumn):
            terms.add_lookup(column, inputs.table(column), column.combiner, column.max_norm)
        else:
            terms.add_dense(column.apply(inputs))
        terms.advance()
    x = terms.combined().astype(inputs.dtype)
    return x, lambda kernel: x @ kernel if (quick := terms.times(kernel)) is None else quick


def linear_model(
    features: Mapping[str, Any],
    feature_columns: Iterable[Column],
    units: int = 1,
    sparse_combiner: str = "sum",
    *,
    name: str = "linear",
) -> jax.Array:
    """Returns `[batch, units]`: a bias plus a weighted sum of columns of any kind.

    Args:
        features: What the `model_fn` received.
        feature_columns: Each gets the variable `<name>/<column name>`, which starts at zero.
        units: The number of outputs.
        sparse_combiner: How the weights of an example's ids in one column are combined.
        name: Tells apart the variables of several linear models.
    """
    inputs = inputs_of(features)
    if sparse_combiner not in COMBINERS:
        hint = suggest(sparse_combiner, COMBINERS)
        raise ConfigError(
            f"There is no `sparse_combiner` {sparse_combiner!r}. {hint}", argument="sparse_combiner"
        )
    if name in inputs.linear_names:
        raise ConfigError(f"Two linear models are named {name!r}. Give each its own `name=`.")
    inputs.linear_names.add(name)
    terms = _Terms(inputs)
    dense = []
    kernels = []
    for column in inputs.columns(feature_columns, "linear_model"):
        _refuse_sequence(column, "linear_model")
        if column.name == "bias":
            raise ConfigError(f"A column named 'bias' would take the place of `{name}/bias`.")
        own = f"{name}/{column.name}"
        if isinstance(column, DenseColumn | EmbeddingColumn):
            dense.append(column.apply(inputs))
            kernels.append(inputs.variable(Variable(own, (dense[-1].shape[1], units))))
        else:
            space = inputs.space(column)
            table = Variable(own, (inputs.encoder.space_sizes[space], units), space)
            combiner = "sum" if isinstance(column, IndicatorColumn) else sparse_combiner
            terms.add_lookup(column, inputs.variable(table), combiner)
    if dense:
        terms.add_dense(jnp.concatenate(dense, axis=1) @ jnp.concatenate(kernels))
    bias = inputs.variable(Variable(f"{name}/bias", (units,)))
    return (terms.combined() + bias[None]).astype(inputs.dtype)


def sequence_input_layer(
    features: Mapping[str, Any], feature_columns: Iterable[Column]
) -> tuple[jax.Array, jax.Array]:
    """Returns `[batch, steps, total width]` and the `int32[batch]` length of each sequence.

    The columns lie side by side in order of name, and must agree on each example's length.
    `steps` may exceed the longest length, so mask by the lengths.
    """
    inputs = inputs_of(features)
    columns = inputs.columns(feature_columns, "sequence_input_layer")
    for column in columns:
        if not column.is_sequence:
            raise ConfigError(
                f"`sequence_input_layer` got {column.name!r}, which is no sequence. Build it on a "
                "`sequence_...` column, or pass it to `input_layer`."
            )
    places = [inputs.sequence_place(column) for column in columns]
    inputs.sequence_groups.add(tuple((c.name, p) for c, p in zip(columns, places, strict=True)))
    padded, lengths = zip(*(inputs.batch.sequences[place] for place in places), strict=True)
    steps = padded[0].shape[1]
    for values in padded[1:]:
        steps = jax.core.max_dim(steps, values.shape[1])
    outputs = [_padded(inputs, column, steps) for column in columns]
    return jnp.concatenate(outputs, axis=2).astype(inputs.dtype), jnp.asarray(lengths[0])


class _Terms:
    """Collects the terms of one call to `combine`."""

    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        self._offset = 0
        self._terms: list[Term] = []
        self._tables: list[jax.Array] = []

    def add_dense(self, values: jax.Array) -> None:
        self._add(DENSE, 0, values)

    def add_lookup(
        self, column: Column, table: Any, combiner: str, max_norm: float | None = None
    ) -> None:
        buffered = self._inputs.batch.rows is not None
        if buffered and max_norm is None and self._inputs.weights(column) is None:
            self._add(*self._inputs.place(column), table, COMBINERS.index(combiner))
        else:
            self.add_dense(self._inputs.pooled(column, table, combiner, max_norm))

    def _add(self, kind: int, place: int, table: jax.Array, combiner: int = 0) -> None:
        self._terms.append(Term(kind, place, len(self._tables), self._offset, combiner))
        self._tables.append(table)

    def advance(self) -> None:
        """Puts the next term beside the last one, instead of adding the two."""
        self._offset += self._tables[-1].shape[1]

    def times(self, kernel: jax.Array) -> jax.Array | None:
        return product(self._terms, self._tables, self._inputs.batch, kernel)

    def combined(self) -> jax.Array:
        batch = self._inputs.batch
        return combine(self._terms, self._tables, batch.singles, batch.bags)


def _padded(inputs: Inputs, column: Column, steps: int) -> jax.Array:
    """Returns a sequence column's `[batch, steps, width]`, with its padding past each end."""
    values = column.apply(inputs)
    values = jnp.pad(values, [(0, 0), (0, steps - values.shape[1]), (0, 0)])
    if not isinstance(column, DenseColumn):
        return values
    _, lengths = inputs.batch.sequences[inputs.sequence_place(column)]
    present = jnp.arange(steps)[None, :, None] < lengths[:, None, None]
    return jnp.where(present, values, jnp.asarray(padding_of(column), "float32").reshape(1, 1, -1))


def _refuse_sequence(column: Column, layer: str) -> None:
    if column.is_sequence:
        raise ConfigError(
            f"`{layer}` got the sequence column {column.name!r}. Pass it to "
            "`sequence_input_layer`, or declare it without `sequence_`."
        )
