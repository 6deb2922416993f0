"""When the training loop saves and stops: alone, or in step with other processes."""

import time
from typing import Any

from estimators.distributed import hosts
from estimators.feeding.feed import Control
from estimators.step.run_config import RunConfig
from estimators.training.run import TrainingRun

_DEFAULT_SAVE_SECONDS = 600


class LoopControl(Control):
    """Decides for one process. `signals` is the list that a signal is added to."""

    def __init__(self, run: TrainingRun, config: RunConfig, signals: list[int]) -> None:
        self._run, self._signals = run, signals
        self._steps, self._seconds = config.save_checkpoints_steps, config.save_checkpoints_secs
        if self._steps is None and self._seconds is None:
            self._seconds = _DEFAULT_SAVE_SECONDS
        self._last_save = time.monotonic()

    def signalled(self) -> bool:
        return bool(self._signals)

    def interrupted(self) -> bool:
        return self.signalled()

    def stopped(self) -> bool:
        return self._run.stop_requested or self.interrupted()

    def save_is_due(self) -> bool:
        due = self._time_is_up() or (self._steps is not None and self._run.step % self._steps == 0)
        if due:
            self._last_save = time.monotonic()
        return due

    def _time_is_up(self) -> bool:
        return self._seconds is not None and time.monotonic() - self._last_save >= self._seconds


class ClusterControl(LoopControl):
    """Decides for several processes, which act only on flags that all of them have exchanged."""

    _stop = _signal = _save = False

    def interrupted(self) -> bool:
        return self._signal

    def stopped(self) -> bool:
        return self._stop or self._signal

    def _time_is_up(self) -> bool:
        return self._save

    def flags(self) -> list[Any]:
        # All must find a NaN at the same step, though only some have hooks that read the loss.
        self._run.check_losses()
        return [self._run.stop_requested, next(iter(self._signals), 0), super()._time_is_up()]

    def agree(self, flags: list[Any]) -> None:
        stop, signal, self._save = map(max, zip(*flags, strict=True))
        self._stop = self._run.stop_requested = stop
        self._signal = bool(signal)
        if signal and not self._signals:
            self._signals.append(signal)


def choose(run: TrainingRun, config: RunConfig, signals: list[int]) -> LoopControl:
    return (LoopControl if hosts.count() == 1 else ClusterControl)(run, config, signals)
