"""Decodes chunks into the fields that were asked for."""

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from estimators.data import buffers, labels
from estimators.data.convert import Style, convert, describe, missing
from estimators.data.fragments import Fragment, Keys, load_all
from estimators.data.plan import Chunk, Selection, Task
from estimators.data.records import SOLE_LABEL, Field, Records
from estimators.data.source import OpenedSource
from estimators.data.text import BadValue
from estimators.errors import DataError, suggest


@dataclasses.dataclass(frozen=True)
class ValueOptions:
    """The arguments of `Dataset` that decide what a stored value means, by key."""

    labels: tuple[str, ...]
    na_values: frozenset[str] | None
    separators: Mapping[str, str]
    label_maps: Mapping[str, Mapping[str, Any]]
    label_thresholds: Mapping[str, float]
    skip_missing_labels: bool


class Reader:
    """Reads `fields` from the selected rows of a source. Any thread may call `read`."""

    def __init__(
        self,
        source: OpenedSource,
        fields: Sequence[Field],
        rules: ValueOptions,
        selection: Selection,
    ) -> None:
        self.source, self.fields, self.rules, self.selection = source, fields, rules, selection
        self._keys = {field: self._key(field) for field in fields}
        self._stored: dict[Fragment, dict[Field, str]] = {}
        previous = None
        for fragment in source.fragments:
            alike = previous is not None and previous.layout == fragment.layout
            self._stored[fragment] = (
                self._stored[previous] if previous and alike else self._find(fragment)
            )
            previous = fragment
        self._check_separators(source.fragments[0])

    def keys(self, fragment: Fragment) -> Keys:
        """Returns the names under which a fragment stores the fields."""
        return tuple(sorted(set(self._stored[fragment].values())))

    def _key(self, field: Field) -> str | None:
        known = self.rules.labels
        if not field.label or field.key in known:
            return field.key
        if field.key == SOLE_LABEL and len(known) == 1:
            return known[0]
        if field.optional:
            return None
        if not known:
            raise DataError("The Dataset has no label. Name its field, with `label=`.")
        if field.key == SOLE_LABEL:
            raise DataError(f"The model takes one label, but `label` lists {list(known)}.")
        raise DataError(f"The model needs the label {field.key!r}, but `label` is {list(known)}.")

    def _check_separators(self, fragment: Fragment) -> None:
        known = {*self._keys.values(), *self.rules.labels, *fragment.keys()}
        for key in self.rules.separators.keys() - known:
            warnings.warn(
                f"`separators` names {key!r}, which is no field. {suggest(key, fragment.keys())}",
                stacklevel=2,
            )

    def _find(self, fragment: Fragment) -> dict[Field, str]:
        stored = {}
        for field, key in self._keys.items():
            name = None if key is None else fragment.find(key)
            if name is not None:
                stored[field] = name
            if field.optional or name in fragment.keys():  # noqa: SIM118
                continue
            advice = suggest(key, fragment.keys())
            if not fragment.open_ended:
                raise DataError(
                    f"{fragment.name} has no field {key!r}. {advice}{_header_advice(fragment)}",
                    value=key,
                )
            if fragment.keys():
                warnings.warn(
                    f"The first records of {fragment.name} have no {key!r}. {advice}", stacklevel=2
                )
        return stored

    def read(self, task: Task) -> Iterator[tuple[Records, np.ndarray]]:
        """Yields the records of each run of chunks of one layout, and how many each chunk gave."""
        located = zip(task.chunks, task.loads, strict=True)
        for _, run in itertools.groupby(located, lambda item: item[0].fragment.layout):
            chunks, loads = zip(*run, strict=True)
            yield self._read(chunks, load_all(loads))

    def _read(self, chunks: Sequence[Chunk], contents: list[Any]) -> tuple[Records, np.ndarray]:
        fragment = chunks[0].fragment
        starts = np.cumsum([0, *(chunk.rows for chunk in chunks)])
        places = [(chunk.fragment, chunk.row) for chunk in chunks]

        def where(rows: np.ndarray, index: int) -> str:
            number = int(np.searchsorted(starts, rows[index], side="right")) - 1
            owner, first = places[number]
            return owner.where(first + int(rows[index] - starts[number]))

        rows = np.arange(starts[-1])
        try:
            raw = fragment.decode(contents, len(rows), self.keys(fragment))
        except BadValue as bad:
            raise DataError(f"{where(rows, bad.index)}: {bad.problem}") from None
        if any(chunk.selected < chunk.rows for chunk in chunks):
            rows = rows[np.concatenate([self.selection.mask(chunk) for chunk in chunks])]

        def read(label: bool) -> dict[Field, pa.Array]:
            located = functools.partial(where, rows)
            return {
                field: self._column(fragment, field, raw, rows, located)
                for field in self.fields
                if field.label == label
            }

        columns = read(label=True)
        unlabelled = self._unlabelled(columns, len(rows), functools.partial(where, rows))
        if unlabelled.any():
            rows, kept = rows[~unlabelled], buffers.wrap(np.flatnonzero(~unlabelled))
            columns = {field: column.take(kept) for field, column in columns.items()}
        columns |= read(label=False)
        sparse = frozenset(
            f.key for f, name in self._stored[fragment].items() if name in fragment.sparse
        )
        records = Records(columns, len(rows), functools.partial(where, rows), sparse)
        return records, np.diff(np.searchsorted(rows, starts))

    def _column(
        self,
        fragment: Fragment,
        field: Field,
        raw: Mapping[str, pa.Array],
        rows: np.ndarray,
        where: Callable[[int], str],
    ) -> pa.Array:
        name, key, rules = self._stored[fragment].get(field), str(self._keys[field]), self.rules
        if name is None:
            return missing(field, len(rows))
        array = raw[name] if len(raw[name]) == len(rows) else raw[name].take(buffers.wrap(rows))
        style = self._style(fragment.style(name), field, key)
        read = None
        if field.label and key in rules.label_maps:
            read = functools.partial(
                labels.read_mapped, field=field, style=style, label_map=rules.label_maps[key]
            )
        elif field.label and key in rules.label_thresholds:
            read = functools.partial(
                labels.read_above, field=field, style=style, threshold=rules.label_thresholds[key]
            )
        return convert(array, field, style, where, name=key, read=read)

    def _style(self, style: Style, field: Field, key: str) -> Style:
        return dataclasses.replace(
            style,
            plain=style.plain and not (field.label and field.kind in ("float", "number")),
            na_values=self.rules.na_values,
            separator=self.rules.separators.get(key),
        )

    def _unlabelled(
        self, columns: Mapping[Field, pa.Array], size: int, where: Callable[[int], str]
    ) -> np.ndarray:
        """Flags the rows to skip for want of a label, or refuses the first if none may be."""
        skip, flagged = self.rules.skip_missing_labels, np.zeros(size, bool)
        for field, column in columns.items():
            key = self._keys[field]
            if field.optional:
                continue
            absent = labels.missing_rows(
                column, empty_too=skip and key not in self.rules.separators
            )
            if not skip and absent.any():
                raise DataError(
                    f"{where(int(absent.argmax()))}: {describe(field, key)} is missing. "
                    "Mend the row, or pass `skip_missing_labels=True` to leave such rows out."
                )
            flagged |= absent
        return flagged


def _header_advice(fragment: Fragment) -> str:
    names = fragment.keys()
    if not fragment.style(names[0]).untyped:
        return ""
    if fragment.settings.names:
        fewer = len(names) < len(fragment.settings.names)
        return f" It has {len(names)} fields, fewer than `names` lists." if fewer else ""
    if len(names) == 1:
        return " Its lines read as one field each: is `delimiter=` needed?"
    return " If the first line is not the header, pass `skip_rows=` or `names=`."
