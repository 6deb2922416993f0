"""Follows the rows of tables through a jaxpr, into calls, branches and loops."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from estimators.optimizers import jaxprs, primitives
from estimators.optimizers.primitives import NotRowWiseError, Value

_SIZES = {"new_sizes", "shape"}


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
            result = primitives.apply(eqn, inputs, formula)
            return [result._replace(terms=inputs[0].terms + inputs[1].terms)]
        inputs = self._record_statistics(inputs)
        try:
            if name == "cond":
                return self._cond(eqn, inputs)
            if name == "scan":
                return self._scan(eqn, inputs, formula)
            if name == "while":
                return self._while(eqn, inputs, formula)
            result = primitives.apply(eqn, inputs, formula)
        except NotRowWiseError as error:
            self._mark_dense(inputs, str(error))
            result = Value(formula)
        results = [
            result._replace(formula=hash((result.formula, i))) for i in range(len(eqn.outvars))
        ]
        return (
            results if name in ("reduce_sum", "dot_general") else self._record_statistics(results)
        )

    def _mark_dense(self, values: Sequence[Value], reason: str) -> None:
        for value in values:
            if value.rows:
                self.reasons.setdefault(value.rows.table, reason)

    def _cond(self, eqn: Any, inputs: list[Value]) -> list[Value]:
        which, *operands = inputs
        results = [self.run(branch, operands) for branch in eqn.params["branches"]]
        return [
            primitives.either(options, _combine([which, *options]))
            for options in zip(*results, strict=True)
        ]

    def _scan(self, eqn: Any, inputs: list[Value], formula: int) -> list[Value]:
        # JAX's versions differ in how they list the operands, but in all of them an array that is
        # scanned over, or stacked as a result, has one more axis outside the loop than inside.
        body = eqn.params["jaxpr"]
        end = _count_same_rank(eqn.invars, body.in_avals)
        size = _count_same_rank(eqn.outvars, body.out_avals)
        fixed, carry, scanned = inputs[: end - size], inputs[end - size : end], inputs[end:]
        self._mark_dense(scanned, primitives.MIXES)
        scanned = [Value(value.formula) for value in scanned]
        results = _fixed_point(lambda now: self.run(body, [*fixed, *now, *scanned]), carry)
        self._mark_dense(results[size:], primitives.MIXES)
        return _after_loop(results, formula)

    def _while(self, eqn: Any, inputs: list[Value], formula: int) -> list[Value]:
        first = eqn.params["cond_nconsts"]
        last = first + eqn.params["body_nconsts"]
        body, fixed = eqn.params["body_jaxpr"], inputs[first:last]
        carry = _fixed_point(lambda now: self.run(body, [*fixed, *now]), inputs[last:])
        goes_on = self.run(eqn.params["cond_jaxpr"], [*inputs[:first], *carry])
        self._mark_dense(goes_on, primitives.MIXES)
        return _after_loop(carry, hash((formula, _combine(goes_on))))


def _count_same_rank(outside: Sequence[Any], inside: Sequence[Any]) -> int:
    return sum(var.aval.ndim == aval.ndim for var, aval in zip(outside, inside, strict=True))


def _fixed_point(body: Callable[[list[Value]], list[Value]], carry: list[Value]) -> list[Value]:
    """Runs a loop's body until rows spread no further. Returns the carry, then other results."""
    carry = [Value(value.formula, value.rows) for value in carry]
    while True:
        results = body(carry)
        pairs = list(zip(carry, results, strict=False))
        merged = [Value(_combine(pair), primitives.shared_rows(pair)) for pair in pairs]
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
