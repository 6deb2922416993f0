"""The input layers: JAX functions from a batch and its tables to dense vectors.

A `model_fn` calls them directly, and `compile_columns` offers them to a loop of the user's own.
"""
