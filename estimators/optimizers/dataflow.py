"""Follows the rows of tables through a jaxpr, into calls, branches and loops."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from estimators.optimizers import jaxprs

_FLAT = -1
"""The row axis of a table that was flattened to a vector."""

MIXES = "its update mixes rows"
_REDUCES = "its update needs a statistic of the whole table"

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
_MOVES = {"broadcast_in_dim", "reshape", "squeeze", "transpose"}
_SIZES = {"new_sizes", "shape"}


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


class _NotRowWiseError(Exception):
    """An operation gives another result on a batch's rows than on the whole table."""


class Dataflow:
    """Interprets jaxprs over `Value`s.

    Attributes:
        reasons: For each table that meets an operation that is not row by row, the first reason.
        statistics: The `terms` of each finished statistic, such as the sum in a global norm.
    """

    def __init__(self) -> None:
        self.reasons: dict[str, str] = {}
        self.statistics: set[tuple[tuple[str, int], ...]] = set()

    def run(self, program: Any, inputs: Sequence[Value]) -> list[Value]:
        """Returns what is known of the outputs of `program`."""
        return self._record_statistics(jaxprs.interpret(program, inputs, _constant, self._step))

    def _record_statistics(self, values: list[Value]) -> list[Value]:
        """Records the statistics among `values` as finished: no more terms are added to them."""
        self.statistics |= {value.terms for value in values if value.terms}
        return [value._replace(terms=()) if value.terms else value for value in values]

    def _step(self, eqn: Any, inputs: list[Value]) -> list[Value]:
        name = eqn.primitive.name
        formula = _formula(eqn, inputs)
        if name == "add" and not any(value.rows for value in inputs):
            result = _apply(eqn, inputs, formula)
            return [result._replace(terms=inputs[0].terms + inputs[1].terms)]
        inputs = self._record_statistics(inputs)
        try:
            if name == "cond":
                return self._cond(eqn, inputs)
            if name == "scan":
                return self._scan(eqn, inputs, formula)
            if name == "while":
                return self._while(eqn, inputs, formula)
            result = _apply(eqn, inputs, formula)
        except _NotRowWiseError as error:
            self._mark_dense(inputs, str(error))
            result = Value(formula)
        results = [
            result._replace(formula=hash((result.formula, i))) for i in range(len(eqn.outvars))
        ]
        may_be_a_term = name in ("reduce_sum", "dot_general")
        return results if may_be_a_term else self._record_statistics(results)

    def _mark_dense(self, values: Sequence[Value], reason: str) -> None:
        for value in values:
            if value.rows:
                self.reasons.setdefault(value.rows.table, reason)

    def _cond(self, eqn: Any, inputs: list[Value]) -> list[Value]:
        which, *operands = inputs
        results = [self.run(branch, operands) for branch in eqn.params["branches"]]
        return [
            _either(options, _combine([which, *options])) for options in zip(*results, strict=True)
        ]

    def _scan(self, eqn: Any, inputs: list[Value], formula: int) -> list[Value]:
        # JAX's versions differ in how they list the operands, but in all of them an array that is
        # scanned over, or stacked as a result, has one more axis outside the loop than inside.
        body = eqn.params["jaxpr"]
        end = _count_same_rank(eqn.invars, body.in_avals)
        size = _count_same_rank(eqn.outvars, body.out_avals)
        fixed, carry, scanned = inputs[: end - size], inputs[end - size : end], inputs[end:]
        self._mark_dense(scanned, MIXES)
        scanned = [Value(value.formula) for value in scanned]
        results = _fixed_point(lambda now: self.run(body, [*fixed, *now, *scanned]), carry)
        self._mark_dense(results[size:], MIXES)
        return _after_loop(results, formula)

    def _while(self, eqn: Any, inputs: list[Value], formula: int) -> list[Value]:
        first = eqn.params["cond_nconsts"]
        last = first + eqn.params["body_nconsts"]
        body, fixed = eqn.params["body_jaxpr"], inputs[first:last]
        carry = _fixed_point(lambda now: self.run(body, [*fixed, *now]), inputs[last:])
        goes_on = self.run(eqn.params["cond_jaxpr"], [*inputs[:first], *carry])
        self._mark_dense(goes_on, MIXES)
        return _after_loop(carry, hash((formula, _combine(goes_on))))


def _apply(eqn: Any, inputs: Sequence[Value], formula: int) -> Value:
    """Returns what is known of a primitive's result, or raises `_NotRowWiseError`."""
    name = eqn.primitive.name
    if name in jaxprs.ELEMENTWISE:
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
        if is_sum and (rows := _shared_rows(inputs)):
            return _statistic(rows.table, formula)
        raise _NotRowWiseError(_REDUCES)
    raise _NotRowWiseError(f"its update uses `{name}`, which may mix rows")


