"""What a metric's name means to whatever compares evaluations by it."""

import re
from collections.abc import Mapping
from typing import Any

from estimators.errors import ConfigError, suggest

_HIGHER_IS_BETTER = ("accuracy", "auc", "grouped_auc", "precision", "recall")
# These are whole names, since a metric such as `mape` is better when it is lower.
_OF_RANKINGS = ("hit_rate", "ndcg", "mrr", "map")


def base_name(name: str) -> str:
    """Returns a metric's name without its cutoff and its head.

    >>> base_name("ndcg@10/click")
    'ndcg'
    """
    return re.split("[@/]", name)[0]


def is_higher_better(name: str) -> bool:
    return name.startswith(_HIGHER_IS_BETTER) or base_name(name) in _OF_RANKINGS


def metric_value(metrics: Mapping[str, Any], name: str) -> float:
    """Returns a metric. Under named heads, a name without a head is the mean over the heads.

    >>> metric_value({"auc/click": 0.75, "auc/buy": 0.25}, "auc")
    0.5
    """
    if name in metrics:
        return metrics[name]
    by_head = [value for key, value in metrics.items() if key.rpartition("/")[0] == name]
    if not by_head:
        raise ConfigError(f"There is no metric {name!r}. {suggest(name, metrics)}", value=name)
    return sum(by_head) / len(by_head)
