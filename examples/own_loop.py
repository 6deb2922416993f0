"""The pure level: the sparse step inside a training loop of your own."""

import flax.linen as nn
import jax
import numpy as np
import optax

import estimators as es
from estimators import feature_column as fc

user = fc.embedding_column(fc.categorical_column_with_hash_bucket("user", 100_000), 8)
head = es.BinaryClassHead()


def model_fn(features, labels, mode, params):
    logits = nn.Dense(1)(es.input_layer(features, [user]))
    return head.create_estimator_spec(features, mode, logits, labels)


program = es.compile_model(model_fn, feature_columns=[user], optimizer=optax.adam(0.05))
users = np.random.default_rng(0).integers(200, size=(100, 64))
batches = [program.encode({"user": ids}, ids % 2) for ids in users]

state = program.init(jax.random.key(0), batches[0])
step = jax.jit(program.train_step, donate_argnums=0)
for batch in batches:
    state, info = step(state, batch)

print(f"loss after {state.step} steps: {info.loss:.4f}")
