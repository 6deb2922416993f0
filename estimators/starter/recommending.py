"""`recommending_config`: from a log of events to the text of a config that trains SASRec."""

import math
import os
import warnings
from typing import Any

import numpy as np

from estimators.data import Dataset
from estimators.errors import ConfigError, DataError
from estimators.retrieval.events import Keys, read_events
from estimators.retrieval.log import Log
from estimators.starter import yaml_text
from estimators.starter.starting import as_written, find_field, name_of, path_from
from estimators.starter.yaml_text import Commented

_LEAST_USERS = 10
_MOST_VALIDATION_USERS = 30_000
_LARGEST_BATCH = 1024
_STEPS_BETWEEN_EVALUATIONS = (50, 1000)
_MOST_EVALUATIONS = 20
_MANY_REPEATS = 0.2


def recommending_config(
    source: str | os.PathLike[str],
    user: str,
    item: str,
    time: str | None = None,
    *,
    folder: str | os.PathLike[str] | None = None,
    name: str | None = None,
    **reading: Any,
) -> str:
    """Returns a commented config that recommends. The arguments are as in `starter_config`."""
    data = Dataset(source, **reading)
    stored = data.keys()
    keys = Keys(
        find_field(user, stored, "--user"),
        find_field(item, stored, "--item"),
        None if time is None else find_field(time, stored, "--time"),
    )
    if len(set(keys)) < len(keys):
        raise ConfigError("--user, --item and --time must each name a field of its own.")
    log, _ = Log.empty(keys).extended(read_events(data, keys))
    events = len(log.item_ids)
    users = int((log.histories.lengths > 2).sum())
    if users < _LEAST_USERS:
        raise DataError(
            f"{users} users have three events or more, and `init` needs {_LEAST_USERS} to learn "
            "from and to validate on. Check --user, or write a config by hand."
        )
    batch_size = min(max(2 ** round(math.log2(events / 64)), 64), _LARGEST_BATCH)
    period = int(np.clip(2 * events // batch_size, *_STEPS_BETWEEN_EVALUATIONS))
    summary = (
        f"Recommends {len(log.items):,} items, from {events:,} events of {len(log.users):,} users."
    )
    return yaml_text.document(
        [summary, *_notes(log, stored)],
        {
            "model_dir": f"runs/{name or name_of(source)}",
            "data": {
                "train": path_from(folder, os.fspath(source)),
                **as_written(reading, folder),
                "batch_size": batch_size,
            },
            "model": _model(keys),
            "train": _train(keys, users, period, events // batch_size),
        },
    )


def _notes(log: Log, stored: list[str]) -> list[str]:
    notes = []
    if log.keys.time is None:
        notes.append("Each user's rows are taken to be oldest first. If they are not, pass --time.")
    if others := [key for key in stored if key not in log.keys]:
        notes.append(f"Left out: {', '.join(map(repr, others))}. Each row counts as one event.")
    pairs = log.user_ids.astype(np.int64) * len(log.items) + log.item_ids
    if (repeats := 1 - len(np.unique(pairs)) / len(pairs)) > _MANY_REPEATS:
        notes.append(
            f"{repeats:.0%} of the events repeat an item of their user, and lists leave such items "
            "out. To recommend them again, set `exclude_seen: false` under `model`."
        )
        warnings.warn(notes[-1], stacklevel=3)
    return notes


def _model(keys: Keys) -> dict[str, Any]:
    faster = "An item's vector moves only in the steps that have it, so it moves further."
    return {
        "type": "SASRecEstimator",
        "user_key": keys.user,
        "item_key": keys.item,
        **({"time_key": keys.time} if keys.time else {}),
        "dimension": 64,
        "max_length": Commented(50, "A user is known by so many of the latest events."),
        "blocks": 1,
        "dropout": 0.2,
        "topn": [10, 100],
        "optimizer": {"type": "adam", "learning_rate": 0.003},
        "embedding_lr_multipliers": Commented({f"embeddings/{keys.item}_embedding": 3}, faster),
    }


def _train(keys: Keys, users: int, period: int, epoch: int) -> dict[str, Any]:
    fraction = min(float(f"{_MOST_VALIDATION_USERS / users:.2g}"), 1)
    validation = {"fraction": fraction, "last_of": keys.user}
    validation |= {"by": keys.time} if keys.time else {}
    refit = "Then it trains on those events too, for this share of the steps that it needed."
    return {
        "validation": Commented(validation, "The users' last events decide when to stop."),
        "eval_every_steps": period,
        # Longer lists hit more often, so their score is less noisy.
        "early_stopping": {"metric": "ndcg@100", "patience": 3},
        "max_steps": max(_MOST_EVALUATIONS * period, 5 * epoch),
        "refit": Commented(0.3, refit),
    }
