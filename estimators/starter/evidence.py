"""Measures what fields, alone and crossed, say about the label.

There is one measure: group the rows, predict each by the mean of the others in its group, and see
what share of the label's variance that explains. Rows that are alone in a group explain nothing.
"""

import dataclasses
import itertools
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from estimators.encoding.statistics import quantile_boundaries
from estimators.starter.fields import Feature, Role

FINE_QUANTILES = 100
"""A number in a cross is cut into this many ranges."""

_COARSE_QUANTILES = 8
_PRIOR_ROWS = 10
"""A group's mean is shrunk toward 0, as if it had this many more rows."""

_LEAST_GAIN = 0.002
_FEW_VALUES = 32
_MOST_CROSSABLE = 16
_MOST_CROSSES = 24
_MOST_KEYS = 3
_MOST_TARGET_CELLS = 100_000
_CROSS_PRIOR_ROWS = 3
_LEAST_CROSS_GAIN = 0.0002
_STANDARD_ERRORS = 3
_LEAST_MAP_GAIN = 0.05
"""A network combines two quantities by itself, unless their effect is as patchy as a map is."""

Cross = tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Evidence:
    """What the sample shows.

    Attributes:
        alone: The share of the label's variance that each single-valued field explains.
        exact: The whole numbers whose exact values say more than their size does.
        ids: Those of them whose size says next to nothing.
        crosses: The fields that say more together.
        distinct_share: The share of the rows that repeat no earlier one.
    """

    alone: dict[str, float]
    exact: list[str]
    ids: list[str]
    crosses: list[Cross]
    distinct_share: float


