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
from estimators.data.batching import Cache, Position
from estimators.data.plan import HoldOut, Selection
from estimators.data.reader import Reader
from estimators.data.records import Field, Records
from estimators.data.rows import Rows
from estimators.data.source import OpenedSource, is_paths, open_files, open_table
from estimators.errors import ConfigError, DataError

_logger = logging.getLogger(__name__)

_START = Position()


@dataclasses.dataclass
class _Memory:
    """What a dataset remembers between calls."""

    source: OpenedSource | None = None
    counted_aloud: bool = False


@dataclasses.dataclass
class _Tally:
    selected: int = 0
    labelled: int = 0

    def __call__(self, selected: int, labelled: int) -> None:
        self.selected += selected
        self.labelled += labelled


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
        format: `csv`, `tsv`, `parquet`, `tfrecord` or a plug-in's. Detected if left out.
        names: The keys of the fields, for text files with no header.
        skip_rows: The number of lines to pass over at the top of each text file.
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

    def __post_init__(self) -> None:
        arguments.check(self)
        arguments.settings(self)
        arguments.rules(self)

    @functools.cached_property
    def _memory(self) -> _Memory:
        return _Memory()

    def __getstate__(self) -> dict[str, Any]:
        # Open files and locks cannot be copied, and a copy opens the source for itself.
        return {name: value for name, value in vars(self).items() if name != "_memory"}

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
        if copy.source is self.source and arguments.settings(copy) == arguments.settings(self):
            copy._memory.source = self._memory.source
        return copy

    def options(self) -> dict[str, Any]:
        """Returns, ready for JSON, the arguments with which to read other data like this."""
        settings, rules = arguments.settings(self), arguments.rules(self)
        options = {
            "label": self.label if isinstance(self.label, str) else list(rules.labels) or None,
            "batch_size": int(self.batch_size),
            "format": settings.format,
            "names": settings.names and list(settings.names),
            "skip_rows": settings.skip_rows,
            "delimiter": settings.delimiter,
            "na_values": None if rules.na_values is None else sorted(rules.na_values),
            "separators": rules.separators or None,
            "label_map": rules.label_maps or None,
            "label_threshold": rules.label_thresholds or None,
            "skip_missing_labels": rules.skip_missing_labels,
            "encoding": settings.encoding,
            "decimal": settings.decimal,
            "quoting": settings.quoting,
            "split": [split._asdict() for split in self._splits] or None,
        }
        return {name: value for name, value in options.items() if value is not None}

    @classmethod
    def from_options(cls, source: Any, options: Mapping[str, Any]) -> "Dataset":
        """Returns a dataset that reads `source` by another's `options()`."""
        given = dict(options)
        splits = tuple(HoldOut(**split) for split in given.pop("split", None) or ())
        return cls(source, **given)._with_splits(splits)

    def fingerprint(self) -> str:
        """Returns a text that is equal for datasets that give the same batches in each epoch."""
        settings = arguments.settings(self)
        order = (bool(self.shuffle), int(self.seed), settings.shuffle_buffer)
        described = json.dumps([self._open().digest, self.options(), order], sort_keys=True)
        return hashlib.sha256(described.encode()).hexdigest()[:32]

    def keys(self) -> list[str]:
        """Returns the names of the fields, labels included, as the first file has them."""
        return list(self._open().fragments[0].keys())

    def estimated_rows(self) -> int | None:
        """Returns about how many rows an epoch has, without reading them."""
        rows = sum(fragment.estimated_rows() for fragment in self._open().fragments)
        return int(Selection(self._splits).before(rows)) or None

    def blocks(self, fields: Sequence[Field]) -> Generator[Records, None, None]:
        """Yields `fields` of every row once, in order, some thousands of rows at a time."""
        reader, tally = self._reader(fields), _Tally()
        yield from batching.read_blocks(reader, tally)
        self._check_not_empty(reader, tally)
        self._count_aloud(reader, tally)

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
        seed = [int(self.seed) % 2**64, salt % 2**64, host, hosts]
        reader, tally, given = self._reader(fields, share), _Tally(), 0
        with threads.pool() as pool:
            batcher = batching.Batcher(
                reader,
                prepare,
                pool,
                cache or Cache(0),
                size,
                seed if self.shuffle and not ordered else None,
                blocks,
            )
            for epoch in itertools.islice(itertools.count(), start.epoch, epochs):
                position, tally = start if epoch == start.epoch else Position(epoch), _Tally()
                try:
                    for batch in batcher.epoch(position, tally):
                        given += 1
                        yield batch
                except GeneratorExit:
                    # A look at the first batch leaves the counting to the run that follows it.
                    if given > 1:
                        self._count_aloud(reader, tally)
                    raise
                self._count_aloud(reader, tally)
                if not tally.labelled and not position.row:
                    if hosts == 1:
                        self._check_not_empty(reader, tally)
                    return

    def _open(self) -> OpenedSource:
        memory = self._memory
        if is_paths(self.source):
            memory.source = open_files(self.source, arguments.settings(self))
        elif memory.source is None:
            memory.source = open_table(self.source, arguments.settings(self))
        return memory.source

    def _reader(self, fields: Sequence[Field], share: tuple[int, int] = (0, 1)) -> Reader:
        source = self._open()
        selection = Selection(self._splits).shared(source.fragments, *share)
        return Reader(source, fields, arguments.rules(self), selection)

    def _check_not_empty(self, reader: Reader, tally: _Tally) -> None:
        if tally.labelled:
            return
        if tally.selected:
            problem = f"has no row with a label: all {tally.selected:,} were skipped"
        elif any(fragment.estimated_rows() for fragment in reader.source.fragments):
            problem = "has too few rows to leave any on this side of the split"
        else:
            problem = "has a header but no rows"
        raise DataError(f"{reader.source.name} {problem}.")

    def _count_aloud(self, reader: Reader, tally: _Tally) -> None:
        if tally.selected > tally.labelled and not self._memory.counted_aloud:
            self._memory.counted_aloud = True
            _logger.warning(
                "%s: skipped %s of the %s rows read, whose label is missing.",
                reader.source.name,
                f"{tally.selected - tally.labelled:,}",
                f"{tally.selected:,}",
            )
