"""Decides from the label what kind of problem this is."""

import dataclasses
import warnings
from typing import Any

import numpy as np

from estimators.errors import ConfigError, DataError
from estimators.starter.fields import why_not_numbers
from estimators.starter.sampling import MAX_CLASSES, Labels, Values

_MOST_OF_THE_VARIANCE = 0.8
_MOST_NUMBERED_CLASSES = 20
MOST_TARGETS = 12


@dataclasses.dataclass(frozen=True)
class Task:
    """What to predict.

    Attributes:
        summary: The task in words.
        data: Arguments of `Dataset`.
        head: The config of the head.
        targets: `[rows, n]` numbers that stand for the sampled labels, centred on 0.
    """

    summary: str
    data: dict[str, Any]
    head: dict[str, Any]
    targets: np.ndarray


def choose_task(
    label: Values, labels: Labels, threshold: float | None, classify: bool | None
) -> Task:
    """`classify` overrides the guess between classes and a quantity."""
    _check(label, labels, needs_numbers=threshold is not None or classify is False)
    numbers = label.numbers
    if numbers is not None and threshold is not None:
        return _above(label.key, numbers, threshold)
    if classify is None:
        few = len(labels.counts) <= _MOST_NUMBERED_CLASSES
        classify = numbers is None or ("integer" in label.flat and few)
    if classify or numbers is None:
        return _classes(label, labels)
    _warn_of_wild_label(label.key, numbers)
    summary = f"the number {label.key!r}"
    head = {"type": "RegressionHead", "label_normalizer": "standard"}
    return Task(summary, {}, head, _centred(_ranks(numbers)))


def ranking_task(label: Values, labels: Labels, threshold: float | None, group: str) -> Task:
    """Returns the task of ordering each group's rows by their label."""
    _check(label, labels, needs_numbers=True)
    numbers = np.asarray(label.numbers)
    if threshold is not None:
        task = _above(label.key, numbers, threshold)
    elif (lowest := min(numbers.min(), *labels.counts)) < 0:
        raise DataError(
            f"The label {label.key!r} goes down to {lowest:g}, and relevance starts at 0. Pass "
            "`--threshold` to say which labels are relevant."
        )
    else:
        task = Task(repr(label.key), {}, {}, _centred(_ranks(numbers)))
    summary = f"the order of the rows of each {group!r} by {task.summary}"
    return Task(summary, task.data | {"group_by": group}, {"type": "RankingHead"}, task.targets)


def _ranks(numbers: np.ndarray) -> np.ndarray:
    """Ranks keep a few huge labels from deciding which fields matter."""
    _, codes, counts = np.unique(numbers, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - counts / 2)[codes]


def _check(label: Values, labels: Labels, needs_numbers: bool) -> None:
    subject = f"The label {label.key!r}"
    if labels.widest > 1:
        raise DataError(
            f"{subject} has up to {labels.widest} values in a row, and `init` takes one. Write a "
            "config with a `MultiLabelHead`, or with `label_dimension`."
        )
    if len(labels.counts) < 2:
        state = "the same" if labels.counts else "missing"
        raise DataError(f"{subject} is {state} in every row. Choose another.")
    if not label.finite:
        raise DataError(f"{subject} is infinite, or too large for float32, in some row. Mend it.")
    if problem := why_not_numbers(label):
        raise DataError(f"{subject} {problem}.")
    if needs_numbers and label.numbers is None:
        raise ConfigError(
            f"{subject} holds text, such as {label.words(1)[0]!r:.80}, and `--group`, "
            "`--threshold` and `--regress` need numbers."
        )


def _warn_of_wild_label(key: str, numbers: np.ndarray) -> None:
    errors = np.square(numbers - numbers.mean(dtype=float))
    if errors.max() > _MOST_OF_THE_VARIANCE * errors.sum():
        warnings.warn(
            f"One label, {numbers[errors.argmax()]:g}, makes up most of the variance of {key!r}, "
            "and the model will mostly try to fit it. If it is a mistake, mend it.",
            stacklevel=4,
        )


def _above(key: str, numbers: np.ndarray, threshold: float) -> Task:
    if not numbers.min() <= threshold < numbers.max():
        raise ConfigError(
            f"The label {key!r} runs from {numbers.min():g} to {numbers.max():g}, so the threshold "
            f"{threshold:g} leaves one class. Choose one between them."
        )
    summary = f"whether {key!r} is above {threshold:g}"
    data = {"label_threshold": _plain(threshold)}
    return Task(summary, data, {"type": "BinaryClassHead"}, _centred(numbers > threshold))


def _classes(label: Values, labels: Labels) -> Task:
    if len(labels.counts) > MAX_CLASSES:
        raise DataError(
            f"The label {label.key!r} has more than {MAX_CLASSES:,} distinct values, which is too "
            "many classes for `init`. Check that it is the right field."
        )
    data: dict[str, Any] = {}
    classes = sorted(labels.counts)
    if label.numbers is None:
        if len(classes) == 2:  # The rarer class is the one that precision and recall are about.
            classes.sort(key=lambda word: -labels.counts[word])
        classes = [word.decode(errors="replace") for word in classes]
    else:
        classes = [_plain(number) for number in classes]
        spelled = [str(number) for number in classes]
        if not ("string" in label.flat and set(label.words()) <= set(spelled)):
            data["label_map"] = dict(zip(classes, spelled, strict=True))
    head: dict[str, Any] = {"type": "BinaryClassHead"}
    if len(classes) > 2:
        head = {"type": "MultiClassHead", "n_classes": len(classes)}
    if classes == list(range(len(classes))):
        data = {}
    else:
        head["label_vocabulary"] = [str(word) for word in classes]
    summary = f"which of {len(classes)} classes {label.key!r} is"
    if len(classes) == 2:
        summary = f"whether {label.key!r} is {classes[1]!r:.80}"
    elif label.numbers is not None:
        summary += " (if it is a quantity, run `init` with --regress)"
    codes = label.codes()
    commonest = np.argsort(-np.bincount(codes))[: MOST_TARGETS if len(classes) > 2 else 1]
    return Task(summary, data, head, _centred(codes[:, None] == commonest))


def _plain(number: float) -> float:
    return int(number) if number == int(number) else number


def _centred(targets: np.ndarray) -> np.ndarray:
    targets = targets.reshape(len(targets), -1).astype(np.float64)
    return targets - targets.mean(axis=0)
