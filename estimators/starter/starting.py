"""`starter_config`: from a data set and the name of its label to the text of a config."""

import os
import re
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from estimators.data import Dataset
from estimators.data.dataset import group_index, partition_keys
from estimators.data.fragments import matching_names
from estimators.errors import ConfigError, DataError, suggest
from estimators.feature_column.numeric import check_date_format
from estimators.starter import fields, yaml_text
from estimators.starter.columns import Columns
from estimators.starter.evidence import Evidence, gather_evidence
from estimators.starter.fields import Feature, Role, Unused
from estimators.starter.recipe import Recipe
from estimators.starter.sampling import HELD_OUT, Sample, missing_words, take_sample
from estimators.starter.task import MOST_TARGETS, Task, choose_task, ranking_task
from estimators.starter.yaml_text import Commented

_LEAST_ROWS = 30
_LEAST_GROUPS = 15
_GIVES_AWAY = 0.9
_SUSPICIOUS = 0.5
_MOST_ROWS_FOR_STATISTICS = 500_000


def starter_config(
    source: str | os.PathLike[str],
    label: str,
    *,
    group: str | None = None,
    threshold: float | None = None,
    classes: bool | None = None,
    ignore: Iterable[str] = (),
    categories: Iterable[str] = (),
    numbers: Iterable[str] = (),
    date_format: str | None = None,
    folder: str | os.PathLike[str] | None = None,
    name: str | None = None,
    **reading: Any,
) -> str:
    """Returns a commented config that trains on `source`, and warns of doubtful fields.

    Args:
        source: A file, folder or glob.
        label: The field to predict.
        group: Ranks the rows that share a value of this field, such as the query.
        threshold: Predicts whether the label is above this number.
        classes: Whether a numeric label names classes or is a quantity. Guessed if left out.
        ignore: Fields to leave out.
        categories: Fields to treat as categories, whatever they look like.
        numbers: Fields to treat as quantities, likewise.
        date_format: How dates are written, as `strptime` takes it. Detected if left out.
        folder: Where the config will be saved. Left out, its path to the data is absolute.
        name: That of the model's folder under `runs`. Left out, it is named after the data.
        **reading: Arguments of `Dataset`, such as `names`.
    """
    check_date_format("--date-format", date_format)
    data = Dataset(source, **reading)
    reading = as_written(reading, folder)
    stored = data.keys()
    label = find_field(label, stored, "--label")
    ignored = [find_field(key, stored, "--ignore") for key in ignore]
    if group is not None:
        group = find_field(group, stored, "--group")
        _check_ranking(label, group, classes)
        data = data.replace(group_by=group)
    group_rows = _large_group(data)
    keys = [key for key in dict.fromkeys(stored) if key not in (label, group, *ignored)]
    sample = _sample(data, [key for key in keys if key], label)
    told = _told_roles(categories, numbers, sample, keys)
    others = [values for key, values in sample.fields.items() if key not in (label, *told)]
    formats, problems = fields.find_date_formats(data, others, date_format)
    undated = [values for values in others if values.key not in {*formats, *problems}]
    separators = {own.key: found for own in undated if (found := fields.find_separator(own))}
    if separators:
        data = data.replace(separators=separators)
        sample = _sample(data, [key for key in keys if key], label)
    if group is None:
        task = choose_task(sample.fields[label], sample.labels, threshold, classes)
    else:
        task = ranking_task(sample.fields[label], sample.labels, threshold, group)
    uses = [use for key in keys for use in _uses(key, sample, formats, told.get(key))]
    # A lake's later folders have other dates, so its date would only ever be an unknown word.
    days = formats.keys() & partition_keys(data)
    features = [use for use in uses if isinstance(use, Feature) and use.key not in days]
    notes = _report([use for use in uses if isinstance(use, Unused)], ignored)
    notes += problems.values()
    notes += [
        f"The date {feature.key!r} is also a category, to which other dates and spellings are new."
        for feature in features
        if feature.key in formats
    ]
    if not features:
        raise DataError(f"No field of {source} can help to predict {label!r}. {' '.join(notes)}")

    evidence = gather_evidence(features, task.targets, quantities=told)
    notes += _leaks(_by_field(evidence.alone, features))
    used = dict.fromkeys([label, *(feature.field for feature in features)])
    notes += missing_words(data, [key for key in used if "string" in sample.fields[key].flat])
    notes += [
        f"{key!r} is taken for an id, since its size says little. If not, pass --number."
        for key in evidence.ids
    ]
    columns = Columns(features, evidence, _wants_statistics(sample, task, evidence))
    recipe = Recipe(sample.train_rows, columns.width, group_rows, columns.mostly_ids)
    if split := {f.key: separators[f.key] for f in features if f.key in separators}:
        reading["separators"] = split
    where = {"train": path_from(folder, os.fspath(source)), **reading, "label": label}
    return yaml_text.document(
        [f"Predicts {task.summary}, from {sample.labels.rows:,} rows.", *notes],
        {
            "model_dir": f"runs/{name or name_of(source)}",
            "data": where | _data(sample, task, recipe.batch_size),
            "columns": columns.entries,
            "model": recipe.model(task),
            "train": recipe.train(),
        },
    )


