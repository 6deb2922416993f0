"""`estimators schema`."""

import json
from typing import Any


def command() -> None:
    """Print the JSON Schema of config files, for editors."""
    from estimators.config.schema import schema

    print(_lines(schema(), levels=2))


def _lines(value: Any, levels: int, indent: str = "") -> str:
    """Returns JSON with a line for each key of its outer levels, which keeps diffs short."""
    if not levels or not isinstance(value, dict):
        return json.dumps(value)
    inner = indent + "  "
    items = [f"{inner}{json.dumps(k)}: {_lines(v, levels - 1, inner)}" for k, v in value.items()]
    return "{\n" + ",\n".join(items) + f"\n{indent}}}"
