"""One version of a model, compiled, and the queue that gathers its requests into batches."""

import asyncio
import collections
import contextlib
import itertools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from estimators.data import Field, Records, Rows, buffers, joins, rows
from estimators.data.arrays import to_arrow
from estimators.data.convert import convert, describe
from estimators.errors import DataError, suggest
from estimators.export.loading import Export
from estimators.export.outputs import DEFAULT, Signature, signatures
from estimators.feature_column.numeric import NumericColumn
from estimators.feeding import field_summary
from estimators.feeding.audit import Audit
from estimators.feeding.field_sample import FieldSample
from estimators.inference import Predictions
from estimators.retrieval.events import name_field
from estimators.retrieval.recommender import Recommender
from estimators.serving import protocol, recommending, side_tables
from estimators.serving.protocol import Column, Request

_DTYPES = {"float": "float32", "number": "float32", "integer": "int64"}
_PLAIN_TYPES: dict[str, set[type]] = {
    "float": {float, int},
    "number": {float},
    "integer": {int},
    "string": {str, bytes, int},
    "any": {str, bytes},
}


class Superseded(Exception):
    """A delta has changed a version's rows before a request ran. The next version can answer it."""


class Servable:
    """A loaded version.

    Attributes:
        required: For each feature, whether `:predict` needs its key.
        inputs: For each feature, its type and the shape of one example.
        sample: Predictions that show each output's type and shape.
        traffic: The latest examples that got a prediction.
    """

    def __init__(self, number: int, export: Export, max_batch_size: int) -> None:
        self.number = number
        self.export = export
        self._predictor = export.predictor
        self._lock = threading.Lock()
        self._superseded = False
        self._audit: Audit | None = None
        encoder = self._encoder = self._predictor.encoder
        self._lookups = joins.lookups(export.data.joins, {f: f.key for f in encoder.fields})
        joined = {field for lookup in self._lookups for field in lookup.columns}
        fields = [*(lookup.key for lookup in self._lookups), *encoder.fields]
        self._fields = fields
        self._recommender = Recommender.of_export(export)
        keys = self._recommender.log.keys[:2] if self._recommender else ()
        self._names = list(map(name_field, keys))
        self._styles = {field: export.data.style(field.key) for field in [*fields, *self._names]}
        self.required = {field.key: False for field in fields}
        self.required |= {f.key: True for f in fields if not (f.optional or f in joined)}
        shapes = {
            part.key: part.shape
            for column in encoder.numbers
            for part in column.walk()
            if isinstance(part, NumericColumn)
        }
        self.inputs = {
            field.key: (_DTYPES.get(field.kind, "string"), shapes.get(field.key, (-1,)))
            for field in fields
        }
        self._plain_types = [
            (field.key, {type(None), *_PLAIN_TYPES["any" if field.text_only else field.kind]})
            for field in fields
        ]
        self._predictor.compile(max_batch_size)
        self._compile_encoder()
        if self._recommender:
            recommending.warm_up(self._recommender)
        self.sample = self._predictor(encoder.blank())
        own = signatures(self._predictor.graphs.head, list(self.sample))
        self.signatures = own | {DEFAULT: own["predict"]}
        self._audit = Audit(encoder)
        self._summary = export.data.summary
        self.traffic = FieldSample(encoder, latest=True)

    def drift(self) -> field_summary.Drift:
        """Compares the latest examples with the training data, if there is a summary of that."""
        recent = self.traffic.rows()
        if not (recent and self._summary):
            return {}
        return field_summary.compare(self.traffic.fields, self._summary, [recent])

    def signature(self, method: str, name: str) -> Signature:
        """Left out, the signature is the first that has the method; for `predict`, all outputs."""
        fitting = {n: s for n, s in self.signatures.items() if method in ("predict", s.method)}
        if not fitting:
            raise DataError(f"This model has no signature to {method} with. Use ':predict'.")
        if name in ("", DEFAULT):
            name = DEFAULT if method == "predict" else next(iter(fitting))
        if name not in fitting:
            hint = suggest(name, fitting)
            raise DataError(f"'signature_name': there is no {name!r:.200} to {method} with. {hint}")
        if method == "regress" and self.sample[fitting[name].outputs["outputs"]][0].size != 1:
            raise DataError("This model gives several numbers for an example. Use ':predict'.")
        return fitting[name]

    @contextlib.contextmanager
    def handing_over(self) -> Iterator[None]:
        """Lets the next version take over this one's arrays, between two batches."""
        with self._lock:
            yield
            self._superseded = True

    def answer(self, requests: Sequence[Request]) -> list[Predictions | Exception]:
        """Returns for each request what it would get alone: its predictions, or its error."""
        with self._lock:
            return [Superseded() for _ in requests] if self._superseded else self._answer(requests)

    def recommend(self, body: bytes) -> tuple[Request, Any]:
        """Returns a request to `:recommend` as it was parsed, and its answer."""
        if not (recommender := self._recommender):
            raise DataError("This model does not recommend. Use ':predict'.")
        features = self._fields if recommender.fields else []
        required = {field.key: False for field in self._names}
        required |= {field.key: self.required[field.key] for field in features}
        request = protocol.parse(body, "predict", required)
        options = recommending.options_of(body, request)
        records = self._records([request], [*features, *self._names])
        with self._lock:
            if self._superseded:
                raise Superseded
            return request, recommending.answer(recommender, records, **options)

    def _answer(self, requests: Sequence[Request]) -> list[Predictions | Exception]:
        independent = self._predictor.graphs.independent
        if len(requests) == 1 or (independent and all(map(self._can_share_batch, requests))):
            try:
                found = self._predict(self._records(requests, self._fields))
            except Exception as error:
                if len(requests) == 1:
                    return [error]
            else:
                ends = itertools.accumulate((request.size for request in requests), initial=0)
                return [dict(rows.take(found, slice(*own))) for own in itertools.pairwise(ends)]
        half = len(requests) // 2
        return self._answer(requests[:half]) + self._answer(requests[half:])

    def _predict(self, records: Records) -> Predictions:
        """Refuses a number that is not finite only where it spoils a prediction.

        The API allows such numbers, and a bucket or a normalizer may well take them.
        """
        encoded = self._encoder.encode(records)
        found = self._predictor(encoded)
        if self._audit:
            self._audit.see(records)
            self._audit.report()
        for row in _non_finite_rows(found):
            for key, numbers in self._numbers(encoded, row):
                if not np.isfinite(numbers).all():
                    raise DataError(
                        f"{records.where(row)}: the number {key!r} is not finite in float32, and "
                        "so neither is the prediction. Send a number within ±3.4e38, or null if "
                        "it is missing."
                    )
        if self._audit:
            self.traffic.add(records)
        return found

    def _numbers(self, encoded: Rows, row: int) -> Iterator[tuple[str, np.ndarray]]:
        for column, place in self._encoder.numbers.items():
            yield column.name, encoded["numbers"][row, place]
        for i, column in enumerate(self._encoder.number_sequences):
            steps = encoded[f"steps/{i}"]
            yield column.name, steps.values[steps.offsets[row] : steps.offsets[row + 1]]

    def _can_share_batch(self, request: Request) -> bool:
        """Whether its values read the same beside those of others, since Arrow unifies types."""
        columns = request.columns
        return all(
            types.issuperset(map(type, columns[key].values)) for key, types in self._plain_types
        )

    def _records(self, requests: Sequence[Request], fields: Sequence[Field]) -> Records:
        where = f"{requests[0].form}[{{}}]".format
        columns = {field: self._read(field, requests, where) for field in fields}
        records = Records(columns, sum(request.size for request in requests), where)
        lookups = [lookup for lookup in self._lookups if lookup.key in columns]
        return side_tables.filled(records, lookups) if lookups else records

    def _read(self, field: Field, requests: Sequence[Request], where: Callable[[int], str]) -> Any:
        columns = [request.columns[field.key] for request in requests]
        values, lengths, repeats = columns[0] if len(columns) == 1 else protocol.joined(columns)
        array = to_arrow(values, describe(field))
        if lengths.count(1) < len(lengths):
            array = buffers.lists(np.cumsum([0, *lengths]), array)
        if field.key in requests[0].context:
            where = "context".format
        array = convert(array, field, self._styles[field], where)
        return array if repeats == 1 else array.take(buffers.wrap(np.zeros(repeats, np.int32)))

    def _compile_encoder(self) -> None:
        """Answers made-up requests, so that the first real one need not load Numba's kernels."""
        for count, word in itertools.product((1, 2), ("0", "a word")):
            columns = {
                key: Column([word if dtype == "string" else 0] * n, [n])
                for key, (dtype, shape) in self.inputs.items()
                for n in [count if shape == (-1,) else math.prod(shape)]
            }
            self.answer([Request("instances", "", 1, columns)] * 2)


