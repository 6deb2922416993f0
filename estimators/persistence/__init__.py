"""Decides where an estimator's state comes from and when it is saved.

It creates, warm starts and restores a model. `checkpoint` below it knows only of named arrays.
"""
