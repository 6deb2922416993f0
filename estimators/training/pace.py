"""When the training loop gets a batch, saves and stops: alone, or in step with other processes."""

import contextlib
import time
import warnings
from collections.abc import Callable, Generator
from typing import Any

from estimators.data import Position, Rows
from estimators.encoding.batch import Batch
from estimators.training import hosts, shares
from estimators.training.prefetch import prefetch
from estimators.training.run import Run
from estimators.training.run_config import RunConfig

Paced = Generator[tuple[Batch, dict[str, Any]], None, None]
"""Batches, each with the place in the data after it: `position`, and in a cluster `shares`."""

_DEFAULT_SAVE_SECONDS = 600


class Pace:
    """The pace of one process. `signals` is the list that a signal is added to."""

    def __init__(self, run: Run, config: RunConfig, signals: list[int]) -> None:
        self._run, self._signals = run, signals
        self._steps, self._seconds = config.save_checkpoints_steps, config.save_checkpoints_secs
        if self._steps is None and self._seconds is None:
            self._seconds = _DEFAULT_SAVE_SECONDS
        self._last_save = time.monotonic()

    def interrupted(self) -> bool:
        return bool(self._signals)

    def stopped(self) -> bool:
        return self._run.stop_requested or self.interrupted()

    def save_is_due(self) -> bool:
        due = self._time_is_up() or (self._steps is not None and self._run.step % self._steps == 0)
        if due:
            self._last_save = time.monotonic()
        return due

    def _time_is_up(self) -> bool:
        return self._seconds is not None and time.monotonic() - self._last_save >= self._seconds

    def batches(
        self,
        encoded: shares.Encoded,
        pack: Callable[[Rows], Batch],
        limit: int | None,
        starts: list[Position],
        burst: int,
    ) -> Paced:
        """Yields batches until the input ends or the run is stopped."""

        def packed() -> Paced:
            with contextlib.closing(encoded):
                for rows, position in encoded:
                    yield pack(rows), {"position": position and vars(position)}

        ready = prefetch(packed(), give_up=self.interrupted, burst=burst)
        with contextlib.closing(ready):
            while not self.stopped() and (item := next(ready, None)):
                yield item


class Lockstep(Pace):
    """The pace of several processes, which act only on what all of them have heard.

    Before each step they trade their flags, with their rows for the step after it. Each then packs
    the same global batch while the devices are busy.
    """

    _stop = _signal = _save = False

    def interrupted(self) -> bool:
        return self._signal

    def stopped(self) -> bool:
        return self._stop or self._signal

    def _time_is_up(self) -> bool:
        return self._save

    def _flags(self) -> list[Any]:
        # All must find a NaN at the same step, though only some have hooks that read the loss.
        self._run._check_losses(0)
        return [self._run.stop_requested, next(iter(self._signals), 0), super()._time_is_up()]

    def _hear(self, flags: list[Any]) -> None:
        stop, signal, self._save = map(max, zip(*flags, strict=True))
        self._stop = self._run.stop_requested = stop
        self._signal = bool(signal)
        if signal and not self._signals:
            self._signals.append(signal)

    def batches(
        self,
        encoded: shares.Encoded,
        pack: Callable[[Rows], Batch],
        limit: int | None,
        starts: list[Position],
        burst: int,
    ) -> Paced:
        waiting = None
        with contextlib.closing(prefetch(encoded, give_up=lambda: bool(self._signals))) as own:
            for pool in shares.rounds(own, limit, starts, self._flags):
                self._hear(pool.flags)
                if self.stopped() or (pool.over and not pool.error and not waiting):
                    return
                if waiting:
                    yield waiting
                if pool.error:
                    raise pool.error
                rows = pool.rows()
                waiting = rows and (pack(rows), _place(pool))


def choose(run: Run, config: RunConfig, signals: list[int]) -> Pace:
    return (Pace if hosts.count() == 1 else Lockstep)(run, config, signals)


def _place(pool: shares.Round) -> dict[str, Any]:
    epoch = min(p.epoch for p, part in zip(pool.positions, pool.parts, strict=True) if part)
    row = sum(position.row for position in pool.positions if position.epoch == epoch)
    return {"position": {"epoch": epoch, "row": row}, "shares": list(map(vars, pool.positions))}


def adapted(place: dict[str, Any]) -> dict[str, Any]:
    """Returns a saved place for the present number of processes, whose shares may be others."""
    before, position = len(place.get("shares", [None])), Position(**place["position"])
    if before == hosts.count():
        return dict(place)
    if position.row:
        warnings.warn(
            f"The number of processes was {before} and is now {hosts.count()}, so their shares of "
            f"the data differ. Epoch {position.epoch + 1} starts again, and the rows that it had "
            "given are trained on twice.",
            stacklevel=6,
        )
    kept = {key: value for key, value in place.items() if key != "shares"}
    return kept | {"position": {"epoch": position.epoch}}


def starts(place: dict[str, Any]) -> list[Position]:
    """Returns where each process goes on."""
    each = place.get("shares") or [place.get("position", {})] * hosts.count()
    return [Position(**position) for position in each]
