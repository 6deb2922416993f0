"""`Dataset`: a description of where examples are, and of how to read and batch them."""

import dataclasses
import functools
import hashlib
import itertools
import json
import logging
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, Literal

from estimators.data import arguments, batching, threads
from estimators.data.arguments import file_options, value_options
from estimators.data.batching import Cache, Position, RowCounts
from estimators.data.paths import is_paths
from estimators.data.plan import HoldOut, Selection
from estimators.data.reader import Reader
from estimators.data.records import Field, Records
from estimators.data.rows import Rows
from estimators.data.source import MemoryTable, OpenedSource, open_files
from estimators.errors import ConfigError, DataError

_logger = logging.getLogger(__name__)

_START = Position()


@dataclasses.dataclass
class _State:
    """What a dataset remembers between calls."""

    opened: OpenedSource | None = None
    logged_skips: bool = False
    logged_blank_rows: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """Examples in files or in memory. Nothing is read until they are needed.

    Args:
        source: A path, glob or folder, or a list of them; a pandas, polars or Arrow table; or a
            dict of arrays or lists.
        label: The label's key, or a list of keys for dict labels.
        batch_size: The number of examples in a step, over all devices.
        epochs: The number of passes, or `None` for ever. Left out, it is one, or as many as
            `steps` needs.
        shuffle: Whether to mix the rows anew in each epoch.
        seed: Decides that order.
        format: `csv`, `tsv`, `parquet`, `arrow`, `jsonl`, `tfrecord` or a plug-in's. Detected if
            left out.
        names: The keys of the fields, for text files with no header.
        skip_rows: The number of lines to pass over at the top of each text file.
        skip_footer: The number of lines to pass over at the end of each text file.
        allow_short_rows: Whether a row of text may lack its last fields, which are then missing.
        delimiter: What separates fields. Detected if left out.
        na_values: The spellings of a missing value, in place of the usual ones. A blank is one.
        separators: For each key that holds several values, what separates them.
        label_map: Each label as it is stored, to the label that the model takes.
        label_threshold: Makes the label 1 where it is above this number, and 0 elsewhere.
        skip_missing_labels: Whether to leave out and count rows with no label, or to refuse them.
        encoding: That of text files. Detected if left out.
        decimal: The decimal mark, `.` or `,`. Detected if left out.
        quoting: Whether `"` quotes a field.
        shuffle_buffer: The number of rows that are mixed in memory. Left out, at most 48 MB.
        cache_bytes: How much encoded input to keep, so that later epochs need not parse it.

    Example:
        >>> data = Dataset({"age": [31, 47, 22, 60], "rich": [0, 1, 0, 1]}, label="rich")
        >>> train, held_out = data.split(0.25)
        >>> age = Field("age", "integer")
        >>> [block.columns[age].to_pylist() for block in held_out.blocks([age])]
        [[60]]
    """

    source: Any
    label: str | Sequence[str] | None = None
    _: dataclasses.KW_ONLY
    batch_size: int = 256
    epochs: int | Literal["auto"] | None = "auto"
    shuffle: bool = False
    seed: int = 0
    format: str | None = None
    names: Sequence[str] | None = None
    skip_rows: int = 0
    skip_footer: int = 0
    allow_short_rows: bool = False
    delimiter: str | None = None
    na_values: Sequence[str | int | float] | str | None = None
    separators: Mapping[str, str] | None = None
    label_map: Mapping[Any, Any] | None = None
    label_threshold: float | Mapping[str, float] | None = None
    skip_missing_labels: bool = False
    encoding: str | None = None
    decimal: str | None = None
    quoting: bool = True
    shuffle_buffer: int | None = None
    cache_bytes: int = 96 << 20
    _splits: tuple[HoldOut, ...] = dataclasses.field(default=(), init=False, repr=False)
    _blank_rows: bool = dataclasses.field(default=False, init=False, repr=False)

    def __post_init__(self) -> None:
        arguments.check(self)

    @functools.cached_property
    def _state(self) -> _State:
        return _State()

    def __getstate__(self) -> dict[str, Any]:
        # Open files and locks cannot be copied, and a copy opens the source for itself.
        return {name: value for name, value in vars(self).items() if name != "_state"}

    def replace(self, **changes: Any) -> "Dataset":
        """Returns a dataset with some arguments changed, on the same side of any split."""
        return self._with_splits(self._splits, **changes)

    def split(self, fraction: float) -> tuple["Dataset", "Dataset"]:
        """Returns the rows to train on and the rows held out: every fifth, for 0.2."""
        holds = isinstance(fraction, float) and 1e-6 <= fraction <= 1 - 1e-6
        arguments.require(holds, "fraction", "between 0 and 1", fraction)
        return (
            self._with_splits((*self._splits, HoldOut(fraction, held_out=False))),
            self._with_splits((*self._splits, HoldOut(fraction, held_out=True))),
        )

    def _with_splits(self, splits: tuple[HoldOut, ...], **changes: Any) -> "Dataset":
        copy = dataclasses.replace(self, **changes)
        object.__setattr__(copy, "_splits", splits)
        object.__setattr__(copy, "_blank_rows", self._blank_rows)
        if copy.source is self.source and file_options(copy) == file_options(self):
            object.__setattr__(copy, "_state", _State(self._state.opened))
        return copy

    def options(self) -> dict[str, Any]:
        """Returns, ready for JSON, the arguments with which to read other data like this."""
        files = file_options(self)
        values = value_options(self)
        options = {
            "label": self.label if isinstance(self.label, str) else list(values.labels) or None,
            "batch_size": int(self.batch_size),
            "format": files.format,
            "names": files.names and list(files.names),
            "skip_rows": files.skip_rows,
            # Left out unless they are used, so that older fingerprints stay as they were.
            "skip_footer": files.skip_footer or None,
            "allow_short_rows": files.allow_short_rows or None,
            "delimiter": files.delimiter,
            "na_values": None if values.na_values is None else sorted(values.na_values),
            "separators": values.separators or None,
            "label_map": values.label_maps or None,
            "label_threshold": values.label_thresholds or None,
            "skip_missing_labels": values.skip_missing_labels,
            "encoding": files.encoding,
            "decimal": files.decimal,
            "quoting": files.quoting,
            "split": [split._asdict() for split in self._splits] or None,
        }
        return {name: value for name, value in options.items() if value is not None}

    @classmethod
    def from_options(cls, source: Any, options: Mapping[str, Any]) -> "Dataset":
        """Returns a dataset that reads `source` by another's `options()`."""
        given = dict(options)
        splits = tuple(HoldOut(**split) for split in given.pop("split", None) or ())
        dataset = cls(source, **given)
        object.__setattr__(dataset, "_splits", splits)
        return dataset

    def fingerprint(self) -> str:
        """Returns a text that is equal for datasets that give the same batches in each epoch.

        Of a table, and of files beyond the first 256 MB, it sees the size and an even sample.
        """
        source = self._open()
        order = (bool(self.shuffle), int(self.seed), file_options(self).shuffle_buffer)
        described = json.dumps([source.digest, self.options(), order], sort_keys=True)
        # The first release had no checksum, so what it stored is the start of this text.
        return hashlib.sha256(described.encode()).hexdigest()[:32] + source.checksum

    def keys(self) -> list[str]:
        """Returns the names of the fields, labels included, as the first file has them."""
        first = self._open().fragments[0]
        return [*first.keys, *first.partition]

    def estimated_rows(self) -> int | None:
        """Returns about how many rows an epoch has, without reading them."""
        rows = sum(fragment.estimated_rows() for fragment in self._open().fragments)
        return int(Selection(self._splits).before(rows)) or None

    def blocks(self, fields: Sequence[Field]) -> Generator[Records, None, None]:
        """Yields `fields` of every row once, in order, some thousands of rows at a time."""
        reader = self._reader(fields)
        counts = RowCounts()
        yield from batching.read_blocks(reader, counts)
        self._check_not_empty(reader, counts)
        self._log_skipped(reader, counts)

    def batches(
        self,
        fields: Sequence[Field],
        prepare: Callable[[Records], Rows],
        *,
        epochs: int | None,
        start: Position = _START,
        salt: int = 0,
        share: tuple[int, int] = (0, 1),
        cache: Cache | None = None,
        ordered: bool = False,
        blocks: int = 1,
    ) -> Iterator[tuple[Rows, Position]]:
        """Yields batches, each with the position of the next. They may be views: do not write.

        Args:
            fields: What to read.
            prepare: Encodes a block, before shuffling. Several threads call it at once.
            epochs: The epoch before which to stop, or `None` to go on for ever.
            start: Where to begin.
            salt: Changes the shuffled order, as `seed` does.
            share: `(i, n)` reads the `i`th of `n` even runs of rows, in batches of that part of
                `batch_size`.
            cache: Where to keep prepared blocks.
            ordered: Whether to ignore `shuffle`.
            blocks: How many blocks of rows in order one call to `prepare` may get. It changes the
                speed and the memory, and no batch.
        """
        if epochs is not None and start.epoch >= epochs:
            return
        host, hosts = share
        if self.batch_size < hosts:
            raise ConfigError(
                f"A batch of {self.batch_size} cannot be shared by {hosts} hosts. "
                "Raise `batch_size`."
            )
        size = self.batch_size // hosts + (host < self.batch_size % hosts)
        shuffled = self.shuffle and not ordered
        seed = [int(self.seed) % 2**64, salt % 2**64, host, hosts] if shuffled else None
        reader = self._reader(fields, share)
        given = 0
        with threads.pool() as pool:
            batcher = batching.Batcher(reader, prepare, pool, cache or Cache(0), size, seed, blocks)
            for epoch in itertools.islice(itertools.count(), start.epoch, epochs):
                position = start if epoch == start.epoch else Position(epoch)
                counts = RowCounts()
                try:
                    for batch in batcher.epoch(position, counts):
                        given += 1
                        yield batch
                except GeneratorExit:
                    # After a peek at the first batch, the run that follows logs the count.
                    if given > 1:
                        self._log_skipped(reader, counts)
                    raise
                self._log_skipped(reader, counts)
                if not counts.labelled and not position.row:
                    if hosts == 1:
                        self._check_not_empty(reader, counts)
                    return

    def _open(self) -> OpenedSource:
        state = self._state
        if is_paths(self.source):
            # The files may have changed. Keeping the result keeps their indexes if they have not.
            options = dataclasses.replace(file_options(self), blank_rows=self._blank_rows)
            state.opened = open_files(self.source, options)
        elif state.opened is None:
            state.opened = OpenedSource([MemoryTable(self.source, file_options(self))])
        return state.opened

    def _reader(self, fields: Sequence[Field], share: tuple[int, int] = (0, 1)) -> Reader:
        source = self._open()
        selection = Selection(self._splits).shared(source.fragments, *share)
        return Reader(source, fields, value_options(self), selection)

    def _check_not_empty(self, reader: Reader, counts: RowCounts) -> None:
        if counts.labelled:
            return
        if counts.selected:
            problem = f"has no row with a label: all {counts.selected:,} were skipped"
        elif any(fragment.estimated_rows() for fragment in reader.source.fragments):
            problem = "has too few rows to leave any on this side of the split"
        else:
            problem = "has a header but no rows"
        raise DataError(f"{reader.source.name} {problem}.")

    def _log_skipped(self, reader: Reader, counts: RowCounts) -> None:
        fragments = () if self._state.logged_blank_rows else reader.source.fragments
        if blank := sum(fragment.skipped_blank_rows() for fragment in fragments):
            self._state.logged_blank_rows = True
            _logger.warning(
                "%s: skipped %s lines of nothing but delimiters.", reader.source.name, f"{blank:,}"
            )
        if counts.selected > counts.labelled and not self._state.logged_skips:
            self._state.logged_skips = True
            _logger.warning(
                "%s: skipped %s of the %s rows read, whose label is missing.",
                reader.source.name,
                f"{counts.selected - counts.labelled:,}",
                f"{counts.selected:,}",
            )


def for_prediction(dataset: Dataset) -> Dataset:
    """Returns the dataset with its blank rows, so that predictions stay in step with the file.

    A side of a split is left as it is, since more rows would move others to the wrong side.
    """
    if not is_paths(dataset.source) or "split" in dataset.options():
        return dataset
    copy = dataset.replace()
    object.__setattr__(copy, "_blank_rows", True)
    return copy
