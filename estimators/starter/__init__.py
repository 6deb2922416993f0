"""Looks at a data set and writes a first config for it."""

from estimators.starter.starting import starter_config

__all__ = ["starter_config"]
