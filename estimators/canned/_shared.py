"""What the ready-made estimators share."""

from collections.abc import Iterable, Sequence
from typing import Any

from estimators.encoding.encoder import check_columns, check_distinct_names
from estimators.errors import ConfigError
from estimators.feature_column import Column
from estimators.heads import BinaryClassHead, Head, MultiClassHead
from estimators.models import parts


def classifier_head(
    n_classes: int, weight_column: Any, label_vocabulary: Sequence[str] | None, loss_reduction: str
) -> Head:
    options: dict[str, Any] = {
        "weight_column": weight_column,
        "label_vocabulary": label_vocabulary,
        "loss_reduction": loss_reduction,
    }
    return BinaryClassHead(**options) if n_classes == 2 else MultiClassHead(n_classes, **options)


def checked_head(head: Head) -> Head:
    if not isinstance(head, Head):
        raise ConfigError(f"`head` must be a head, such as `BinaryClassHead()`, not {head!r:.200}.")
    return head


def checked_columns(columns: Iterable[Column], argument: str = "feature_columns") -> list[Column]:
    listed = check_columns(columns, argument)
    if not listed:
        raise ConfigError(f"`{argument}` is empty. Give the model at least one column.")
    check_distinct_names(listed)
    return list(listed)


def network(
    hidden_units: Iterable[int],
    activation_fn: parts.Activation,
    dropout: float | None,
    batch_norm: bool,
) -> dict[str, Any]:
    """Returns the checked `params` of a network's hidden layers."""
    return {
        "hidden_units": parts.check_units("hidden_units", hidden_units),
        "activation_fn": None if activation_fn is None else parts.activation(activation_fn),
        "dropout": parts.check_dropout(dropout),
        "batch_norm": bool(batch_norm),
    }
