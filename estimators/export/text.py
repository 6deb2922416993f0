"""How the training data wrote its text, so that a request that writes it so means the same."""

from collections.abc import Mapping
from typing import Any

from estimators.data.convert import Style


def training_style(notes: Mapping[str, Any], key: str) -> Style:
    """Returns the separator and the spellings of a missing value that `key` was read with."""
    options = notes.get("dataset", {})
    return Style(
        plain=notes.get("plain", "dataset" not in notes),
        na_values=frozenset(options["na_values"]) if "na_values" in options else None,
        separator=options.get("separators", {}).get(key),
    )
