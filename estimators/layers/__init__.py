"""The input layers of a `model_fn`: JAX functions from a batch and its tables to dense vectors."""
