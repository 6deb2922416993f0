"""Computes some rows of what an initializer gives for a whole table, without the others.

The initializer is traced at the table's shape, which its fans may depend on. The trace is then run
with each array that has a row for each of the table's cut down to the wanted rows. JAX's random
bits are a hash of their place, so they can be drawn for those rows alone.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal
from jax.extend.random import threefry2x32_p

from estimators.tables.variables import initial_value

_ELEMENTWISE = {
    *("abs", "add", "and", "bitcast_convert_type", "ceil", "clamp", "convert_element_type", "copy"),
    *("cos", "div", "eq", "erf", "erf_inv", "exp", "expm1", "floor", "ge", "gt", "integer_pow"),
    *("le", "log", "log1p", "logistic", "lt", "max", "min", "mul", "ne", "neg", "nextafter", "not"),
    *("or", "pow", "rem", "round", "rsqrt", "select_n", "shift_left", "shift_right_logical"),
    *("sign", "sin", "sqrt", "square", "stop_gradient", "sub", "tan", "tanh", "xor"),
}


class NeedsWholeTableError(Exception):
    """An initializer's rows cannot be computed apart. The message says what stands in the way."""


class InitialRows:
    """A callable initializer, as a function of the rows that are wanted.

    Attributes:
        tables: The arrays with a row for each of the table's that the initializer has closed
            over, such as pretrained vectors.

    >>> initializer, key = jax.nn.initializers.he_normal(), jax.random.key(0)
    >>> some = InitialRows(initializer, (1000, 4), key.dtype)(key, jnp.uint32([7, 999]), [])
    >>> np.allclose(some, initializer(key, (1000, 4))[np.array([7, 999])])
    True
    """

    def __init__(self, initializer: Any, shape: tuple[int, ...], key_type: Any) -> None:
        key, ids = jax.ShapeDtypeStruct((), key_type), jax.ShapeDtypeStruct((1,), jnp.uint32)
        whole = functools.partial(initial_value, initializer, shape)
        self._shape, self._trace = shape, jax.make_jaxpr(whole)(key)
        self.tables = [np.asarray(c) for c in self._trace.consts if self._has_rows(c)]
        jax.eval_shape(self, key, ids, [table[:1] for table in self.tables])

    def __call__(self, key: jax.Array, ids: jax.Array, rows: Sequence[Any]) -> jax.Array:
        """Returns the table at the `uint32` ids, given the `rows` of each of `tables` there."""
        given = iter(rows)
        constants = [next(given) if self._has_rows(c) else c for c in self._trace.consts]
        return self._run(self._trace, constants, [key], ids)[0]

    def _has_rows(self, value: Any) -> bool:
        return value.shape[:1] == self._shape[:1]

    def _run(self, trace: ClosedJaxpr, constants: Any, inputs: Any, ids: jax.Array) -> list[Any]:
        jaxpr = trace.jaxpr
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

        def read(variables: Sequence[Any]) -> list[Any]:
            return [
                self._cut(v.val, ids) if isinstance(v, Literal) else known[v] for v in variables
            ]

        for eqn in jaxpr.eqns:
            known.update(zip(eqn.outvars, self._apply(eqn, read(eqn.invars), ids), strict=True))
        return read(jaxpr.outvars)

    def _apply(self, eqn: JaxprEqn, inputs: list[Any], ids: jax.Array) -> list[Any]:
        name, params = eqn.primitive.name, eqn.params
        if name in ("jit", "custom_jvp_call"):
            trace = params.get("jaxpr") or params["call_jaxpr"]
            return self._run(trace, [self._cut(c, ids) for c in trace.consts], inputs, ids)
        takes, gives = (
            any(self._has_rows(v.aval) for v in side) for side in (eqn.invars, eqn.outvars)
        )
        if gives and (result := _on_rows(eqn, inputs, ids, takes)) is not None:
            return [result]
        if takes:
            raise NeedsWholeTableError(f"uses `{name}`")
        results = eqn.primitive.bind(*inputs, **params)
        results = results if eqn.primitive.multiple_results else [results]
        return [self._cut(result, ids, f"uses `{name}`") for result in results]

    def _cut(self, whole: Any, ids: jax.Array, source: str = "holds a large constant") -> Any:
        """Takes the wanted rows of a value that is made whole, and so has to be small."""
        shape = getattr(whole, "shape", ())
        if math.prod(shape) >= math.prod(self._shape):
            raise NeedsWholeTableError(source)
        return jnp.asarray(whole)[ids] if shape[:1] == self._shape[:1] else whole


def _on_rows(eqn: JaxprEqn, inputs: list[Any], ids: jax.Array, takes_rows: bool) -> Any:
    """Returns the wanted rows of an operation's result, or `None` if they need other rows."""
    name, params = eqn.primitive.name, eqn.params
    result: Any = eqn.outvars[0].aval
    shape, bind = (len(ids), *result.shape[1:]), functools.partial(eqn.primitive.bind, *inputs)
    if name in _ELEMENTWISE or (name.startswith("reduce_") and 0 not in params.get("axes", [0])):
        return bind(**params)
    if name == "broadcast_in_dim" and (not takes_rows or params["broadcast_dimensions"][0] == 0):
        return bind(**params | {"shape": shape})
    if name == "iota" and params["dimension"] == 0:
        return jax.lax.broadcast_in_dim(ids.astype(result.dtype), shape, [0])
    if name == "iota":
        return bind(**params | {"shape": shape})
    if name == "random_bits" and _hashes_places(inputs[0]) and params["bit_width"] <= 32:
        return _random_bits(inputs[0], ids, shape).astype(result.dtype)
    return None


def _hashes_places(key: jax.Array) -> bool:
    partitionable = jax.config.jax_threefry_partitionable  # type: ignore[attr-defined]
    return partitionable and not key.shape and jax.random.key_impl(key) == "threefry2x32"


def _random_bits(key: jax.Array, ids: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Hashes each number's place in the flat table, which takes two words, as `jax.random` does."""
    width = jnp.uint32(math.prod(shape[1:]))
    starts = (ids * width)[:, None]
    low = starts + jnp.arange(math.prod(shape[1:]), dtype=jnp.uint32)[None]
    high = _high_word(ids, width)[:, None] + (low < starts)
    first, second = threefry2x32_p.bind(*jax.random.key_data(key), high, low)
    return (first ^ second).reshape(shape)


def _high_word(x: jax.Array, y: jax.Array) -> jax.Array:
    """Returns `x * y >> 32`. `lax.mulhi` does not compile for several devices."""
    (x_high, x_low), (y_high, y_low) = divmod(x, 2**16), divmod(y, 2**16)
    middle = x_high * y_low + (x_low * y_low >> 16)
    return x_high * y_high + (middle >> 16) + (x_low * y_high + middle % 2**16 >> 16)