def gather_evidence(
    features: Sequence[Feature], targets: np.ndarray, quantities: Collection[str]
) -> Evidence:
    """`targets` stand for the labels. The keys in `quantities` are known not to be ids."""
    singles = [feature for feature in features if feature.role not in (Role.VECTOR, Role.BAG)]
    by_value = {f.key: f.values.by_row(f.values.codes() + 1, 0) for f in singles}
    groups = dict(by_value)
    fine = {}
    exact = []
    ids = []
    for feature in singles:
        key = feature.key
        if feature.role == Role.CATEGORY or feature.distinct <= _FEW_VALUES:
            continue
        ranges = _ranges(feature, min(max(len(targets) // 200, _COARSE_QUANTILES), 64))
        gain = _gain(by_value[key], targets)
        # Ranges that only add noise have a negative gain, which is no merit of the values.
        extra = gain - max(_gain(ranges, targets), 0)
        may_be_id = "integer" in feature.values.flat and key not in quantities
        if may_be_id and extra > max(_LEAST_GAIN, 20 / len(targets)):
            exact.append(key)
            ids += [key] if gain > 5 * _gain(_ranges(feature, _COARSE_QUANTILES), targets) else []
        else:
            groups[key] = ranges
            fine[key] = _ranges(feature, FINE_QUANTILES)
    alone = {key: _gain(group, targets, prior=0.1) for key, group in groups.items()}
    rows = _crossed(by_value, tuple(by_value)) if by_value else np.arange(len(targets))
    strongest = sorted(groups, key=lambda key: -_gain(groups[key], targets))
    whole = {
        f.key for f in singles if f.role == Role.CATEGORY or f.date or "integer" in f.values.flat
    }
    kinds = [key for key in strongest if key in whole and key not in fine][:_MOST_CROSSABLE]
    sizes = [key for key in strongest if key in fine][:_MOST_CROSSABLE]
    crosses = _find_crosses(groups, targets, kinds, {key: fine[key] for key in sizes})
    crosses = [tuple(key for key in groups if key in cross) for cross in crosses]
    return Evidence(alone, exact, ids, crosses, len(np.unique(rows)) / len(rows))


def _ranges(feature: Feature, count: int) -> np.ndarray:
    numbers = np.asarray(feature.values.numbers)
    buckets = np.searchsorted(quantile_boundaries(numbers, count), numbers, "right")
    return feature.values.by_row(buckets + 1, 0)


def _find_crosses(
    groups: Mapping[str, np.ndarray],
    targets: np.ndarray,
    kinds: Sequence[str],
    sizes: Mapping[str, np.ndarray],
) -> list[Cross]:
    """Adds, in turn, the cross that most improves a linear fit. Each may then grow by a key.

    Args:
        groups: The group of each row under each single field. The fit starts from these.
        targets: What to fit.
        kinds: The fields that may be crossed by their values.
        sizes: The fine ranges of the numbers, which may be crossed in pairs.
    """
    rows = slice(_MOST_TARGET_CELLS // targets.shape[1])
    targets = targets[rows]
    crossable = {key: group[rows] for key, group in {**groups, **sizes}.items()}

    def predict(group: np.ndarray) -> np.ndarray:
        return _from_others(group, targets, _CROSS_PRIOR_ROWS).ravel()

    fit = _ForwardSelection(targets.ravel(), [predict(group[rows]) for group in groups.values()])
    total = np.square(targets).sum()
    found: list[Cross] = []
    new: list[Cross] = [*itertools.combinations(kinds, 2), *itertools.combinations(sizes, 2)]
    while len(found) < _MOST_CROSSES:
        for cross in new:
            if cross not in found and cross not in fit.candidates:
                fit.offer(cross, predict(_crossed(crossable, cross)))
        rest = fit.unexplained()
        least = max(_STANDARD_ERRORS**2 * rest / len(targets), _LEAST_CROSS_GAIN * total)
        gains = {
            cross: gain
            for cross, gain in fit.gains().items()
            if gain > max(least, _LEAST_MAP_GAIN * rest if cross[0] in sizes else 0)
        }
        if not gains:
            break
        best = max(gains, key=gains.__getitem__)
        fit.take(best)
        found.append(best)
        grows = len(best) < _MOST_KEYS and best[0] not in sizes
        new = [tuple(k for k in kinds if k in (*best, key)) for key in kinds if grows]
    return found


class _ForwardSelection:
    """A least-squares fit. It keeps of the target and of each candidate what it cannot explain."""

    def __init__(self, target: np.ndarray, start: Sequence[np.ndarray]) -> None:
        self.candidates: dict[Cross, np.ndarray] = {}
        columns = np.stack([np.ones(len(target)), *start], axis=1, dtype=np.float32)
        self._basis = np.linalg.qr(columns)[0].T
        self._rest = self._residual(target)

    def _residual(self, vector: np.ndarray) -> np.ndarray:
        vector = vector.astype(np.float32)
        return vector - (self._basis @ vector) @ self._basis

    def offer(self, cross: Cross, vector: np.ndarray) -> None:
        self.candidates[cross] = self._residual(vector)

    def unexplained(self) -> float:
        return float(self._rest @ self._rest)

    def gains(self) -> dict[Cross, float]:
        """Returns by how much each would cut the squared error, with a positive coefficient."""
        return {
            cross: max(own @ self._rest, 0) ** 2 / (own @ own + 1e-6)
            for cross, own in self.candidates.items()
        }

    def take(self, cross: Cross) -> None:
        direction = self.candidates.pop(cross)
        direction /= np.linalg.norm(direction)
        self._basis = np.vstack([self._basis, direction])
        for vector in (self._rest, *self.candidates.values()):
            vector -= (vector @ direction) * direction


def _crossed(groups: Mapping[str, np.ndarray], cross: Cross) -> np.ndarray:
    crossed = np.zeros(len(groups[cross[0]]), np.int64)
    for key in cross:
        crossed = crossed * (int(groups[key].max()) + 1) + groups[key]
        if crossed.max() > 4 * len(crossed):
            crossed = np.unique(crossed, return_inverse=True)[1]
    return crossed


def _from_others(group: np.ndarray, targets: np.ndarray, prior: float) -> np.ndarray:
    """Predicts each row's targets by the mean of the other rows in its group."""
    sums = np.stack([np.bincount(group, column) for column in targets.T], axis=1)
    return (sums[group] - targets) / (np.bincount(group)[group] - 1 + prior)[:, None]


def _gain(group: np.ndarray, targets: np.ndarray, prior: float = _PRIOR_ROWS) -> float:
    """Returns the share of the squared error that goes if each row is predicted from the others."""
    predicted = _from_others(group, targets, prior)
    return float(
        np.vdot(predicted, 2 * targets - predicted) / max(np.vdot(targets, targets), 1e-12)
    )
