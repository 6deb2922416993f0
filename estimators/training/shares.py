"""Pools what the processes read, each from its own share of the input."""

import contextlib
import io
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from estimators import errors
from estimators.data import Dataset, Field, Pairs, Position, Records, Rows, rows
from estimators.data.rows import Ragged
from estimators.training import hosts
from estimators.training.prefetch import prefetch

Encoded = Generator[tuple[Rows, Position | None], None, None]
_FROM_ANY_INPUT, _OWN = "from_any_input", "own"


class Round(NamedTuple):
    """What all processes gave at once.

    Attributes:
        parts: The rows of each process, if it gave any.
        positions: Where each goes on in its share of a `Dataset`.
        flags: What each said besides.
        error: The first that a process met in its input.
        over: Whether all have come to their end.
    """

    parts: list[Rows | None]
    positions: list[Position]
    flags: list[Any]
    error: Exception | None
    over: bool

    def rows(self) -> Rows | None:
        """Returns the global batch."""
        parts = [part for part in self.parts if part is not None]
        return rows.concatenate(parts) if parts else None


def share_of(source: Dataset | Pairs) -> dict[str, Any]:
    """Returns the option that has a `Dataset` read this process's share."""
    shared = isinstance(source, Dataset) and hosts.count() > 1
    return {"share": (hosts.index(), hosts.count())} if shared else {}


def is_shared(error: BaseException) -> bool:
    """Whether every process raises this error at the same point."""
    return hosts.count() == 1 or getattr(error, _FROM_ANY_INPUT, False)


def rounds(
    own: Iterator[tuple[Rows, Position | None]],
    limit: int | None = None,
    starts: Sequence[Position] = (),
    flags: Callable[[], Any] = bool,
) -> Generator[Round, None, None]:
    """Yields the same rounds on every process, for ever. The first `limit` with rows have rows.

    A process whose share of an epoch is used up gives nothing, until all have finished that epoch.
    """
    channel, me = hosts.Channel(), hosts.index()
    positions = list(starts) or [Position()] * hosts.count()
    reading, given = set(range(hosts.count())), 0
    while True:
        item, error, ended = None, None, me not in reading or given == limit
        if not ended and positions[me].epoch == min(positions[i].epoch for i in reading):
            item, error = _draw(own)
            ended = item is None
        layout, body = _flatten(item[0]) if item else (None, b"")
        position = vars((item and item[1]) or positions[me])
        said = channel.trade([layout, position, flags(), _describe(error), ended], body)
        layouts, places, raised, failures, ends = zip(*(header for header, _ in said), strict=True)
        positions = [Position(**place) for place in places]
        reading = {i for i, end in enumerate(ends) if not end}
        given += any(layouts)
        parts = [header[0] and _unflatten(header[0], body) for header, body in said]
        error = _first(failures, error)
        if not (reading or given or error or limit == 0) and set(positions) == {Position()}:
            error = errors.DataError("No process found a row with a label in its share.")
        yield Round(parts, positions, list(raised), error, not reading)


def pooled(own: Encoded, limit: int | None, *, ahead: bool) -> Encoded:
    """Yields the global batches. `ahead` reads this process's share on a thread."""
    with contextlib.closing(prefetch(own) if ahead else own) as ready:
        for pool in rounds(ready, limit):
            if pool.error:
                raise pool.error
            if pool.over:
                return
            if batch := pool.rows():
                sizes = [rows.count(part) if part else 0 for part in pool.parts]
                yield {**batch, _OWN: np.repeat(range(len(sizes)), sizes) == hosts.index()}, None


def own_part(results: dict[Any, np.ndarray], batch: Rows) -> Iterator[dict[Any, np.ndarray]]:
    """Yields the results for the rows that this process put into a batch, if there are any."""
    if _OWN not in batch:
        yield results
    elif batch[_OWN].any():
        yield {key: values[batch[_OWN]] for key, values in results.items()}


class PooledPairs(Pairs):
    """The first `limit` batches of every process's own, so that all learn the same from them."""

    def __init__(self, own: Pairs, limit: int | None) -> None:
        self._own, self._limit = own, limit
        self.single, self.reiterable = own.single, own.reiterable

    def first_labels(self) -> Any:
        return self._own.first_labels()

    def peek(self, fields: Sequence[Field]) -> Records:
        return next(_pool_records(map(self._own.peek, [fields]), fields))

    def blocks(self, fields: Sequence[Field]) -> Generator[Records, None, None]:
        yield from _pool_records(itertools.islice(self._own.blocks(fields), self._limit), fields)


def _pool_records(own: Iterator[Records], fields: Sequence[Field]) -> Iterator[Records]:
    channel = hosts.Channel()
    for number in itertools.count():
        records, error = _draw(own)
        header = [_describe(error), records and sorted(records.sparse)]
        said = channel.trade(header, b"" if records is None else _to_arrow(records, fields))
        if failure := _first([failure for (failure, _), _ in said], error):
            raise failure
        if not any(body for _, body in said):
            return
        for process, ((_, sparse), body) in enumerate(said):
            if body:
                batch = pa.ipc.open_stream(body).read_next_batch()
                columns = dict(zip(fields, batch.columns, strict=True))
                where = f"process {process}, batch {number}, row {{}}".format
                yield Records(columns, batch.num_rows, where, frozenset(sparse))


def _to_arrow(records: Records, fields: Sequence[Field]) -> bytes:
    batch = pa.record_batch({str(i): records.columns[field] for i, field in enumerate(fields)})
    sink = io.BytesIO()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return sink.getvalue()


def _draw(items: Iterator[Any]) -> tuple[Any, Exception | None]:
    try:
        return next(items, None), None
    except Exception as error:
        return None, error


def _describe(error: Exception | None) -> list[str] | None:
    return None if error is None else [type(error).__name__, str(error)]


def _first(failures: Sequence[list[str] | None], own: Exception | None) -> Exception | None:
    """Returns this process's error, or else one like that of the first process that failed."""
    error = own
    for process, failure in enumerate(failures):
        if error is None and failure:
            name, message = failure
            kind = getattr(errors, name, None)
            message = message if kind else f"{name}: {message}"
            error = (kind or errors.DataError)(f"In the input of process {process}: {message}")
    if error is not None:
        setattr(error, _FROM_ANY_INPUT, True)
    return error


def _flatten(encoded: Rows) -> tuple[dict[str, Any], bytes]:
    """Returns JSON with the text and the shapes, and the bytes of the numbers."""
    buffers = []

    def describe(array: Any) -> dict[str, Any]:
        if isinstance(array, Ragged):
            return {"ragged": [describe(array.values), describe(array.offsets)]}
        if array.dtype == object:
            return {"text": array.tolist()}
        buffers.append(array.tobytes())
        return {"dtype": array.dtype.str, "shape": array.shape}

    return {name: describe(array) for name, array in encoded.items()}, b"".join(buffers)


def _unflatten(layout: dict[str, Any], body: bytes) -> Rows:
    stream = io.BytesIO(body)

    def read(described: dict[str, Any]) -> Any:
        if "ragged" in described:
            return Ragged(*map(read, described["ragged"]))
        if "text" in described:
            return np.array(described["text"], object)
        array = np.empty(described["shape"], described["dtype"])
        stream.readinto(array.reshape(-1).view(np.uint8).data)
        return array

    return {name: read(described) for name, described in layout.items()}
