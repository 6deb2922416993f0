"""Sparse cross-entropy in a loop of your own: two examples, three classes, float64, under `jit`."""

import jax
import jax.numpy as jnp
import optax

from estimators.heads import sparse_softmax_cross_entropy_with_logits

X = [[0.0, 2.0, 2.0], [1.0, 2.0, 3.0]]
LABELS = [0, 1]
OPTIMIZER = optax.adam(0.1)


def loss_fn(weights, labels):
    """The mean log likelihood, so that each step makes the labels less likely."""
    logits = jnp.array(X) @ weights
    return jnp.mean(-sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits))


@jax.jit
def step(weights, slots, labels):
    loss, gradient = jax.value_and_grad(loss_fn)(weights, labels)
    updates, slots = OPTIMIZER.update(gradient, slots)
    return optax.apply_updates(weights, updates), slots, loss


def main():
    with jax.enable_x64():
        weights = 0.1 * jax.random.normal(jax.random.key(0), (3, 3), jnp.float64)
        slots = OPTIMIZER.init(weights)
        for number in range(1, 4):
            weights, slots, loss = step(weights, slots, jnp.array(LABELS))
            print(f"step {number}: loss {loss:.6f}")


if __name__ == "__main__":
    main()
