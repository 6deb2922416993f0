"""`estimators schema`."""

import json


def command() -> None:
    """Print the JSON Schema of config files, for editors."""
    from estimators.config.schema import schema

    print(json.dumps(schema(), indent=1))
