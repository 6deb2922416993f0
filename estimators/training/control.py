"""When the training loop saves and stops: by the clock, on request, or on a signal."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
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


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yields a list that a signal is added to, and acts on that signal at the end of the block.

    It calls the application's handler if there is one, and otherwise exits. A second Ctrl-C acts
    at once.
    """
    received: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield received
        return

    def note(number: int, _: Any) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    handlers = {n: h for n, h in handlers.items() if h not in (signal.SIG_IGN, None)}
    for number in handlers:
        signal.signal(number, note)
    try:
        yield received
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    for number in dict.fromkeys(map(signal.Signals, received)):
        if not callable(handler := handlers.get(number)):
            raise SystemExit(128 + number)
        handler(number, None)
