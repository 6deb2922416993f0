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

from estimators.jax_internals import warn_of_change
from estimators.optimizers import jaxprs
from estimators.tables.variables import default_rows, initial_value

_ELEMENTWISE = {*jaxprs.ELEMENTWISE, "bitcast_convert_type"}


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
        key = jax.ShapeDtypeStruct((), key_type)
        self._shape = shape
        self._trace = jax.make_jaxpr(functools.partial(initial_value, initializer, shape))(key)
        try:
            self.tables = [np.asarray(c) for c in self._trace.consts if self._has_rows(c)]
            jax.eval_shape(self, key, np.zeros(1, np.uint32), [table[:1] for table in self.tables])
        except NeedsWholeTableError:
            raise
        except Exception as error:
            warn_of_change("JAX", f"each table is initialized whole ({error!r})")
            raise NeedsWholeTableError("cannot be analyzed") from error

    def __call__(self, key: jax.Array, ids: jax.Array, rows: Sequence[Any]) -> jax.Array:
        """Returns the table at the `uint32` ids, given the `rows` of each of `tables` there."""
        given = iter(rows)
        constants = [next(given) if self._has_rows(c) else c for c in self._trace.consts]
        cut = functools.partial(self._cut, ids=ids)
        apply = functools.partial(self._apply, ids=ids)
        return jaxprs.interpret(self._trace, [key], cut, apply, constants)[0]

    def _has_rows(self, value: Any) -> bool:
        return value.shape[:1] == self._shape[:1]

    def _apply(self, eqn: Any, inputs: list[Any], ids: jax.Array) -> list[Any]:
        name = eqn.primitive.name
        takes = any(self._has_rows(var.aval) for var in eqn.invars)
        gives = any(self._has_rows(var.aval) for var in eqn.outvars)
        if gives and (result := _on_rows(eqn, inputs, ids, takes)) is not None:
            return [result]
        if takes:
            raise NeedsWholeTableError(f"uses `{name}`")
        return [self._cut(result, ids, f"uses `{name}`") for result in jaxprs.evaluate(eqn, inputs)]

    def _cut(self, whole: Any, ids: jax.Array, source: str = "holds a large constant") -> Any:
        """Takes the wanted rows of a value that is made whole, and so has to be small."""
        shape = getattr(whole, "shape", ())
        if math.prod(shape) >= math.prod(self._shape):
            raise NeedsWholeTableError(source)
        return jnp.asarray(whole)[ids] if shape[:1] == self._shape[:1] else whole


@functools.lru_cache(maxsize=8)
def initial_rows(initializer: Any, shape: tuple[int, ...], key_type: Any) -> Any:
    """Returns a function of the wanted rows. Similar tables share it, and so compile once."""
    if callable(initializer):
        return InitialRows(initializer, shape, key_type)
    if initializer is None:
        return lambda key, ids, _: default_rows(key, ids, shape[1])
    return lambda key, ids, _: jnp.full((len(ids), *shape[1:]), initializer, jnp.float32)


def _on_rows(eqn: Any, inputs: list[Any], ids: jax.Array, takes_rows: bool) -> Any:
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
    from jax.extend.random import threefry2x32_p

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