def find_field(key: str, stored: Sequence[str], option: str) -> str:
    alike = matching_names(key, list(dict.fromkeys(stored)))
    if len(alike) != 1:
        raise ConfigError(
            f"{option} names {key!r}, which is no field. {suggest(key, stored)} If the first line "
            "is not the header, pass `--names` or `--skip-rows`."
        )
    return alike[0]


def _check_ranking(label: str, group: str, classes: bool | None) -> None:
    if group == label:
        raise ConfigError(f"{label!r} is named by both --label and --group. Choose two fields.")
    if classes is not None:
        raise ConfigError("With --group the model ranks. Leave out --classify and --regress.")


def _large_group(data: Dataset) -> int:
    """Returns a size that nine groups in ten stay within, if there are enough to learn from."""
    if (index := group_index(data)) is None:
        return 1
    if (count := (index.sizes > 1).sum()) < _LEAST_GROUPS:
        raise DataError(
            f"{count} values of {data.group_by!r} have more than one row, and `init` needs "
            f"{_LEAST_GROUPS} such groups to hold some out. Check that it is the right field."
        )
    return int(np.quantile(index.sizes, 0.9))


def _told_roles(
    categories: Iterable[str], numbers: Iterable[str], sample: Sample, keys: Sequence[str]
) -> dict[str, Role]:
    """Returns the role of each field that the user has named, if its values allow that role."""
    told: dict[str, Role] = {}
    for role, names in ((Role.CATEGORY, categories), (Role.NUMBER, numbers)):
        option = f"--{role.name.lower()}"
        for key in (find_field(name, keys, option) for name in names):
            if told.setdefault(key, role) != role:
                raise ConfigError(f"{key!r} is named by both --category and --number. Keep one.")
            values = sample.fields.get(key)
            if values and role == Role.NUMBER and values.numbers is None:
                raise DataError(f"{option} names {key!r}, but {values.not_numbers}")
            if values and role == Role.CATEGORY and values.flat.keys() == {"float"}:
                raise DataError(f"{option} names {key!r}, which holds fractions. Store it as text.")
    return told


def _wants_statistics(sample: Sample, task: Task, evidence: Evidence) -> bool:
    """They grow with the rows and the classes, and they say nothing of rows that are all alike."""
    is_small = sample.train_rows <= _MOST_ROWS_FOR_STATISTICS
    has_few_classes = task.head.get("n_classes", 2) <= MOST_TARGETS
    return is_small and has_few_classes and evidence.distinct_share > 0.5


def _sample(data: Dataset, keys: list[str], label: str) -> Sample:
    sample = take_sample(data, keys, label)
    if sample.labels.counts and len(sample.fields[label].lengths) < _LEAST_ROWS * (1 - HELD_OUT):
        raise DataError(
            f"There are {sample.labels.rows - sample.labels.missing} labelled rows, and `init` "
            f"needs {_LEAST_ROWS} to hold some out. Write a config by hand."
        )
    return sample


def _uses(
    key: str, sample: Sample, formats: dict[str, fields.DateFormat], told: Role | None
) -> Sequence[Feature | Unused]:
    if key not in sample.fields:
        return [Unused(key, "is not one field of numbers or text" if key else "has no name")]
    values = sample.fields[key]
    if key not in formats:
        return [fields.classify(values, told)]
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


def name_of(source: str | os.PathLike[str]) -> str:
    """Returns the last name in a path, passing over wildcards and partitions such as `dt=1`."""
    parts = [part for part in Path(os.path.abspath(source)).parts if "=" not in part]
    names = [found[0] for part in parts if (found := re.match(r"\w+(-\w+)*", part))]
    return names[-1] if names else "model"


def as_written(reading: dict[str, Any], folder: str | os.PathLike[str] | None) -> dict[str, Any]:
    """Returns the arguments of `Dataset` that a config in `folder` has to state."""
    stated = {key: own for key, own in reading.items() if own != getattr(Dataset, key)}
    if sides := stated.get("join"):
        if not all(isinstance(side, str | os.PathLike) for side in sides.values()):
            raise ConfigError("`init` takes a side table as one file, folder or glob: KEY=FILE.")
        stated["join"] = {key: path_from(folder, os.fspath(own)) for key, own in sides.items()}
    return stated


def path_from(folder: str | os.PathLike[str] | None, source: str) -> str:
    if "://" in source:
        return source
    absolute = os.path.abspath(os.path.expanduser(source))
    if folder is None or "://" in os.fspath(folder):
        return absolute
    relative = os.path.relpath(absolute, os.path.realpath(folder))
    return absolute if relative.startswith(os.path.join("..", "..", "..")) else relative


def _data(sample: Sample, task: Task, batch_size: int) -> dict[str, Any]:
    section = dict(task.data)
    if missing := sample.labels.missing:
        section["skip_missing_labels"] = Commented(True, f"Rows with no label: {missing:,}.")
    unit = "group" if "group_by" in section else "row"
    comment = f"Every fifth {unit} is held out. That measures fit; to test a forecast, name a file."
    return section | {
        "eval": Commented(HELD_OUT, comment),
        "batch_size": batch_size,
        "shuffle": True,
    }
