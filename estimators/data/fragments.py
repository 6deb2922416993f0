"""What every format offers: a table cut into chunks, to be read in order or at random."""

import abc
import dataclasses
import functools
import itertools
import re
import tempfile
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from estimators.data.convert import Style, simplify
from estimators.errors import DataError

Keys = tuple[str, ...]
Load = Callable[[], Any]
"""Returns a chunk's undecoded content. Any thread may call it."""

_WINDOW_BYTES = 48 << 20
_CHUNKS_PER_WINDOW = 128
_STORE_MEMORY_BYTES = 8 << 20


@dataclasses.dataclass(frozen=True)
class FileOptions:
    """The arguments of `Dataset` that decide how a source is cut into rows, fields and chunks."""

    format: str | None = None
    names: tuple[str, ...] | None = None
    labels: tuple[str, ...] = ()
    skip_rows: int = 0
    delimiter: str | None = None
    separators: frozenset[str] = frozenset()
    quoting: bool = True
    encoding: str | None = None
    decimal: str | None = None
    shuffle_buffer: int | None = None


@dataclasses.dataclass(slots=True)
class Span:
    """A `Load` that calls `read(start, size)`, and that can be joined with its neighbours."""

    read: Callable[[int, int], Any]
    start: int
    size: int

    def __call__(self) -> Any:
        return self.read(self.start, self.size)

    def precedes(self, other: "Span") -> bool:
        return self.start + self.size == other.start and self.read == other.read


def load_all(loads: Sequence[Load]) -> list[Any]:
    """Returns the content of some chunks, with that of adjacent spans as one."""
    joined: list[Load] = []
    for load in loads:
        last = joined[-1] if joined else None
        if isinstance(last, Span) and isinstance(load, Span) and last.precedes(load):
            joined[-1] = Span(last.read, last.start, last.size + load.size)
        else:
            joined.append(load)
    return [load() for load in joined]


class TempStore:
    """Holds chunks that cannot be reached by seeking: in memory, and then in a temporary file."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_STORE_MEMORY_BYTES)  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def put(self, data: Any) -> tuple[int, int]:
        """Stores bytes, and returns the arguments with which `get` finds them."""
        try:
            with self._lock:
                return self._file.seek(0, 2), self._file.write(data)
        except OSError as error:
            raise DataError(
                f"The input is being unpacked into {tempfile.gettempdir()}, "
                f"which failed ({error}). Point TMPDIR at a folder with more room."
            ) from None

    def get(self, offset: int, size: int) -> bytes:
        with self._lock:
            self._file.seek(offset)
            return self._file.read(size)

    def put_batches(self, batches: Iterable[pa.RecordBatch], chunk_rows: int) -> np.ndarray:
        """Stores batches in chunks, and returns the offset, size and row count of each chunk."""
        places = []
        for batch in map(_simplified, batches):
            for start in range(0, len(batch), chunk_rows):
                chunk = batch.slice(start, chunk_rows)
                sink = pa.BufferOutputStream()
                with pa.ipc.new_stream(sink, chunk.schema) as writer:
                    writer.write_batch(chunk)
                places.append((*self.put(sink.getvalue()), len(chunk)))
        return np.array(places)

    def get_batch(self, place: np.ndarray) -> pa.RecordBatch:
        offset, size, _ = place.tolist()
        return pa.ipc.open_stream(self.get(offset, size)).read_next_batch()


def columns_of(batches: Sequence[pa.RecordBatch], keys: Keys) -> dict[str, pa.Array]:
    """Joins batches of one schema, and returns their columns by name."""
    if len(batches) > 1 and keys:
        batches = [pa.concat_batches([_simplified(batch) for batch in batches])]
    return dict(zip(batches[0].schema.names, batches[0].columns, strict=True))


def _simplified(batch: pa.RecordBatch) -> pa.RecordBatch:
    columns = [simplify(column) for column in batch.columns]
    return pa.record_batch(columns, batch.schema.names) if columns else batch


class Fragment(abc.ABC):
    """A file, a row group or a table in memory.

    Attributes:
        layout: Equal among fragments whose chunks one `decode` call can take together.
        row_bytes: About how large a row is.
        open_ended: Whether rows may hold keys that `keys` does not list.
        sparse: The keys that came as sparse tensors.
    """

    name: str
    layout: Hashable
    row_bytes: float
    open_ended = False
    sparse: frozenset[str] = frozenset()

    def __init__(self, settings: FileOptions) -> None:
        self.settings = settings

    @property
    def window_rows(self) -> int:
        """How many rows are shuffled together."""
        fitting = min(max(int(_WINDOW_BYTES / max(self.row_bytes, 1)), 64), 1 << 19)
        return self.settings.shuffle_buffer or 1 << (fitting.bit_length() - 1)

    @property
    def chunk_rows(self) -> int:
        return min(max(self.window_rows // _CHUNKS_PER_WINDOW, 1), 1024)

    def find(self, key: str) -> str | None:
        """Returns the name under which a key is stored here, which may be in another case."""
        names = self.keys()
        if key in names:
            matches = [name for name in names if name == key]
        else:
            matches = [name for name in names if fold(name) == fold(key)]
        if len(matches) > 1:
            raise DataError(f"{self.name} has several fields named {key!r}: {matches}. Rename one.")
        return matches[0] if matches else None

    def style(self, key: str) -> Style:
        return Style(decimal=self.settings.decimal)

    def walk(self, keys: Keys, together: int) -> Iterator[tuple[int, Callable[[], Load]]]:
        """Yields each chunk's size, and a function to call before going on if it is wanted.

        `together` is how many chunks will be decoded at once.
        """
        for number, rows in enumerate(self.counts().tolist()):
            yield rows, functools.partial(self.locate, number, keys)

    @abc.abstractmethod
    def keys(self) -> list[str]: ...

    @abc.abstractmethod
    def estimated_rows(self) -> int: ...

    @abc.abstractmethod
    def counts(self, *, shuffling: bool = False) -> np.ndarray:
        """Returns the number of rows in each chunk. `shuffling` says that all will be located."""

    @abc.abstractmethod
    def locate(self, number: int, keys: Keys) -> Load:
        """Makes any chunk ready to load."""

    @abc.abstractmethod
    def decode(self, chunks: Sequence[Any], rows: int, keys: Keys) -> Mapping[str, pa.Array]:
        """Returns the columns of loaded chunks as they are stored, or raises `BadValue`."""

    @abc.abstractmethod
    def where(self, row: int) -> str: ...


def fold(name: str) -> str:
    """Returns a name without what spreadsheets and people vary in it."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def even_counts(rows: int, chunk_rows: int) -> np.ndarray:
    return np.diff(np.append(np.arange(0, rows, chunk_rows), rows))


def loaded(content: Any) -> Load:
    return lambda: content


def walk_forward(
    counts: np.ndarray, chunks: Iterator[Any]
) -> Iterator[tuple[int, Callable[[], Load]]]:
    """Walks a fragment that cannot seek, reading only as far as the last chunk that is wanted."""
    position = 0

    def advance(number: int) -> Load:
        nonlocal position
        content = next(itertools.islice(chunks, number - position, None), None)
        if content is None:
            raise DataError("A file was shortened while it was being read. Start again.")
        position = number + 1
        return loaded(content)

    for number, rows in enumerate(counts.tolist()):
        yield rows, functools.partial(advance, number)
