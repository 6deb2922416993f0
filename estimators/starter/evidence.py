"""Measures what fields, alone and crossed, say about the label.

There is one measure: group the rows, predict each by the mean of the others in its group, and see
what share of the label's variance that explains. Rows that are alone in a group explain nothing.
"""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from estimators.encoding.statistics import quantile_boundaries
from estimators.starter.fields import Feature, Role

_PRIOR_ROWS = 10
"""A group's mean is shrunk toward 0, as if it had this many more rows."""

_LEAST_GAIN = 0.002
_MOST_CROSSABLE = 20
_MOST_CROSSES = 5
_SHORTLIST = 20

Cross = tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Evidence:
    """What the sample shows.

    Attributes:
        alone: The share of the label's variance that each single-valued field explains.
        exact: The whole numbers whose exact values say more than their size does.
        crosses: The fields that say more together, each with its number of combinations.
    """

    alone: dict[str, float]
    exact: list[str]
    crosses: dict[Cross, int]


def gather_evidence(features: Sequence[Feature], targets: np.ndarray, quantiles: int) -> Evidence:
    """`targets` stand for the labels, and numbers are grouped into so many `quantiles`."""
    groups = {}
    singles = []
    exact = []
    alone = {}
    total = max(float(np.square(targets).sum()), 1e-12)
    for feature in features:
        if feature.role in (Role.VECTOR, Role.BAG):
            continue
        key = feature.key
        values = feature.values
        groups[key] = best = by_value = values.by_row(values.codes() + 1, 0)
        if feature.role != Role.CATEGORY and feature.date.get("date_part", "days") == "days":
            numbers = np.asarray(values.numbers)
            buckets = np.searchsorted(quantile_boundaries(numbers, quantiles), numbers, "right")
            groups[key] = best = values.by_row(buckets + 1, 0)
            # Buckets that only add noise have a negative gain, which is no merit of the values.
            extra = _gain(by_value, targets) - max(_gain(best, targets), 0)
            if "integer" in values.flat and extra > _threshold(targets) * total:
                exact.append(key)
                best = by_value
        singles.append(best)
        alone[key] = max(_gain(g, targets, prior=0.1) for g in (best, groups[key])) / total
    # Backfitting takes out what single fields explain, and crosses must explain the rest.
    rest = targets.copy()
    fits = [np.zeros((len(np.bincount(group)), targets.shape[1])) for group in singles]
    for _ in range(3):
        for group, fit in zip(singles, fits, strict=True):
            rest += fit[group]
            fit[:] = _means(group, rest)
            rest -= fit[group]
    strongest = sorted(alone, key=lambda key: -alone[key])[:_MOST_CROSSABLE]
    crossable = {key: group for key, group in groups.items() if key in strongest}
    return Evidence(alone, exact, _find_crosses(crossable, rest, _threshold(targets) * total))


def _threshold(targets: np.ndarray) -> float:
    """The least share of the variance that is worth a column, and is more than chance."""
    return max(_LEAST_GAIN, 20 / len(targets))


def _find_crosses(
    groups: Mapping[str, np.ndarray], rest: np.ndarray, least: float
) -> dict[Cross, int]:
    """Takes the cross that explains most of what is left, and then tries extending it, in turn."""
    found: dict[Cross, int] = {}
    candidates: list[Cross] = list(itertools.combinations(groups, 2))
    while candidates and len(found) < _MOST_CROSSES:
        gains = {cross: _gain(_crossed(groups, cross), rest) for cross in candidates}
        best, *others = sorted(gains, key=lambda cross: -gains[cross])[:_SHORTLIST]
        if gains[best] < least:
            break
        group = _crossed(groups, best)
        found[best] = len(np.unique(group))
        # Means are shrunk, so one subtraction would leave a part for a longer cross to claim.
        for _ in range(2):
            rest = rest - _means(group, rest)[group]
        longer = [tuple(k for k in groups if k in (*best, key)) for key in groups]
        candidates = [cross for cross in dict.fromkeys(others + longer) if cross not in found]
    return found


def _crossed(groups: Mapping[str, np.ndarray], cross: Cross) -> np.ndarray:
    crossed = np.zeros(len(groups[cross[0]]), np.int64)
    for key in cross:
        crossed = crossed * (int(groups[key].max()) + 1) + groups[key]
        if crossed.max() > 4 * len(crossed):
            crossed = np.unique(crossed, return_inverse=True)[1]
    return crossed


def _sums(group: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return np.stack([np.bincount(group, column) for column in targets.T], axis=1)


def _means(group: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return _sums(group, targets) / (np.bincount(group) + _PRIOR_ROWS)[:, None]


def _gain(group: np.ndarray, targets: np.ndarray, prior: float = _PRIOR_ROWS) -> float:
    """Returns by how much the squared error falls if each row is predicted from the others."""
    others = _sums(group, targets)[group] - targets
    predicted = others / (np.bincount(group)[group] - 1 + prior)[:, None]
    return float(np.vdot(predicted, 2 * targets - predicted))
