"""Plain and sparse steps over an optax transformation, small enough to check by eye."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from estimators.optimizers.trees import name_leaves


def dense_step(tx, variables, state, gradients, **extra):
    tx = optax.with_extra_args_support(tx)
    updates, state = tx.update(gradients, state, variables, **extra)
    return optax.apply_updates(variables, updates), state


def train(tx, variables, gradients, **extra):
    """Takes a dense step for each of `gradients`, and returns the variables and the state."""
    state = tx.init(variables)
    for gradient in gradients:
        variables, state = dense_step(tx, variables, state, gradient, **extra)
    return variables, state


def sparse_step(tx, variables, state, gradients, ids, capacity, **extra):
    """Steps only the rows `ids[table]`, in buffers that zeros pad to `capacity`."""
    owners = [*sorted(variables), *(slot.variable for slot in name_leaves(state, variables))]
    leaves, structure = jax.tree.flatten((variables, state))
    rows = [
        ids[owner] if owner in ids and leaf.shape[:1] == variables[owner].shape[:1] else None
        for owner, leaf in zip(owners, leaves, strict=True)
    ]

    def gather(leaf, rows):
        if rows is None:
            return leaf
        buffer = np.zeros((capacity, *leaf.shape[1:]), leaf.dtype)
        buffer[: len(rows)] = np.asarray(leaf)[rows]
        return jnp.asarray(buffer)

    def scatter(leaf, rows, buffer):
        if rows is None:
            return buffer
        leaf = np.array(leaf)
        leaf[rows] = np.asarray(buffer)[: len(rows)]
        return jnp.asarray(leaf)

    gathered = {name: gather(gradient, ids.get(name)) for name, gradient in gradients.items()}
    stepped = dense_step(tx, *structure.unflatten(map(gather, leaves, rows)), gathered, **extra)
    return structure.unflatten(map(scatter, leaves, rows, jax.tree.leaves(stepped)))


def slots(state, names):
    """Returns the leaves of `state` by `(variable, name)`."""
    return dict(zip(name_leaves(state, names), jax.tree.leaves(state), strict=True))


def random_like(variables, seed):
    generator = np.random.default_rng(seed)
    return {
        name: jnp.asarray(generator.normal(size=value.shape), jnp.float32)
        for name, value in variables.items()
    }


def assert_close(actual, expected, rtol=1e-5, atol=1e-6):
    def check(a, b):
        np.testing.assert_allclose(a, b, rtol=rtol, atol=atol, equal_nan=False)

    jax.tree.map(check, actual, expected)


def bits(tree):
    return [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(tree)]
