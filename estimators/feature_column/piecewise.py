"""A column that gives a number a trained vector, which bends at the number's quantiles.

Gorishniy et al., 2022, "On Embeddings for Numerical Features in Tabular Deep Learning".
"""

import dataclasses
from typing import Any

import numpy as np

from estimators.data import Records
from estimators.encoding.column import Column, ColumnInputs, DenseColumn, Learned, Learner
from estimators.errors import refusal
from estimators.feature_column import checks as check
from estimators.feature_column.number_learners import QuantilesLearner
from estimators.feature_column.numeric import NumericColumn
from estimators.registry import register

_BEND = 0.3
"""Many pieces move together in a step, so each counts for less than the number itself."""


@register("column", "piecewise_linear")
class PiecewiseLinearColumn(DenseColumn):
    """`knots` are the ends of the pieces, in the units of the normalized number."""

    source_column: NumericColumn
    dimension: int = 8
    num_quantiles: int = 32
    knots: tuple[float, ...] = ()

    @property
    def name(self) -> str:
        return f"{self.source_column.name}_piecewise_linear"

    @property
    def width(self) -> int:
        return self.dimension

    @property
    def encoded_width(self) -> int:
        return 2

    @property
    def variable_shape(self) -> tuple[int, int]:
        """It has a row for the number itself, one for a blank, and one for each piece."""
        return 2 + self.num_quantiles, self.dimension

    @property
    def learned_key(self) -> str:
        return f"ends of {self.num_quantiles} pieces of {self.source_column.description}"

    def learner(self) -> Learner:
        levels = np.linspace(0, 1, self.num_quantiles + 1)
        return QuantilesLearner(self.source_column, lambda x: np.unique(np.quantile(x, levels)))

    def with_learned(self, learned: Learned) -> Column:
        own = learned.get(self.learned_key) or {"boundaries": [0.0], "mean": [0.0]}
        source = self.source_column.with_learned(learned)
        source = dataclasses.replace(source, mean=source.mean or tuple(own["mean"]))
        return dataclasses.replace(self, source_column=source, knots=tuple(own["boundaries"]))

    def encode(self, records: Records) -> np.ndarray:
        """Returns each row's number, and whether it was missing."""
        source = self.source_column
        numbers, missing = source.read_with_gaps(records)
        missing = np.zeros(numbers.shape, bool) if missing is None else missing
        filled = np.where(missing, np.array(source.default_value or source.mean, "f"), numbers)
        return np.hstack([filled, missing], dtype=np.float32)

    def apply(self, inputs: ColumnInputs) -> Any:
        given = inputs.numbers(self)
        xp = given.__array_namespace__()
        x = self.source_column.normalize(given[:, :1])
        knots = np.unique(np.array(self.knots, np.float32))
        spare = (0, self.num_quantiles + 1 - len(knots))
        starts = np.pad(knots[:-1], spare)[None]
        slopes = np.pad(1 / np.diff(knots), spare)[None]
        pieces = xp.clip((x - starts) * slopes, 0, 1) * _BEND
        return xp.concat([x, given[:, 1:], pieces], axis=1) @ inputs.variable_of(self)

    @staticmethod
    def initializer(key: Any, shape: tuple[int, ...], dtype: Any) -> Any:
        """Starts as a straight line, in a direction that is the same for every number."""
        value = np.zeros(shape, dtype)
        value[0] = np.resize([1, -1], shape[1]) * np.linspace(1, 0.1, shape[1])
        return value


@register("column")
def piecewise_linear_column(
    source_column: NumericColumn, dimension: int = 8, num_quantiles: int = 32
) -> PiecewiseLinearColumn:
    """Embeds a number as a vector that changes linearly between learned quantiles.

    A network can then follow sharp changes in the number's effect. A missing number has a vector
    of its own.

    Args:
        source_column: A numeric column of one number. Its normalizer applies first.
        dimension: The length of the vector.
        num_quantiles: The most pieces.

    >>> from estimators import feature_column as fc
    >>> piecewise_linear_column(fc.numeric_column("age", normalizer_fn="robust")).name
    'age_piecewise_linear'
    """
    source = source_column
    if not isinstance(source, NumericColumn) or source.is_sequence or source.width > 1:
        raise refusal("source_column", "a `numeric_column` of one number", source)
    name = f"{source.name}_piecewise_linear"
    return PiecewiseLinearColumn(
        source,
        check.integer(name, "dimension", dimension),
        check.integer(name, "num_quantiles", num_quantiles),
    )
