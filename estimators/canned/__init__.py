"""The ready-made estimators. Those that `tf.estimator` has take its arguments, in its order.

Each checks its arguments, and passes them as `params` to a `model_fn` of `estimators.models`.
"""

from estimators.canned import classic, ensemble, ranking  # noqa: F401  Registers them.
