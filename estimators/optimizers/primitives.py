"""What each JAX primitive does to the rows of a table."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from estimators.optimizers.jaxprs import ELEMENTWISE

FLAT = -1
"""The row axis of a table that was flattened to a vector."""

MIXES = "its update mixes rows"
_REDUCES = "its update needs a statistic of the whole table"


class Rows(NamedTuple):
    """Says that index `i` along `axis` depends on row `i` of `table`, and on no other row."""

    table: str
    axis: int


class Value(NamedTuple):
    """What is known of one array in a traced update.

    Attributes:
        formula: A hash of how it is computed, which leaves out the number of rows.
        rows: The table whose rows it follows, if any.
        padding: The number that it holds for a row outside the batch, if that is known.
        nonnegative: Whether it is a square or an absolute value.
        gradient_of: The variable whose gradient it may be, perhaps clipped but never scaled.
        terms: If it adds up sums over whole tables, the table and the formula of each sum.
    """

    formula: int
    rows: Rows | None = None
    padding: float | None = None
    nonnegative: bool = False
    gradient_of: str | None = None
    terms: tuple[tuple[str, int], ...] = ()


class NotRowWiseError(Exception):
    """An operation gives another result on a batch's rows than on the whole table."""


def apply(eqn: Any, inputs: Sequence[Value], formula: int) -> Value:
    """Returns what is known of a primitive's result, or raises `NotRowWiseError`."""
    name = eqn.primitive.name
    if name in ELEMENTWISE:
        return _elementwise(eqn, inputs, formula)
    if name in _MOVES:
        rows = inputs[0].rows
        moved = rows and Rows(rows.table, _moved_axis(eqn, rows.axis))
        return inputs[0]._replace(formula=formula, rows=moved, terms=())
    if not any(value.rows for value in inputs):
        # Noise, a range or a sum of ones is unrelated to any table, yet may follow one's size.
        shapes = tuple(getattr(var.aval, "shape", None) for var in (*eqn.invars, *eqn.outvars))
        return Value(hash((formula, shapes)))
    if name in _NEUTRAL:
        return _reduce(eqn, inputs[0], formula)
    if name == "dot_general" and all(
        _shape(var) == _shape(eqn.invars[0])[:1] for var in eqn.invars
    ):
        is_sum = _shape(eqn.outvars[0]) == () and all(v.rows and v.padding == 0 for v in inputs)
        if is_sum and shared_rows(inputs):
            return _statistic(inputs[0], formula)
        raise NotRowWiseError(_REDUCES)
    raise NotRowWiseError(f"its update uses `{name}`, which may mix rows")


def either(options: Sequence[Value], formula: int) -> Value:
    """Returns what is known of a value that is one of `options`."""
    padding = {value.padding for value in options}
    return Value(
        formula,
        shared_rows(options),
        padding.pop() if len(padding) == 1 else None,
        gradient_of=_any_gradient(options),
    )


def shared_rows(values: Sequence[Value]) -> Rows | None:
    """Returns the rows that `values` have in common, or raises if they are of several kinds."""
    rows = {value.rows for value in values if value.rows}
    if len(rows) > 1:
        raise NotRowWiseError(MIXES)
    return next(iter(rows), None)


def _elementwise(eqn: Any, inputs: Sequence[Value], formula: int) -> Value:
    name, rows = eqn.primitive.name, shared_rows(inputs)
    for value, var in zip(inputs, eqn.invars, strict=True):
        axis = value.rows.axis if value.rows else None
        if axis is not None and _shape(var)[axis] != _shape(eqn.outvars[0])[axis]:
            raise NotRowWiseError(MIXES)  # A table of one row, broadcast.
    if name == "select_n":
        which, *cases = inputs
        cases = cases if which.padding is None else [cases[int(which.padding)]]
        padding = either(cases, formula).padding
        return Value(formula, rows, padding, gradient_of=_any_gradient(inputs[1:]))
    return Value(
        formula,
        rows,
        _padding(eqn, inputs),
        nonnegative=name in {"abs", "square"} or eqn.params.get("y", 1) % 2 == 0,
        gradient_of=_any_gradient(inputs) if name in _KEEP_GRADIENT else None,
    )


