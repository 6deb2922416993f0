"""Chooses the model and how to train it, from the number of training rows."""

import math
from typing import Any

from estimators.starter.columns import Columns
from estimators.starter.task import Task
from estimators.starter.yaml_text import Commented

_VALIDATION = 0.1
_FEW_ROWS = 2000
_RATE = 0.01
_DECAY_EPOCHS = 5
"""Weight decay takes this many epochs to shrink a weight with no gradient by a factor of e."""

_MULTIPLIERS = {"ranges": 0.4, "codes": 8}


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
