"""Searches for better settings of a config, with Optuna: `estimators tune`.

`space` says what may vary, `trials` trains one candidate, and `search` keeps the study and its
budget.
"""
