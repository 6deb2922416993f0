"""Fits the options that training data was read with to new files, which may be saved otherwise.

Options about meaning, such as `label_map`, always hold. Those about layout hold only where the
files bear them out, so that none of them eats a row or garbles one.
"""

import codecs
import contextlib
import logging
import re
import warnings
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from estimators.data import Dataset, Field
from estimators.data.formats.streams import streams_of
from estimators.data.fragments import fold
from estimators.errors import DataError

_logger = logging.getLogger(__name__)

Options = dict[str, Any]

_LAYOUT = ("format", "names", "skip_rows", "delimiter", "encoding", "decimal")
_NUMBER = re.compile(rb"\s*[+-]?[.,]?\d[\d.,]*([eE][+-]?\d+)?\s*")
_SAMPLE_ROWS = 200


def fit_options(
    files: Sequence[Path], stored: Options, given: Options, fields: Collection[str]
) -> Options:
    """Returns `Dataset`'s arguments.

    Args:
        files: The new files.
        stored: The arguments of the training data.
        given: What the user says of the new files, which is never doubted.
        fields: The model's fields, by which a header is known.
    """
    doubted = {name: stored[name] for name in _LAYOUT if stored.get(name) and name not in given}
    settled = {name: value for name, value in stored.items() if name not in _LAYOUT} | given
    if doubted.pop("format", None) == "tsv" and "delimiter" not in given:
        doubted.setdefault("delimiter", "\t")
    if not doubted:
        return settled
    label = settled.get("label") or []
    known = set(map(fold, fields or ([label] if isinstance(label, str) else label)))
    with _quietly():
        layouts = [_layout(file, doubted, settled, known) for file in files if file.stat().st_size]
    layout = _common(layouts)
    if skipped := layout.get("skip_rows"):
        _logger.info("Skipping to line %d, as in training; see `--set skip_rows`.", skipped + 1)
    return settled | layout


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def _common(layouts: list[tuple[Path, Options]]) -> Options:
    for file, layout in layouts:
        first, usual = layouts[0]
        if differing := [name for name in _LAYOUT if layout.get(name) != usual.get(name)]:
            raise DataError(
                f"{first} and {file} are not saved alike: they need different `{differing[0]}`. "
                f"Give them one at a time, or pass `--set {differing[0]}=...`."
            )
    return layouts[0][1] if layouts else {}


def _layout(
    file: Path, doubted: Options, settled: Options, known: set[str]
) -> tuple[Path, Options]:
    base = {}
    if "encoding" in doubted and not _tells_its_encoding(file, doubted["encoding"]):
        base["encoding"] = doubted["encoding"]
    for layout in _candidates(base, doubted):
        with contextlib.suppress(_Unreadable):
            dataset = Dataset(file, **(settled | layout))
            if _starts_well(dataset, known, sure=dataset.skip_rows >= doubted.get("skip_rows", 0)):
                return file, layout | _decimal(dataset, doubted)
    # Nothing fits, and reading it with nothing skipped says why.
    return file, base | {name: doubted[name] for name in ("names", "delimiter") if name in doubted}


def _candidates(base: Options, doubted: Options) -> Iterator[Options]:
    """Yields layouts: those with a header first, and those that skip less before the others."""
    for names in [{}, {"names": doubted["names"]}] if "names" in doubted else [{}]:
        for skipped in range(doubted.get("skip_rows", 0) + 1):
            for mark in [doubted["delimiter"], None] if "delimiter" in doubted else [None]:
                more = {"skip_rows": skipped, "delimiter": mark}
                yield base | names | {name: value for name, value in more.items() if value}


class _Unreadable(Exception):
    pass


def _starts_well(dataset: Dataset, known: set[str], *, sure: bool) -> bool:
    """Whether the first line is the header or, in a file without one, a row."""
    try:
        keys = [key for key in dataset.keys() if key]  # noqa: SIM118
        if dataset.names is None:
            return 2 * len(known & set(map(fold, keys))) > len(known)
        plain = dataset.replace(label=None, label_map=None, label_threshold=None, separators=None)
        fields = [Field(key, "string") for key in keys]
        block = next(plain.replace(names=keys).blocks(fields))
    except DataError as error:
        raise _Unreadable from error
    columns = [block.columns[field].slice(0, _SAMPLE_ROWS).to_pylist() for field in fields]
    is_row = _first_is_a_row(columns)
    if is_row is None and not sure:
        raise DataError(
            f"{dataset.source}: line {dataset.skip_rows + 1} may be a row or a header. The "
            "training data had lines to skip. Say how many this has, as in `--set skip_rows=0`."
        )
    return sure or bool(is_row)


def _first_is_a_row(columns: list[list[Any]]) -> bool | None:
    """Returns `None` if the values do not show whether they are a row's or a header's."""
    cells = [[_bytes(value) for value in column] for column in columns]
    numeric = [c for c in cells if any(c[1:]) and all(map(_NUMBER.fullmatch, filter(None, c[1:])))]
    if any(_NUMBER.fullmatch(c[0]) for c in numeric or cells):
        return True
    if any(c[0] for c in numeric):
        return False
    return True if any(c[0] and c[0] in c[1:] for c in cells) else None


def _bytes(value: Any) -> bytes:
    value = value[0] if isinstance(value, list) and value else value
    return value.encode() if isinstance(value, str) else value or b""


def _tells_its_encoding(file: Path, stored: str) -> bool:
    """Whether a file is UTF-16, UTF-32, or UTF-8 beyond ASCII, which the reader finds by itself."""
    if stored.startswith("utf"):
        return True
    for stream in streams_of(file):
        decoder = codecs.getincrementaldecoder("utf-8")()
        for data in stream.iter_bytes():
            if b"\0" in data[:1024]:
                return True
            if not data.isascii():
                with contextlib.suppress(UnicodeDecodeError):
                    decoder.decode(data)
                    return True
                return False
    return False


def _decimal(dataset: Dataset, doubted: Options) -> Options:
    """Keeps the stored decimal mark, unless the file's numbers show another beyond doubt."""
    if "decimal" not in doubted:
        return {}
    part = dataset._open().fragments[0]
    return {"decimal": part.style(part.keys()[0]).decimal or doubted["decimal"]}
