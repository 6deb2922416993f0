"""Makes the `columns`, `model` and `train` sections of a config."""

import collections
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from estimators.starter.evidence import Evidence
from estimators.starter.fields import Feature, Role
from estimators.starter.task import Task
from estimators.starter.yaml_text import Commented

_FEW = 100
_TOO_MANY_TO_LIST = 20_000
_SKEWED = 2
_SMALL = 50
_VECTORS = {"dimension": 8, "initializer": 0}
_EVERY_VALUE = 100
"""Enough quantiles for each common hour or day of the month to have its own."""

_BIAS = "bias"
"""No column of the linear part may have its bias's name."""

_VALIDATION = 0.1
_FEW_ROWS = 2000
_RATE = 0.01
_DECAY_EPOCHS = 5
"""Weight decay takes this many epochs to shrink a weight with no gradient by a factor of e."""

_MULTIPLIERS = {"ranges": 0.4, "codes": 8}


class Columns:
    """The entries, and the names of those for the linear part and for the network."""

    def __init__(self, features: Sequence[Feature], evidence: Evidence, quantiles: int) -> None:
        self.entries: dict[str, Any] = {}
        self.wide: list[str] = []
        self.deep: list[str] = []
        self._features = {feature.key: feature for feature in features}
        self._date_entries: dict[str, str] = {}
        self._add_numbers(quantiles)
        self._add_dates(quantiles)
        self._add_categories()
        self._add_exact(evidence.exact)
        self._add_crosses(evidence)
        self._add_regions(evidence)

    def _having(self, *roles: Role) -> list[Feature]:
        return [feature for feature in self._features.values() if feature.role in roles]

    def _add(self, part: list[str], name: str, entry: dict[str, Any], comment: str = "") -> str:
        """Adds an entry, and lists it in a `part` of the model. Returns the name that it got."""
        if entry.get("for_each") == []:
            return name
        if name in self.entries:
            taken = sum(other.startswith(name) for other in self.entries)
            name, comment = f"{name}_{taken + 1}", ""
        self.entries[name] = Commented(entry, comment) if comment else entry
        part.append(name)
        return name

    def _add_numbers(self, quantiles: int) -> None:
        numbers = self._having(Role.NUMBER)
        skewed = [feature.key for feature in numbers if _is_skewed(feature)]
        plain = [feature.key for feature in numbers if feature.key not in skewed]
        scaled = {"type": "numeric", "for_each": plain, "normalizer_fn": "standard"}
        self._add(self.deep, "numbers", scaled, "Scaled. A blank becomes the mean.")
        logged = {"type": "numeric", "for_each": skewed, "normalizer_fn": "log1p"}
        comment = "These have long tails, so their logarithms are taken. A blank becomes 0."
        self._add(self.deep, "skewed", logged | {"default_value": 0}, comment)
        two_valued = [feature.key for feature in self._having(Role.FLAG)]
        flags = {"type": "numeric", "for_each": two_valued, "normalizer_fn": "min_max"}
        self._add(self.deep, "flags", flags, "Two values, as 0 and 1.")
        for vector in self._having(Role.VECTOR):
            shape = int(vector.values.lengths.max())
            entry = {"type": "numeric", "key": vector.key, "shape": shape}
            self._add(self.deep, "vector", entry | {"normalizer_fn": "standard"})
        keys = [feature.key for feature in numbers]
        buckets = {"type": "bucketized", "for_each": keys, "source_column": {"type": "numeric"}}
        comment = "Each number is also cut into equally full ranges, so that its effect can bend."
        self._add(self.wide, "ranges", buckets | {"num_quantiles": quantiles}, comment)

    def _add_dates(self, quantiles: int) -> None:
        """Uses buckets, since a scaled number would grow without bound on later dates."""
        comment = "Parts of a date, which hold for dates that training never saw."
        for i, part in enumerate(self._having(Role.DATE_PART)):
            count = quantiles if part.date["date_part"] == "days" else _EVERY_VALUE
            source = {"type": "numeric"} | part.date
            entry = {"type": "bucketized", "source_column": source, "num_quantiles": count}
            name = f"{part.date['key']}_{part.date['date_part']}"
            self._date_entries[part.key] = self._add(self.wide, name, entry, "" if i else comment)
        self.deep += self._date_entries.values()

    def _add_categories(self) -> None:
        groups = collections.defaultdict(list)
        for feature in self._having(Role.CATEGORY, Role.BAG):
            many = feature.distinct > _FEW and feature.key != _BIAS
            groups[feature.role, many, tuple(_ids(feature).items())].append(feature)
        for (role, many, settings), features in groups.items():
            keys = [feature.key for feature in features]
            ids = dict(settings)
            if many and role == Role.CATEGORY:
                comment = "Fields with many values. A weight for each overfits less than a vector."
                self._add(self.wide, "ids", {"type": ids["type"], "for_each": keys} | ids, comment)
                continue
            name, comment = "categories", "The values are learned from the training rows."
            if role == Role.BAG:
                name, comment = "lists", "Several values in a row, whose vectors are averaged."
            entry = {"type": "embedding", "for_each": keys, "categorical_column": ids}
            self._add(self.deep, name, entry | _VECTORS, comment)

    def _add_exact(self, keys: list[str]) -> None:
        keys = [key for key in keys if key != _BIAS]
        entry = {"type": "vocabulary", "for_each": keys, "dtype": "int64", "min_count": 2}
        comment = "Numbers whose exact values say more than their size, as ids do."
        self._add(self.wide, "codes", entry, comment)

    def _add_crosses(self, evidence: Evidence) -> None:
        for cross, combinations in evidence.crosses.items():
            keys = [self._cross_key(key) for key in cross]
            entry = {"type": "crossed", "keys": keys, "hash_bucket_size": _round_up(combinations)}
            comment = "Fields that say more about the label together than apart."
            self._add(self.wide, "cross", entry, comment)

    def _add_regions(self, evidence: Evidence) -> None:
        """Only crossed numbers get these: on the others, the network would learn noise."""
        crossed = {key for cross in evidence.crosses for key in cross}
        keys = [feature.key for feature in self._having(Role.NUMBER) if feature.key in crossed]
        ids = {"type": "bucketized", "source_column": {"type": "numeric"}, "num_quantiles": 10}
        entry = {"type": "embedding", "for_each": keys, "categorical_column": ids}
        comment = "Broad ranges of the crossed numbers, for the network to combine."
        self._add(self.deep, "regions", entry | _VECTORS, comment)

    def _cross_key(self, key: str) -> Any:
        if key in self._date_entries:
            return self._date_entries[key]
        if self._features[key].role == Role.NUMBER:
            return f"ranges.{key}"
        if self._features[key].role == Role.FLAG:
            source = {"type": "numeric", "key": key}
            return {"type": "bucketized", "source_column": source, "num_quantiles": 2}
        mistakable = key in self.entries or key.startswith(("cross", "ranges.", "codes."))
        return {"raw": key} if mistakable else key


