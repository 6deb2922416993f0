"""The training loop."""

import contextlib
import logging
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from estimators.data import Dataset, Input, Pass, Position
from estimators.distributed import hosts, watchdog
from estimators.errors import ConfigError, NanLossError, check_count
from estimators.feeding import place as places
from estimators.feeding import shares
from estimators.feeding.feed import Fed
from estimators.feeding.reading import Reading
from estimators.heads import ModeKeys
from estimators.tables import devices
from estimators.tables.cpu import heap
from estimators.training import pace
from estimators.training.hooks import Hook
from estimators.training.run import Run
from estimators.training.session import Session
from estimators.training.signals import deferred_signals

_logger = logging.getLogger(__name__)


def train(
    session: Session,
    source: Input,
    hooks: Sequence[Hook],
    steps: int | None,
    max_steps: int | None,
    resume: bool | None,
) -> None:
    """Trains, and saves at the end: also when the input or a hook fails, or a signal comes."""
    if steps is not None and max_steps is not None:
        raise ConfigError("Give `steps`, which adds, or `max_steps`, which is a total; not both.")
    if (given := max_steps if steps is None else steps) is not None:
        check_count("max_steps" if steps is None else "steps", given)
    devices.announce(session.steps.tables)
    with (
        contextlib.ExitStack() as signals,
        watchdog.needing_others(),
        session.explaining_memory(),
        session.training(),
    ):
        session.open(ModeKeys.TRAIN, source, given)
        run = Run(session, hooks)
        limit = steps if max_steps is None else max(max_steps - run.step, 0)
        loop = _Loop(session, source, run, limit, resume)
        received = signals.enter_context(deferred_signals())
        try:
            loop.run(pace.choose(run, session.config, received))
        except NanLossError:
            session.forget()
            raise
        except BaseException as error:
            # A second Ctrl-C may come between a step and the note of its place. And a save takes
            # every process, which may know nothing of this one's error.
            forced = isinstance(error, KeyboardInterrupt) and received
            if shares.is_shared(error) and not forced:
                loop.rescue()
            else:
                session.forget()
            raise


class _Loop:
    def __init__(
        self, session: Session, source: Input, run: Run, limit: int | None, resume: bool | None
    ) -> None:
        self._session, self._run, self._limit = session, run, limit
        self._reading = Reading(session.steps.model, source, session.notes, labelled=True)
        self._place: dict[str, Any] = {}
        if source.dataset:
            self._place = self._starting_place(source.dataset, resume)
        hosts.require_same({"their place in the data": self._place, "their `steps`": limit})
        start = Position(**self._place.get("position", {}))
        self._pass = Pass(True, limit, start, self._place.get("salt", 0))
        left = source.estimated_steps(self._pass)
        run.epoch, run.last_step = start.epoch, None if left == math.inf else run.step + int(left)

    def run(self, tempo: pace.Pace) -> None:
        run, session = self._run, self._session
        run._tell_hooks("begin")
        feed = session.feed(self._reading, self._pass, places.starts(self._place), tempo)
        with contextlib.closing(iter(feed)) as batches:
            for fed in batches:
                # Saving waits for the next batch, so that the last step is not saved twice.
                if run.step > run.first_step and tempo.save_is_due():
                    run.save()
                self._step(fed)
                run._tell_hooks("after_step")
        taken, stopped = run.step - run.first_step, tempo.stopped()
        self._reading.report(finished=True)
        if self._limit is not None and taken < self._limit and not stopped:
            warnings.warn(
                f"The input ended after {taken} steps, of the {self._limit} that were asked for. "
                "Raise `epochs`, or leave it out.",
                stacklevel=4,
            )
        if not tempo.interrupted():
            run._tell_hooks("end")
        place = self._session.notes.get("place", {})
        if taken or run._went_back or (run.resumed and not stopped and not place.get("finished")):
            place["finished"] = not stopped
            run.save()
        if tempo.interrupted() and self._session.store:
            _logger.info("Interrupted. Step %d is being saved, to go on from.", run.step)

    def rescue(self) -> None:
        """Saves the steps taken before an error, if the state has come through it."""
        if any(leaf.is_deleted() for leaf in jax.tree.leaves(self._session.state)):
            self._session.forget()
        elif self._run.step > self._run.first_step:
            try:
                self._run.save()
            except NanLossError:
                self._session.forget()
                raise

    def _starting_place(self, source: Dataset, resume: bool | None) -> dict[str, Any]:
        """Returns the last run's place in the data, if this one goes on from it, or the start."""
        run, earlier = self._run, self._session.notes.get("place", {})
        fingerprint = source.fingerprint()
        wanted = not earlier.get("finished") if resume is None else resume
        run.resumed = wanted and earlier.get("dataset") == fingerprint
        if run.resumed:
            return places.adapted(earlier)
        within_epoch = (earlier.get("position") or {}).get("row")
        if wanted and within_epoch and self._limit != 0:
            _logger.warning(
                "The last run ended within an epoch, but the data or its settings have changed "
                "since. So training goes on from step %d with the data's first epoch.",
                run.step,
            )
        return {"dataset": fingerprint, "salt": run.step, "position": {}}

    def _step(self, fed: Fed) -> None:
        session, run, notes = self._session, self._run, self._session.notes
        batch, _, place = fed
        session.state, info = session.steps.train(session.state, batch)
        if run.step == run.first_step and (dataset := self._reading.source.dataset):
            notes["dataset"] = dataset.options()
            notes["plain"] = isinstance(dataset.source, Mapping)
        if run.step == run.first_step + 2:  # A call for a step or two would not repay it.
            heap.trim()
            heap.use_huge_pages(session.state)
        notes["layout"] = batch.layout.to_json()
        notes["place"] = self._place | {"finished": False} | place
        run.epoch = place["position"]["epoch"] if place["position"] else 0
        run._took_step(info.loss, batch.size)
        self._reading.report()
