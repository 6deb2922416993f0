"""Builds estimators from a YAML config (`experiment`), or from a checkpoint (`loading`).

A config's keys and types are read from the signatures of the functions that it names.
"""