def _non_finite_rows(found: Predictions) -> list[int]:
    """Returns the examples with a prediction that is not finite."""
    bad: set[int] = set()
    for values in found.values():
        # NumPy does not count `bfloat16` among its floats.
        if values.dtype.kind in "fV" and not (finite := np.isfinite(values)).all():
            bad.update(np.nonzero(~finite)[0].tolist())
    return sorted(bad)


class _Waiting(NamedTuple):
    servable: Servable
    request: Request
    answer: asyncio.Future[Predictions]


class Batcher:
    """Adds no delay: a request that finds the model idle runs at once."""

    def __init__(self, max_batch_size: int) -> None:
        self._most = max_batch_size
        self._queue: collections.deque[_Waiting] = collections.deque()
        self._worker: asyncio.Task[None] | None = None

    async def predict(self, servable: Servable, request: Request) -> Predictions:
        answer = asyncio.get_running_loop().create_future()
        self._queue.append(_Waiting(servable, request, answer))
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._drain())
        return await answer

    async def _drain(self) -> None:
        while self._queue:
            batch = self._take()
            found = await asyncio.to_thread(batch[0].servable.answer, [w.request for w in batch])
            for waiting, result in zip(batch, found, strict=True):
                if waiting.answer.cancelled():
                    continue
                if isinstance(result, Exception):
                    waiting.answer.set_exception(result)
                else:
                    waiting.answer.set_result(result)

    def _take(self) -> list[_Waiting]:
        batch = [self._queue.popleft()]
        size = batch[0].request.size
        while self._queue and self._queue[0].servable is batch[0].servable:
            if (size := size + self._queue[0].request.size) > self._most:
                break
            batch.append(self._queue.popleft())
        return batch
