"""Sizes the `model` and `train` sections of a config to the number of rows."""

import dataclasses
import math
from typing import Any, NamedTuple

from estimators.starter.task import Task
from estimators.starter.yaml_text import Commented

_VALIDATION = 0.1
_RATE = 0.003
_AVERAGED_EPOCHS = 3
_LONGEST_EPOCH = 2000
"""A longer epoch is treated as several of this many steps."""

_GROUPS_IN_A_BATCH = 4
"""With room for so many large groups, little of a batch is padding."""

_FEW_ROWS = 8000
_MOST_MEMBERS = 8
_WORK = 1.2e12
"""Members are added while the forward passes of all epochs take fewer multiplications."""


class _Schedule(NamedTuple):
    """Weight decay takes `decay_epochs` to shrink a weight with no gradient by a factor of e."""

    units: tuple[int, ...]
    dropout: float
    epochs: int
    patience: int
    decay_epochs: int


# With few rows an epoch has few steps, and the validation loss is noisy.
_FOR_FEW_ROWS = _Schedule((192, 192, 192), dropout=0.1, epochs=100, patience=16, decay_epochs=100)
_FOR_MANY_ROWS = _Schedule((256, 256, 256), dropout=0.2, epochs=50, patience=6, decay_epochs=15)
# Target statistics have done most of the work, and a deeper network would fit their noise.
_FOR_IDS = _FOR_MANY_ROWS._replace(units=(256,), dropout=0.45)


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The settings for so many training `rows`, whose columns give `width` inputs.

    Attributes:
        group_rows: If the rows come in groups, the size of a large one.
        mostly_ids: Whether most inputs are target statistics of ids.
    """

    rows: int
    width: int
    group_rows: int = 1
    mostly_ids: bool = False

    @property
    def batch_size(self) -> int:
        power = round(math.log2(self.rows / 64))
        power = min(max(power, 5), 8 if self.rows < 100_000 else 10)
        return 2 ** max(power, math.ceil(math.log2(_GROUPS_IN_A_BATCH * self.group_rows)))

    @property
    def _schedule(self) -> _Schedule:
        if self.mostly_ids:
            return _FOR_IDS
        return _FOR_FEW_ROWS if self.rows < _FEW_ROWS else _FOR_MANY_ROWS

    @property
    def _epoch(self) -> int:
        steps = round(self.rows * (1 - _VALIDATION) / self.batch_size)
        return min(max(steps, 10), _LONGEST_EPOCH)

    def model(self, task: Task) -> dict[str, Any]:
        schedule = self._schedule
        units = list(schedule.units)
        weights = sum(a * b for a, b in zip([self.width, *units], units, strict=False))
        members = min(max(int(_WORK / (schedule.epochs * self.rows * weights)), 1), _MOST_MEMBERS)
        decay = float(f"{1 / (_RATE * schedule.decay_epochs * self._epoch):.2g}")
        return {
            "type": "EnsembleEstimator",
            "head": task.head,
            "members": Commented(members, "So many networks are trained, and then averaged."),
            "hidden_units": units,
            "dropout": 0.05 if task.head["type"] == "RegressionHead" else schedule.dropout,
            "optimizer": {
                "type": "adamw",
                "learning_rate": _RATE,
                "b2": 0.99,
                "weight_decay": decay,
            },
            "average_steps": _AVERAGED_EPOCHS * self._epoch,
        }

    def train(self) -> dict[str, Any]:
        epochs = max(min(self._schedule.epochs, 4_000_000 // self.rows), 3)
        refit = "Then it trains on those rows too, for this share of the steps that it needed."
        return {
            "validation": Commented(
                _VALIDATION, "A part of the training rows decides when to stop."
            ),
            "eval_every_steps": self._epoch,
            "early_stopping": {"patience": self._schedule.patience},
            "steps": epochs * max(self.rows // self.batch_size, self._epoch),
            "refit": Commented(0.3, refit),
        }
