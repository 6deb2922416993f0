"""Walks over jaxprs, the programs that JAX traces, in a way that suits every supported JAX."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

ELEMENTWISE = {
    *("abs", "add", "add_any", "and", "atan", "atan2", "cbrt", "ceil", "clamp", "conj", "copy"),
    *("convert_element_type", "cos", "div", "eq", "erf", "erf_inv", "exp", "exp2", "expm1", "ge"),
    *("floor", "gt", "integer_pow", "is_finite", "le", "log", "log1p", "logistic", "lt", "max"),
    *("min", "mul", "ne", "neg", "nextafter", "not", "or", "pow", "real", "reduce_precision"),
    *("rem", "round", "rsqrt", "select_n", "shift_left", "shift_right_logical", "sign", "sin"),
    *("sqrt", "square", "stop_gradient", "sub", "tan", "tanh", "xor"),
}
CALLS = {"checkpoint", "closed_call", "custom_jvp_call", "custom_vjp_call", "jit", "remat2"}


def interpret(
    program: Any,
    inputs: Sequence[Any],
    constant: Callable[[Any], Any],
    apply: Callable[[Any, list[Any]], Sequence[Any]],
    consts: Sequence[Any] | None = None,
) -> list[Any]:
    """Runs a jaxpr, and the functions that it calls, on values of the caller's own kind.

    Args:
        constant: Turns a literal, or an array that the program closes over, into such a value.
        apply: Returns the results of an equation, given the values of its operands.
        consts: Values to use for the arrays that the outermost program closes over.
    """
    jaxpr = getattr(program, "jaxpr", program)
    if consts is None:
        consts = [constant(array) for array in getattr(program, "consts", ())]
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *inputs], strict=True))

    def read(variables: Sequence[Any]) -> list[Any]:
        return [constant(v.val) if hasattr(v, "val") else known[v] for v in variables]

    for eqn in jaxpr.eqns:
        if eqn.primitive.name in CALLS:
            results: Any = interpret(bodies(eqn)[0], read(eqn.invars), constant, apply)
        else:
            results = apply(eqn, read(eqn.invars))
        known.update(zip(eqn.outvars, results, strict=True))
    return read(jaxpr.outvars)


def evaluate(eqn: Any, operands: Sequence[Any]) -> list[Any]:
    """Computes the results of an equation."""
    results = eqn.primitive.bind(*operands, **eqn.params)
    return results if eqn.primitive.multiple_results else [results]


def bodies(eqn: Any) -> list[Any]:
    """Returns the jaxprs within an equation, such as the branches of a `cond`."""
    groups = (param if isinstance(param, tuple) else [param] for param in eqn.params.values())
    return [param for group in groups for param in group if hasattr(param, "eqns")]


def equations(program: Any) -> Iterator[Any]:
    """Yields the equations of a jaxpr, at every depth."""
    for eqn in program.eqns:
        yield eqn
        for body in bodies(eqn):
            yield from equations(body)
