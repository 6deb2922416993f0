"""`input_layer`, `sequence_input_layer` and `linear_model`."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from estimators.encoding.batch import BAG, DENSE, SINGLE
from estimators.encoding.numbers import normalize
from estimators.errors import ConfigError, suggest
from estimators.feature_column import _kinds as kinds
from estimators.layers.features import Inputs
from estimators.layers.lookups import Part, by_device, clip_rows, combine, pool
from estimators.layers.product import product
from estimators.tables.variables import Variable


def input_layer(features: Mapping[str, Any], feature_columns: Iterable[kinds.Column]) -> jax.Array:
    """Returns `[batch, total width]`: dense columns side by side, in order of name."""
    return input_with_product(features, feature_columns)[0]


def input_with_product(
    features: Mapping[str, Any], feature_columns: Iterable[kinds.Column]
) -> tuple[jax.Array, Callable[[jax.Array], jax.Array]]:
    """Returns `input_layer`, and the quickest function that multiplies it by a kernel."""
    inputs = Inputs.behind(features)
    terms = _Terms(inputs)
    for column in inputs.columns(feature_columns, "input_layer"):
        _refuse_sequence(column, "input_layer")
        if isinstance(column, kinds.EmbeddingColumn):
            terms.add_lookup(column, inputs.table(column), column.combiner, column.max_norm)
        else:
            terms.add_dense(_dense(inputs, column))
        terms.advance()
    x = terms.combined().astype(inputs.dtype)
    return x, lambda kernel: x @ kernel if (quick := terms.times(kernel)) is None else quick


def linear_model(
    features: Mapping[str, Any],
    feature_columns: Iterable[kinds.Column],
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
    inputs = Inputs.behind(features)
    if sparse_combiner not in kinds.COMBINERS:
        hint = suggest(sparse_combiner, kinds.COMBINERS)
        raise ConfigError(f"There is no `sparse_combiner` {sparse_combiner!r}. {hint}")
    if name in inputs.linear_names:
        raise ConfigError(f"Two linear models are named {name!r}. Give each its own `name=`.")
    inputs.linear_names.add(name)
    terms, dense, kernels = _Terms(inputs), [], []
    for column in inputs.columns(feature_columns, "linear_model"):
        _refuse_sequence(column, "linear_model")
        if column.name == "bias":
            raise ConfigError(f"A column named 'bias' would take the place of `{name}/bias`.")
        own = f"{name}/{column.name}"
        if isinstance(column, kinds.NumericColumn | kinds.EmbeddingColumn):
            dense.append(_dense(inputs, column))
            kernels.append(inputs.variable(Variable(own, (dense[-1].shape[1], units))))
        else:
            space = inputs.space(column)
            table = Variable(own, (inputs.encoder.space_sizes[space], units), space)
            combiner = "sum" if isinstance(column, kinds.IndicatorColumn) else sparse_combiner
            terms.add_lookup(column, inputs.variable(table), combiner)
    if dense:
        terms.add_dense(jnp.concatenate(dense, axis=1) @ jnp.concatenate(kernels))
    bias = inputs.variable(Variable(f"{name}/bias", (units,)))
    return (terms.combined() + bias[None]).astype(inputs.dtype)


def sequence_input_layer(
    features: Mapping[str, Any], feature_columns: Iterable[kinds.Column]
) -> tuple[jax.Array, jax.Array]:
    """Returns `[batch, steps, total width]` and the `int32[batch]` length of each sequence.

    The columns lie side by side in order of name, and must agree on each example's length.
    `steps` may exceed the longest length, so mask by the lengths.
    """
    inputs = Inputs.behind(features)
    columns = inputs.columns(feature_columns, "sequence_input_layer")
    for column in columns:
        if not kinds.is_sequence(column):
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
    outputs = [_steps(inputs, column, steps) for column in columns]
    return jnp.concatenate(outputs, axis=2).astype(inputs.dtype), jnp.asarray(lengths[0])


class _Terms:
    """Collects the parts of one call to `combine`."""

    def __init__(self, inputs: Inputs) -> None:
        self._inputs, self._offset = inputs, 0
        self._parts: list[Part] = []
        self._tables: list[jax.Array] = []

    def add_dense(self, values: jax.Array) -> None:
        self._add(DENSE, 0, values)

    def add_lookup(
        self, column: kinds.Column, table: Any, combiner: str, max_norm: float | None = None
    ) -> None:
        buffered = self._inputs.batch.rows is not None
        if buffered and max_norm is None and self._inputs.weights(column) is None:
            self._add(*self._inputs.place(column), table, kinds.COMBINERS.index(combiner))
        else:
            self.add_dense(_pooled(self._inputs, column, table, combiner, max_norm))

    def _add(self, kind: int, place: int, table: jax.Array, combiner: int = 0) -> None:
        self._parts.append(Part(kind, place, len(self._tables), self._offset, combiner))
        self._tables.append(table)

    def advance(self) -> None:
        """Puts the next part beside the last, not on top of it."""
        self._offset += self._tables[-1].shape[1]

    def times(self, kernel: jax.Array) -> jax.Array | None:
        return product(self._parts, self._tables, self._inputs.batch, kernel)

    def combined(self) -> jax.Array:
        batch = self._inputs.batch
        return combine(self._parts, self._tables, batch.singles, batch.bags)


def _dense(inputs: Inputs, column: kinds.Column) -> jax.Array:
    match column:
        case kinds.NumericColumn():
            return normalize(column, inputs.numbers(column))
        case kinds.EmbeddingColumn():
            return _pooled(inputs, column, inputs.table(column), column.combiner, column.max_norm)
        case kinds.IndicatorColumn() | kinds.BucketizedColumn():
            return _counts(inputs, column)
    raise _not_dense(column)


def _pooled(
    inputs: Inputs, column: kinds.Column, table: Any, combiner: str, max_norm: float | None
) -> jax.Array:
    batch, place = inputs.batch, inputs.place(column)
    rows = clip_rows(inputs.rows(column, table), max_norm)
    if place.kind == SINGLE:
        return rows
    combined = functools.partial(pool, combiner=combiner)
    return by_device(
        combined, batch.size, batch.bags[place.number][1], rows, inputs.weights(column)
    )


def _counts(inputs: Inputs, column: kinds.Column) -> jax.Array:
    batch, place, ids = inputs.batch, inputs.place(column), inputs.ids(column)
    width = inputs.encoder.space_sizes[inputs.space(column)]
    if place.kind != BAG:
        return jax.nn.one_hot(ids, width, dtype=jnp.float32)

    def count(size: int, examples: Any, ids: Any, weights: Any) -> jax.Array:
        places = jnp.zeros((size, width), jnp.float32).at[examples, ids]
        return places.add(1.0 if weights is None else weights, mode="drop")

    return by_device(count, batch.size, batch.bags[place.number][1], ids, inputs.weights(column))


def _steps(inputs: Inputs, column: kinds.Column, steps: int) -> jax.Array:
    def lengthened(values: Any, padding: Any) -> jax.Array:
        more = (values.shape[0], steps - values.shape[1], *values.shape[2:])
        padding = jnp.broadcast_to(jnp.asarray(padding, jnp.float32), more)
        return jnp.concatenate([values, padding], axis=1)

    if isinstance(column, kinds.NumericColumn):
        values, lengths = inputs.batch.sequences[inputs.sequence_place(column)]
        values = lengthened(values, column.default_value)
        present = jnp.arange(steps)[None, :, None] < lengths[:, None, None]
        return jnp.where(present, normalize(column, values), values)
    if isinstance(column, kinds.EmbeddingColumn):
        return lengthened(clip_rows(inputs.rows(column, inputs.table(column)), column.max_norm), 0)
    if isinstance(column, kinds.IndicatorColumn):
        return lengthened(_counts(inputs, column), 0)
    raise _not_dense(column)


def _not_dense(column: kinds.Column) -> ConfigError:
    return ConfigError(
        f"The categorical column {column.name!r} gives ids, and this layer needs vectors. Wrap it "
        "in an `embedding_column` or an `indicator_column`."
    )


def _refuse_sequence(column: kinds.Column, layer: str) -> None:
    if kinds.is_sequence(column):
        raise ConfigError(
            f"`{layer}` got the sequence column {column.name!r}. Pass it to "
            "`sequence_input_layer`, or declare it without `sequence_`."
        )
