"""`starter_config`: from a data set and the name of its label to the text of a config."""

import os
import re
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from estimators.data import Dataset
from estimators.data.fragments import matching_names
from estimators.errors import ConfigError, DataError, suggest
from estimators.feature_column.numeric import check_date_format
from estimators.starter import fields, sections, yaml_text
from estimators.starter.evidence import gather_evidence
from estimators.starter.fields import Feature, Unused
from estimators.starter.sampling import HELD_OUT, Sample, missing_words, take_sample
from estimators.starter.task import Task, choose_task
from estimators.starter.yaml_text import Commented

_LEAST_ROWS = 30
_GIVES_AWAY = 0.9
_SUSPICIOUS = 0.5


def starter_config(
    source: str | os.PathLike[str],
    label: str,
    *,
    threshold: float | None = None,
    classes: bool | None = None,
    ignore: Iterable[str] = (),
    date_format: str | None = None,
    folder: str | os.PathLike[str] | None = None,
    **reading: Any,
) -> str:
    """Returns a commented config that trains on `source`, and warns of doubtful fields.

    Args:
        source: A file, folder or glob.
        label: The field to predict.
        threshold: Predicts whether the label is above this number.
        classes: Whether a numeric label names classes or is a quantity. Guessed if left out.
        ignore: Fields to leave out.
        date_format: How dates are written, as `strptime` takes it. Detected if left out.
        folder: Where the config will be saved. Left out, its path to the data is absolute.
        **reading: Arguments of `Dataset`, such as `names`.
    """
    check_date_format("--date-format", date_format)
    reading = {name: value for name, value in reading.items() if value}
    data = Dataset(source, **reading)
    stored = data.keys()
    label = _find(label, stored, "--label")
    ignored = [_find(key, stored, "--ignore") for key in ignore]
    keys = [key for key in dict.fromkeys(stored) if key != label and key not in ignored]
    sample = _sample(data, [key for key in keys if key], label)
    others = [values for key, values in sample.fields.items() if key != label]
    formats, problems = fields.find_date_formats(data, others, date_format)
    undated = [values for values in others if values.key not in {*formats, *problems}]
    separators = {own.key: found for own in undated if (found := fields.find_separator(own))}
    if separators:
        data = data.replace(separators=separators)
        sample = _sample(data, [key for key in keys if key], label)
    task = choose_task(sample.fields[label], sample.labels, threshold, classes)
    uses = [use for key in keys for use in _uses(key, sample, formats)]
    features = [use for use in uses if isinstance(use, Feature)]
    notes = _report([use for use in uses if isinstance(use, Unused)], ignored)
    notes += problems.values()
    notes += [
        f"The date {feature.key!r} is also a category, which knows it only as it is spelled here."
        for feature in features
        if feature.key in formats
    ]
    if not features:
        raise DataError(f"No field of {source} can help to predict {label!r}. {' '.join(notes)}")

    quantiles = min(max(sample.train_rows // 200, 8), 64)
    evidence = gather_evidence(features, task.targets, quantiles)
    notes += _leaks(_by_field(evidence.alone, features))
    used = dict.fromkeys([label, *(feature.field for feature in features)])
    notes += missing_words(data, [key for key in used if "string" in sample.fields[key].flat])
    columns = sections.Columns(features, evidence, quantiles)
    if split := {f.key: separators[f.key] for f in features if f.key in separators}:
        reading["separators"] = split
    where = {"train": _path_from(folder, os.fspath(source)), **reading, "label": label}
    return yaml_text.document(
        [f"Predicts {task.summary}, from {sample.labels.rows:,} rows.", *notes],
        {
            "model_dir": "runs/" + (re.findall(r"\w[\w-]*", Path(source).name) or ["model"])[0],
            "data": where | _data(sample, task),
            "columns": columns.entries,
            "model": sections.model_section(task, columns, sample.train_rows),
            "train": sections.train_section(sample.train_rows),
        },
    )


def _find(key: str, stored: Sequence[str], option: str) -> str:
    alike = matching_names(key, list(dict.fromkeys(stored)))
    if len(alike) != 1:
        raise ConfigError(
            f"{option} names {key!r}, which is no field. {suggest(key, stored)} If the first line "
            "is not the header, pass `--names` or `--skip-rows`."
        )
    return alike[0]


def _sample(data: Dataset, keys: list[str], label: str) -> Sample:
    sample = take_sample(data, keys, label)
    if sample.labels.counts and len(sample.fields[label].lengths) < _LEAST_ROWS * (1 - HELD_OUT):
        raise DataError(
            f"There are {sample.labels.rows - sample.labels.missing} labelled rows, and `init` "
            f"needs {_LEAST_ROWS} to hold some out. Write a config by hand."
        )
    return sample


def _uses(
    key: str, sample: Sample, formats: dict[str, fields.DateFormat]
) -> Sequence[Feature | Unused]:
    if key not in sample.fields:
        return [Unused(key, "is not one field of numbers or text" if key else "has no name")]
    values = sample.fields[key]
    if key not in formats:
        return [fields.classify(values)]
    parts = [own for own in fields.date_parts(values, formats[key]) if own.key not in sample.fields]
    return parts + fields.whole_date(values) or [fields.classify(values)]


def _report(unused: Sequence[Unused], ignored: Sequence[str]) -> list[str]:
    """Warns of the fields that are left out, and returns a comment for each reason."""
    by_reason = {"is ignored on request": list(ignored)} if ignored else {}
    for field in unused:
        by_reason.setdefault(field.reason, []).append(field.key)
        if field.warn:
            warnings.warn(f"{field.key!r} is left out: it {field.reason}.", stacklevel=3)
    return [
        f"Left out: {', '.join(map(repr, keys))}. {'Each' if keys[1:] else 'It'} {reason}."
        for reason, keys in by_reason.items()
    ]


def _by_field(alone: dict[str, float], features: Sequence[Feature]) -> dict[str, float]:
    """A date explains as much as its best part."""
    field_of = {feature.key: feature.field for feature in features}
    return {field_of[key]: alone[key] for key in sorted(alone, key=alone.__getitem__)}


def _leaks(alone: dict[str, float]) -> list[str]:
    """Warns of a field that explains nearly all, or far more than any other. Returns comments."""
    second = sorted([0.0, 0.0, *alone.values()])[-2]
    comments = [
        f"{key!r} {'gives' if share >= _GIVES_AWAY else 'may give'} the label away: alone it "
        f"explains {share:.0%} of it. If it is not known at the time of prediction, leave it out "
        "with --ignore."
        for key, share in alone.items()
        if share >= min(_GIVES_AWAY, max(_SUSPICIOUS, 3 * second))
    ]
    for comment in comments:
        warnings.warn(comment, stacklevel=3)
    return comments


def _path_from(folder: str | os.PathLike[str] | None, source: str) -> str:
    if "://" in source:
        return source
    absolute = os.path.abspath(os.path.expanduser(source))
    if folder is None or "://" in os.fspath(folder):
        return absolute
    relative = os.path.relpath(absolute, os.path.realpath(folder))
    return absolute if relative.startswith(os.path.join("..", "..", "..")) else relative


def _data(sample: Sample, task: Task) -> dict[str, Any]:
    section = dict(task.data)
    if missing := sample.labels.missing:
        section["skip_missing_labels"] = Commented(True, f"Rows with no label: {missing:,}.")
    comment = "Every fifth row is held out. That measures fit; to test a forecast, name a file."
    batch_size = sections.batch_size(sample.train_rows)
    return section | {
        "eval": Commented(HELD_OUT, comment),
        "batch_size": batch_size,
        "shuffle": True,
    }