def _is_skewed(feature: Feature) -> bool:
    """`log1p` does not centre, so it suits only numbers that are mostly small, such as counts."""
    numbers = np.asarray(feature.values.numbers)
    if numbers.min() < 0 or np.median(numbers) > _SMALL:
        return False
    return np.mean(((numbers - numbers.mean()) / numbers.std()) ** 3) > _SKEWED


def _ids(feature: Feature) -> dict[str, Any]:
    ids: dict[str, Any] = {"type": "vocabulary"}
    if feature.distinct > _TOO_MANY_TO_LIST:
        ids = {"type": "hash_bucket", "hash_bucket_size": _round_up(feature.distinct)}
    elif feature.distinct > _FEW:
        ids["min_count"] = 2
    return ids | ({"dtype": "int64"} if feature.dtype == "int64" else {})


def _round_up(count: int) -> int:
    """Returns a power of ten with room for `count` values, and for those that were not sampled."""
    return 10 ** len(str(4 * count))


def batch_size(rows: int) -> int:
    return 32 if rows <= _FEW_ROWS else min(max(2 ** round(math.log2(rows / 100)), 128), 1024)


def model_section(task: Task, columns: Columns, rows: int) -> dict[str, Any]:
    section = {"type": f"DNNLinearCombined{task.kind}", **task.model}
    if columns.wide:
        adagrad = {"type": "adagrad", "learning_rate": 0.05, "initial_accumulator_value": 0.0001}
        section |= {"linear_feature_columns": columns.wide, "linear_optimizer": adagrad}
    if multipliers := {name: m for name, m in _MULTIPLIERS.items() if name in columns.wide}:
        comment = "Ranges soon fit noise, while an exact value is rare and has to learn fast."
        section["embedding_lr_multipliers"] = Commented(multipliers, comment)
    if columns.deep:
        steps = _DECAY_EPOCHS * rows * (1 - _VALIDATION) / batch_size(rows)
        decay = float(f"{min(1 / (_RATE * steps), 1):.2g}")
        section |= {
            "dnn_feature_columns": columns.deep,
            "dnn_hidden_units": [256, 128] if rows > _FEW_ROWS else [64, 32],
            "dnn_dropout": 0.1,
            "dnn_optimizer": {"type": "adamw", "learning_rate": _RATE, "weight_decay": decay},
        }
    return section


def train_section(rows: int) -> dict[str, Any]:
    steps_per_epoch = rows // batch_size(rows)
    interval = min(max(round(steps_per_epoch, -2), 100), 2000)
    # Short epochs can overfit within one interval, so they are checked more often, and the
    # patience grows to match.
    extra = max(round(interval / max(steps_per_epoch, 10)), 1) if rows > _FEW_ROWS else 1
    interval = interval // extra if rows > _FEW_ROWS else max(steps_per_epoch, 10)
    return {
        "validation": Commented(_VALIDATION, "A part of the training rows decides when to stop."),
        "eval_every_steps": interval,
        "reduce_rate": {"patience": 3 * extra},
        "early_stopping": {"patience": 8 * extra},
        "max_steps": max(80 * extra * interval, 3 * steps_per_epoch),
    }
