"""The loops of `evaluate` and `predict`."""

import collections
import contextlib
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from estimators.data import Dataset, Rows, rows
from estimators.encoding.batch import Batch
from estimators.encoding.packer import check_equal_lengths
from estimators.errors import ConfigError, suggest
from estimators.heads import ModeKeys
from estimators.metrics import Tally
from estimators.training import hosts, shares, watchdog
from estimators.training.prefetch import prefetch
from estimators.training.reading import Reading, Source, raw_text
from estimators.training.run_config import check_count
from estimators.training.session import Session

Predictions = dict[Any, np.ndarray]


@watchdog.needing_others()
def evaluate(
    session: Session,
    source: Source,
    steps: int | None = None,
    slice_by: Sequence[str] = (),
    group_by: str | None = None,
    tally: Tally | None = None,
) -> dict[str, Any]:
    """Returns the metrics. Pass a `tally` to look at its histograms afterwards."""
    if steps is not None:
        check_count("steps", steps)
    elif isinstance(source, Dataset) and source.epochs is None:
        raise ConfigError("With `epochs=None` evaluation would never end. Give `steps`.")
    session.open(ModeKeys.EVAL, source)
    raw_keys = [*slice_by, *([group_by] if group_by else [])]
    reading = Reading(session.steps.model, source, session.notes, labelled=True, raw_keys=raw_keys)
    options: dict[str, Any] = {"ordered": steps is None} if isinstance(source, Dataset) else {}
    if isinstance(source, Dataset) and source.epochs is not None:
        options["epochs"] = 1
    options |= shares.share_of(source)
    repeat = not isinstance(source, Dataset)
    encoded = reading.rows(
        limit=steps, repeat=repeat, cache=session.cache(ModeKeys.EVAL, reading), **options
    )
    if hosts.count() > 1:
        encoded = shares.pooled(encoded, steps, ahead=isinstance(source, Dataset))
    tally, total, count = tally or Tally(group_by=group_by is not None), 0.0, 0
    for (loss, metrics), own in _results(
        session, ModeKeys.EVAL, reading, encoded, session.steps.evaluate
    ):
        text = raw_text(own)
        slices = {key: text[key] for key in slice_by}
        tally.add(metrics, slices=slices, groups=text[group_by] if group_by else None)
        total, count = total + float(loss), count + 1
    reading.report(finished=True)
    result = {**tally.result(), "loss": total / count, "global_step": int(session.state.step)}
    return result | ({"slices": tally.sliced()} if slice_by else {})


@watchdog.needing_others()
def predict(
    session: Session, source: Source, keys: Sequence[Any] | None = None, keep: Sequence[str] = ()
) -> Iterator[Predictions]:
    """Returns an iterator over batches of predictions, in the order of the input."""
    session.open(ModeKeys.PREDICT, source)
    reading = Reading(session.steps.model, source, session.notes, labelled=False, raw_keys=keep)
    options: dict[str, Any] = {"ordered": True, "epochs": 1} if isinstance(source, Dataset) else {}

    def batches() -> Iterator[Predictions]:
        encoded = reading.rows(**options)
        if hosts.count() > 1:  # Each process reads all of a `Dataset`, which keeps its order.
            ahead = isinstance(source, Dataset)
            encoded = prefetch(encoded) if ahead else shares.pooled(encoded, None, ahead=False)
        for spec, own in _results(
            session, ModeKeys.PREDICT, reading, encoded, session.steps.predict
        ):
            size = rows.count(own)
            found = {key: value[:size] for key, value in spec.predictions.items()}
            found = spec.head.decode_predictions(found) if spec.head else found
            yield from shares.own_part(with_kept(select(found, keys), raw_text(own)), own)
        reading.report(finished=True)

    return batches()


def select(predictions: Predictions, keys: Sequence[Any] | None) -> Predictions:
    """Returns the predictions that were asked for, with a warning if the logits are NaN."""
    logits = predictions.get("logits")
    if logits is not None and np.isnan(logits).any():
        warnings.warn(
            "Some logits are NaN, so their classes mean nothing. Look for NaN or infinity among "
            "the features.",
            stacklevel=2,
        )
    for key in keys or ():
        if key not in predictions:
            raise ConfigError(f"There is no prediction {key!r}. {suggest(key, predictions)}")
    return predictions if keys is None else {key: predictions[key] for key in keys}


def with_kept(predictions: Predictions, kept: Mapping[str, np.ndarray]) -> Predictions:
    if clash := [key for key in kept if key in predictions]:
        raise ConfigError(f"The kept field {clash[0]!r} has the name of a prediction. Rename it.")
    return {**kept, **predictions}


def examples(batches: Iterator[Predictions]) -> Iterator[dict[Any, Any]]:
    for batch in batches:
        for values in zip(*batch.values(), strict=True):
            yield dict(zip(batch, values, strict=True))


def _results(
    session: Session,
    mode: ModeKeys,
    reading: Reading,
    encoded: Generator[tuple[Rows, Any], None, None],
    step: Callable[..., Any],
) -> Iterator[tuple[Any, Rows]]:
    """Yields each batch's result on the host, with its rows, while the next is computed."""
    steps, pack = session.steps, session.packer(mode, reading.source)

    def batches() -> Generator[tuple[Batch, Rows], None, None]:
        size = 1
        with contextlib.closing(encoded):
            for own, _ in encoded:
                count = rows.count(own)
                # Copies of a real row pad predictions to a power of two, which spares compiles.
                size = (
                    max(size, 1 << (count - 1).bit_length()) if mode == ModeKeys.PREDICT else count
                )
                padded = (
                    own if size == count else rows.take(own, np.arange(size).clip(max=count - 1))
                )
                check_equal_lengths(batch := pack(padded), steps.structure.sequence_groups)
                yield steps.placement.put_batch(batch), own

    single = getattr(reading.source, "single", False)
    started: collections.deque[tuple[Any, Rows]] = collections.deque()
    # Processes trade rows on the main thread, in the order of their steps.
    ready = batches() if single or hosts.count() > 1 else prefetch(batches(), burst=reading.burst)
    with watchdog.needing_others(), contextlib.closing(ready):
        for batch, own in ready:
            started.append((step(session.state.variables, batch), own))
            reading.report()
            # A stream of the user's may wait for the answer to one batch before it gives the next.
            if len(started) > isinstance(reading.source, Dataset):
                result, own = started.popleft()
                yield jax.tree.map(np.asarray, result), own
    for result, own in started:
        yield jax.tree.map(np.asarray, result), own
