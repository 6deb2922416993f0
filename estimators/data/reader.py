"""Decodes pieces into the fields that were asked for."""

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
from estimators.data.parts import Keys, Part, load_all
from estimators.data.plan import Piece, Selection, Task
from estimators.data.records import SOLE_LABEL, Field, Records
from estimators.data.source import Source
from estimators.data.text import BadValue
from estimators.errors import DataError, suggest


@dataclasses.dataclass(frozen=True)
class Rules:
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
        self, source: Source, fields: Sequence[Field], rules: Rules, selection: Selection
    ) -> None:
        self.source, self.fields, self.rules, self.selection = source, fields, rules, selection
        self._keys = {field: self._key(field) for field in fields}
        self._stored: dict[Part, dict[Field, str]] = {}
        previous = None
        for part in source.parts:
            alike = previous is not None and previous.layout == part.layout
            self._stored[part] = self._stored[previous] if previous and alike else self._find(part)
            previous = part
        self._check_separators(source.parts[0])

    def keys(self, part: Part) -> Keys:
        """Returns the names under which a part stores the fields."""
        return tuple(sorted(set(self._stored[part].values())))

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

    def _check_separators(self, part: Part) -> None:
        known = {*self._keys.values(), *self.rules.labels, *part.keys()}
        for key in self.rules.separators.keys() - known:
            warnings.warn(
                f"`separators` names {key!r}, which is no field. {suggest(key, part.keys())}",
                stacklevel=2,
            )

    def _find(self, part: Part) -> dict[Field, str]:
        stored = {}
        for field, key in self._keys.items():
            name = None if key is None else part.find(key)
            if name is not None:
                stored[field] = name
            if field.optional or name in part.keys():  # noqa: SIM118
                continue
            advice = suggest(key, part.keys())
            if not part.open_ended:
                raise DataError(f"{part.name} has no field {key!r}. {advice}{_header_advice(part)}")
            if part.keys():
                warnings.warn(
                    f"The first records of {part.name} have no {key!r}. {advice}", stacklevel=2
                )
        return stored

    def read(self, task: Task) -> Iterator[tuple[Records, np.ndarray]]:
        """Yields the records of each run of pieces of one layout, and how many each piece gave."""
        located = zip(task.pieces, task.loads, strict=True)
        for _, run in itertools.groupby(located, lambda item: item[0].part.layout):
            pieces, loads = zip(*run, strict=True)
            yield self._read(pieces, load_all(loads))

    def _read(self, pieces: Sequence[Piece], contents: list[Any]) -> tuple[Records, np.ndarray]:
        part = pieces[0].part
        starts = np.cumsum([0, *(piece.rows for piece in pieces)])
        places = [(piece.part, piece.row) for piece in pieces]

        def where(rows: np.ndarray, index: int) -> str:
            number = int(np.searchsorted(starts, rows[index], side="right")) - 1
            owner, first = places[number]
            return owner.where(first + int(rows[index] - starts[number]))

        rows = np.arange(starts[-1])
        try:
            raw = part.decode(contents, len(rows), self.keys(part))
        except BadValue as bad:
            raise DataError(f"{where(rows, bad.index)}: {bad.problem}") from None
        if any(piece.selected < piece.rows for piece in pieces):
            rows = rows[np.concatenate([self.selection.mask(piece) for piece in pieces])]

        def read(label: bool) -> dict[Field, pa.Array]:
            located = functools.partial(where, rows)
            return {
                field: self._column(part, field, raw, rows, located)
                for field in self.fields
                if field.label == label
            }

        columns = read(label=True)
        unlabelled = self._unlabelled(columns, len(rows), functools.partial(where, rows))
        if unlabelled.any():
            rows, kept = rows[~unlabelled], buffers.wrap(np.flatnonzero(~unlabelled))
            columns = {field: column.take(kept) for field, column in columns.items()}
        columns |= read(label=False)
        sparse = frozenset(f.key for f, name in self._stored[part].items() if name in part.sparse)
        records = Records(columns, len(rows), functools.partial(where, rows), sparse)
        return records, np.diff(np.searchsorted(rows, starts))

    def _column(
        self,
        part: Part,
        field: Field,
        raw: Mapping[str, pa.Array],
        rows: np.ndarray,
        where: Callable[[int], str],
    ) -> pa.Array:
        name, key, rules = self._stored[part].get(field), str(self._keys[field]), self.rules
        if name is None:
            return missing(field, len(rows))
        array = raw[name] if len(raw[name]) == len(rows) else raw[name].take(buffers.wrap(rows))
        style = self._style(part.style(name), field, key)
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


def _header_advice(part: Part) -> str:
    names = part.keys()
    if not part.style(names[0]).untyped:
        return ""
    if part.settings.names:
        fewer = len(names) < len(part.settings.names)
        return f" It has {len(names)} fields, fewer than `names` lists." if fewer else ""
    if len(names) == 1:
        return " Its lines read as one field each: is `delimiter=` needed?"
    return " If the first line is not the header, pass `skip_rows=` or `names=`."
