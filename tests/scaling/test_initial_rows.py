"""Some rows of an initializer's table, against the whole table."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.random import threefry_2x32
from jax.nn import initializers

from estimators.tables.initial_rows import InitialRows, NeedsWholeTableError

SHAPE, KEY, IDS = (101, 6), jax.random.key(3), np.uint32([100, 0, 57, 58, 0])
VECTORS = np.random.default_rng(0).random(SHAPE, np.float32)


def unit_rows(key, shape, dtype):
    rows = sum(jax.random.normal(own, shape, dtype) for own in jax.random.split(key))
    return rows / jnp.linalg.norm(rows, axis=1, keepdims=True)


def first_row_zero(key, shape, dtype):
    return jnp.where(jnp.arange(shape[0])[:, None] == 0, 0, jax.random.uniform(key, shape, dtype))


BY_ROW = {
    "truncated normal": initializers.truncated_normal(0.1),
    "fan in, normal": initializers.variance_scaling(2, "fan_in", "normal"),
    "fan average, uniform": initializers.glorot_uniform(),
    "ones": initializers.ones,
    "pretrained": initializers.constant(VECTORS),
    "identity": lambda key, shape, dtype: jnp.eye(*shape),
    "ramp": lambda key, shape, dtype: jnp.linspace(0, 1, shape[0])[:, None] * jnp.ones(shape),
    "first row zero": first_row_zero,
}
WHOLE = {
    "orthogonal": initializers.orthogonal(),
    "centered": lambda key, shape, _: (x := jax.random.normal(key, shape)) - x.mean(0)[None],
    "flat": lambda key, shape, _: jax.random.normal(key, [np.prod(shape)]).reshape(shape),
    "another generator": lambda _, shape, __: jax.random.normal(
        jax.random.key(0, impl="rbg"), shape
    ),
}


@pytest.mark.parametrize("name", BY_ROW)
def test_rows_are_those_of_the_whole_table(name):
    initial = InitialRows(BY_ROW[name], SHAPE, KEY.dtype)
    whole = jax.jit(BY_ROW[name], static_argnums=(1, 2))(KEY, SHAPE, jnp.float32)

    rows = jax.jit(initial)(KEY, IDS, [table[IDS] for table in initial.tables])

    np.testing.assert_array_equal(rows, np.asarray(whole)[IDS])


def test_a_sum_along_each_row_differs_by_rounding_at_most():
    rows = jax.jit(InitialRows(unit_rows, SHAPE, KEY.dtype))(KEY, IDS, [])
    whole = jax.jit(unit_rows, static_argnums=(1, 2))(KEY, SHAPE, jnp.float32)

    np.testing.assert_allclose(rows, np.asarray(whole)[IDS], rtol=1e-6)


@pytest.mark.parametrize("name", WHOLE)
def test_an_initializer_whose_rows_depend_on_each_other_is_refused(name):
    with pytest.raises(NeedsWholeTableError, match="uses `"):
        InitialRows(WHOLE[name], SHAPE, KEY.dtype)


def test_places_past_32_bits_get_random_bits_of_their_own():
    ids = [715_827_882, 999_999_999]  # The first of these rows holds place 2**32.
    high, low = np.divmod(np.add.outer(6 * np.int64(ids), range(6)).ravel(), 2**32)
    words = np.asarray(threefry_2x32(jax.random.key_data(KEY), np.uint32([high, low])))
    initial = InitialRows(lambda key, shape, _: jax.random.bits(key, shape), (10**9, 6), KEY.dtype)

    rows = jax.jit(initial)(KEY, np.uint32(ids), [])

    np.testing.assert_array_equal(rows.ravel(), np.float32(words[0] ^ words[1]))
