"""The JSON Schema of config files."""

from estimators.config.experiment import CONFIG
from estimators.config.shapes import Schema


def schema() -> Schema:
    definitions: dict[str, Schema] = {}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "A jax-estimators config",
        **CONFIG.schema(definitions),
        "definitions": dict(sorted(definitions.items())),
    }
