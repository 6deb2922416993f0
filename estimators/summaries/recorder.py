"""Decides what goes into a model folder's logs, and when."""

import contextlib
import numbers
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent import futures
from typing import Any

import jax

from estimators.checkpoint import slot_key
from estimators.files import AnyPath
from estimators.optimizers.rate import learning_rate
from estimators.persistence import state_arrays
from estimators.summaries import logs
from estimators.training.hooks import Hook
from estimators.training.run import Run, TrainingRun

_SCHEDULE_CLOCKS = (
    "ScaleBySchedule/count",
    "WrappedSchedule/count",
    "Ftrl/count",
    "ProximalAdagrad/count",
)


class Recorder:
    """Logs training in `model_dir`, and evaluations in its `eval` and `eval_<name>`."""

    def __init__(self, model_dir: AnyPath | None, every_steps: int | None) -> None:
        self._folder, self._every_steps = model_dir if every_steps else None, every_steps
        self._logs: dict[AnyPath, logs.Log] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Recorder, (self._folder, self._every_steps)

    @contextlib.contextmanager
    def training(self) -> Iterator[list[Hook]]:
        """Gives the hooks that log one call to `train`. Leaving waits for what they write."""
        if self._folder is None:
            yield []
            return
        try:
            with futures.ThreadPoolExecutor(1, "summaries") as background:
                hook = _TrainingHook(self, self._every_steps or 1, background)
                yield [hook]
        finally:
            self._flush()
        hook.check()

    def evaluation(self, subfolder: str, metrics: Mapping[str, Any]) -> None:
        if self._folder is not None and jax.process_index() == 0:
            values = {k: float(v) for k, v in metrics.items() if isinstance(v, numbers.Real)}
            self.write(int(values.pop("global_step")), values, subfolder)
            self._flush()

    def write(self, step: int, values: Mapping[str, float], subfolder: str = "") -> None:
        assert self._folder is not None
        with self._lock:
            self._log(self._folder / subfolder).write(step, values)

    def rewind(self, step: int) -> None:
        """Readies all logs to go on from `step`, in new event files."""
        assert self._folder is not None
        with self._lock:
            while self._logs:
                self._logs.popitem()[1].close()
            for folder in (self._folder, *logs.evaluation_folders(self._folder)):
                self._log(folder).rewind(step)

    def _flush(self) -> None:
        with self._lock:
            for log in self._logs.values():
                log.flush()

    def _log(self, folder: AnyPath) -> logs.Log:
        if folder not in self._logs:
            self._logs[folder] = logs.open_log(folder)
        return self._logs[folder]


class _TrainingHook(Hook):
    """Measures in every process, so that all meet a NaN at one step, and writes in the first."""

    def __init__(self, recorder: Recorder, every_steps: int, background: futures.Executor) -> None:
        self._recorder, self._every_steps, self._background = recorder, every_steps, background
        self._writes = jax.process_index() == 0
        self._pending: list[futures.Future[Any]] = []

    def begin(self, run: Run) -> None:
        self._recorded = run.step
        self._start_clock(run)
        if self._writes:
            self._recorder.rewind(run.step)

    def after_step(self, run: Run) -> None:
        if run.step == run.first_step + 1:
            self._start_clock(run)  # That step was compiled, which is no part of the speed.
        if run.step == 1 or run.step % self._every_steps == 0:
            self._record(run)

    def after_evaluation(self, run: Run, metrics: Mapping[str, Any]) -> None:
        self._start_clock(run)

    def end(self, run: Run) -> None:
        if run.step > self._recorded:
            self._record(run)

    def check(self) -> None:
        """Raises the error of any write that has ended in one."""
        while self._pending and self._pending[0].done():
            self._pending.pop(0).result()

    def _start_clock(self, run: Run) -> None:
        self._time, self._examples = time.perf_counter(), run.examples

    def _record(self, run: Run) -> None:
        values = {"loss": run.loss}
        if examples := run.examples - self._examples:
            values["examples_per_second"] = examples / (time.perf_counter() - self._time)
        self._start_clock(run)
        self._recorded = run.step
        if self._writes:
            self.check()
            rate = (
                TrainingRun.of(run).loaded.steps.updates,
                _schedule_step(run),
                run.rate_scale,
            )
            self._pending.append(self._background.submit(self._write, run.step, values, *rate))

    def _write(
        self, step: int, values: dict[str, float], updates: Any, count: int, scale: float
    ) -> None:
        if (rate := learning_rate(updates.optimizer, count - 1, updates.trainable)) is not None:
            values["learning_rate"] = rate * scale
        self._recorder.write(step, values)


def _schedule_step(run: Run) -> int:
    """Returns a schedule's own count, which a new optimizer sets apart from the global step."""
    loaded = TrainingRun.of(run).loaded
    stored = state_arrays.stored_of(loaded.steps, loaded.state)
    clocks = (slot for slot in loaded.steps.updates.slots if slot.name in _SCHEDULE_CLOCKS)
    return next((int(stored[slot_key(*slot)]) for slot in clocks), run.step)