def _either(options: Sequence[Value], formula: int) -> Value:
    """Returns what is known of a value that is one of `options`."""
    padding = {value.padding for value in options}
    return Value(
        formula,
        _shared_rows(options),
        padding.pop() if len(padding) == 1 else None,
        gradient_of=_any_gradient(options),
    )


def _shared_rows(values: Sequence[Value]) -> Rows | None:
    """Returns the rows that `values` have in common, or raises if they are of several kinds."""
    rows = {value.rows for value in values if value.rows}
    if len(rows) > 1:
        raise _NotRowWiseError(MIXES)
    return next(iter(rows), None)


def _elementwise(eqn: Any, inputs: Sequence[Value], formula: int) -> Value:
    name, rows = eqn.primitive.name, _shared_rows(inputs)
    for value, var in zip(inputs, eqn.invars, strict=True):
        axis = value.rows.axis if value.rows else None
        if axis is not None and _shape(var)[axis] != _shape(eqn.outvars[0])[axis]:
            raise _NotRowWiseError(MIXES)  # A table of one row, broadcast.
    if name == "select_n":
        which, *cases = inputs
        cases = cases if which.padding is None else [cases[int(which.padding)]]
        padding = _either(cases, formula).padding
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
    if value.rows.axis != _FLAT and value.rows.axis not in axes:
        axis = value.rows.axis - sum(other < value.rows.axis for other in axes)
        formula = hash((formula, *(_shape(eqn.invars[0])[other] for other in axes)))
        return Value(formula, Rows(value.rows.table, axis), value.padding if unmoved else None)
    if not unmoved:
        raise _NotRowWiseError(_REDUCES)
    return _statistic(value.rows.table, formula)


def _statistic(table: str, formula: int) -> Value:
    """Returns what is known of a reduction over all rows of a table."""
    return Value(hash((formula, table)), terms=((table, formula),))


def _shape(var: Any) -> tuple[int, ...]:
    return var.aval.shape


def _moved_axis(eqn: Any, axis: int) -> int:
    """Returns the row axis after one of `_MOVES`, which has to keep the number of rows."""
    name, params = eqn.primitive.name, eqn.params
    before, after = _shape(eqn.invars[0]), _shape(eqn.outvars[0])
    if axis == _FLAT:
        raise _NotRowWiseError(MIXES)
    if name == "broadcast_in_dim":
        moved = params["broadcast_dimensions"][axis]
    elif name == "transpose":
        moved = params["permutation"].index(axis)
    elif name == "squeeze" and axis not in params["dimensions"]:
        moved = axis - sum(other < axis for other in params["dimensions"])
    elif name == "reshape" and axis == 0 and after and params["dimensions"] is None:
        moved = _FLAT if len(after) == 1 and after[0] != before[0] else 0
    else:
        raise _NotRowWiseError(MIXES)
    if moved != _FLAT and after[moved] != before[axis]:
        raise _NotRowWiseError(MIXES)
    return moved


def _count_same_rank(outside: Sequence[Any], inside: Sequence[Any]) -> int:
    return sum(var.aval.ndim == aval.ndim for var, aval in zip(outside, inside, strict=True))


def _fixed_point(body: Callable[[list[Value]], list[Value]], carry: list[Value]) -> list[Value]:
    """Runs a loop's body until rows spread no further. Returns the carry, then other results."""
    carry = [Value(value.formula, value.rows) for value in carry]
    while True:
        results = body(carry)
        pairs = list(zip(carry, results, strict=False))
        merged = [Value(_combine(pair), _shared_rows(pair)) for pair in pairs]
        if [value.rows for value in merged] == [value.rows for value in carry]:
            return merged + results[len(carry) :]
        carry = merged


def _after_loop(results: list[Value], formula: int) -> list[Value]:
    """Makes each result depend on all of them, as it may after several iterations."""
    whole = _combine(results)
    return [Value(hash((formula, whole, i)), value.rows) for i, value in enumerate(results)]


def _combine(values: Sequence[Value]) -> int:
    return hash(tuple(value.formula for value in values))


def _formula(eqn: Any, inputs: Sequence[Value]) -> int:
    settings = [
        (key, value)
        for key, value in eqn.params.items()
        if key not in _SIZES and isinstance(value, int | float | tuple | np.dtype)
    ]
    # Only a loop's body is followed: an unknown primitive's is compared as text.
    opaque = eqn.primitive.name not in {"cond", "scan", "while"}
    bodies = tuple(map(str, jaxprs.bodies(eqn))) if opaque else ()
    text = "" if eqn.primitive.name == "cond" else repr(settings)
    return hash((eqn.primitive.name, text, bodies, _combine(inputs)))


def _constant(constant: Any) -> Value:
    if jax.dtypes.issubdtype(getattr(constant, "dtype", float), jax.dtypes.prng_key):
        constant = jax.random.key_data(constant)
    array = np.asarray(constant)
    is_number = array.ndim == 0 and array.dtype.kind != "c"
    return Value(hash(array.tobytes()), padding=float(array) if is_number else None)