def _padding(eqn: Any, inputs: Sequence[Value]) -> float | None:
    name, known = eqn.primitive.name, [value.padding for value in inputs]
    if name == "integer_pow":
        return 0.0 if known == [0] and eqn.params["y"] > 0 else None
    if name == "convert_element_type":
        keeps_value = np.issubdtype(eqn.params["new_dtype"], np.floating) or known[0] in (0, 1)
        return known[0] if keeps_value else None
    if name in _IN_NUMPY and None not in known:
        with np.errstate(all="ignore"):
            return float(_IN_NUMPY[name](*known))
    # Zero stays zero under a factor that all rows share. One from a slot may be infinite.
    if any(value.rows and value.padding is None for value in inputs):
        return None
    return 0.0 if (name == "mul" and 0 in known) or (name == "div" and known[0] == 0) else None


def _any_gradient(values: Sequence[Value]) -> str | None:
    return next((value.gradient_of for value in values if value.gradient_of is not None), None)


def _reduce(eqn: Any, value: Value, formula: int) -> Value:
    assert value.rows is not None
    name, axes = eqn.primitive.name, eqn.params["axes"]
    unmoved = value.padding == _NEUTRAL[name] and (name != "reduce_max" or value.nonnegative)
    if value.rows.axis != FLAT and value.rows.axis not in axes:
        axis = value.rows.axis - sum(other < value.rows.axis for other in axes)
        formula = hash((formula, *(_shape(eqn.invars[0])[other] for other in axes)))
        return Value(formula, Rows(value.rows.table, axis), value.padding if unmoved else None)
    if not unmoved:
        raise NotRowWiseError(_REDUCES)
    return _statistic(value, formula)


def _statistic(value: Value, formula: int) -> Value:
    """Returns what is known of a reduction over all rows of a table."""
    assert value.rows is not None
    return Value(hash((formula, value.rows.table)), terms=((value.rows.table, formula),))


def _shape(var: Any) -> tuple[int, ...]:
    return var.aval.shape


def _moved_axis(eqn: Any, axis: int) -> int:
    """Returns the row axis after one of `_MOVES`, which has to keep the number of rows."""
    if axis == FLAT:
        raise NotRowWiseError(MIXES)
    moved = _MOVES[eqn.primitive.name](eqn, axis)
    if moved != FLAT and _shape(eqn.outvars[0])[moved] != _shape(eqn.invars[0])[axis]:
        raise NotRowWiseError(MIXES)
    return moved


def _reshape(eqn: Any, axis: int) -> int:
    before, after = _shape(eqn.invars[0]), _shape(eqn.outvars[0])
    if axis != 0 or not after or eqn.params["dimensions"] is not None:
        raise NotRowWiseError(MIXES)
    return FLAT if len(after) == 1 and after[0] != before[0] else 0


def _squeeze(eqn: Any, axis: int) -> int:
    if axis in eqn.params["dimensions"]:
        raise NotRowWiseError(MIXES)
    return axis - sum(other < axis for other in eqn.params["dimensions"])


_MOVES: dict[str, Callable[[Any, int], int]] = {
    "broadcast_in_dim": lambda eqn, axis: eqn.params["broadcast_dimensions"][axis],
    "reshape": _reshape,
    "squeeze": _squeeze,
    "transpose": lambda eqn, axis: eqn.params["permutation"].index(axis),
}

# What the padding must hold to leave a reduction as it is. For a minimum, no number will do.
_NEUTRAL = {
    "reduce_and": 1.0,
    "reduce_max": 0.0,
    "reduce_min": np.nan,
    "reduce_or": 0.0,
    "reduce_prod": 1.0,
    "reduce_sum": 0.0,
}

# These compute what a row outside the batch holds, from what it holds in the operands.
_IN_NUMPY: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("abs", "add", "sign", "sqrt", "square", "tanh")},
    **{name: getattr(operator, name) for name in ("eq", "ge", "gt", "le", "lt", "ne")},
    **{name: getattr(operator, name) for name in ("mul", "neg", "sub")},
    **dict.fromkeys(("conj", "copy", "real", "stop_gradient"), float),
    "clamp": lambda low, x, high: np.clip(x, low, high),
    "div": np.divide,
    "is_finite": np.isfinite,
    "max": np.maximum,
    "min": np.minimum,
}
_KEEP_GRADIENT = {"add", "clamp", "convert_element_type", "copy", "max", "min", "stop_gradient"}
