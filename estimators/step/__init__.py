"""Turns a model's declaration and its `RunConfig` into pure train, evaluate and predict steps.

It traces `model_fn` to find the variables, and to see whether examples affect each other.
"""
