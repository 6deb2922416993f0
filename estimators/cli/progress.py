"""Shows a run on standard error: its columns, its progress and its evaluations."""

import contextlib
import logging
import time
from collections.abc import Iterator, Mapping
from typing import Any

from rich import progress
from rich.console import Console

from estimators.training.hooks import Hook, LoggingHook
from estimators.training.run import Run

_logger = logging.getLogger(__name__)
_SECONDS_BETWEEN_LOOKS = 0.25
_HEADLINE = ("accuracy", "auc", "average_loss")


@contextlib.contextmanager
def watching() -> Iterator[list[Hook]]:
    """Gives the hooks. In a terminal, a bar takes the place of the log's line every few steps."""
    console = Console(stderr=True)
    if not console.is_interactive:
        yield [_Announcer(console)]
        return
    bar, steps_logger = _Bar(console), logging.getLogger(LoggingHook.__module__)
    steps_logger.addFilter(_is_not_a_step)
    try:
        yield [_Announcer(console), bar]
    finally:
        bar.close()
        steps_logger.removeFilter(_is_not_a_step)


def _is_not_a_step(record: logging.LogRecord) -> bool:
    return record.funcName != "after_step"


class _Announcer(Hook):
    def __init__(self, console: Console) -> None:
        self._console = console

    def begin(self, run: Run) -> None:
        from estimators.summaries import column_table

        self._began = time.perf_counter()
        self._console.print(column_table(run))
        if run.first_step:
            _logger.info("Going on from step %d.", run.first_step)

    def after_evaluation(self, run: Run, metrics: Mapping[str, Any]) -> None:
        shown = [f"{k} {v:.5g}" for k, v in metrics.items() if k.partition("/")[0] in _HEADLINE]
        _logger.info("Evaluated step %d: %s.", run.step, ", ".join(shown) or "done")

    def end(self, run: Run) -> None:
        if steps := run.step - run.first_step:
            seconds = time.perf_counter() - self._began
            _logger.info("Took %d steps over %d examples in %.1f s.", steps, run.examples, seconds)
        else:
            _logger.info("The run was finished. Raise `data.epochs` or `train.max_steps` to go on.")


class _Bar(Hook):
    def __init__(self, console: Console) -> None:
        self._progress = progress.Progress(
            progress.TextColumn("step {task.fields[step]:,}"),
            progress.BarColumn(bar_width=None),
            progress.TextColumn("{task.description}"),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            console=console,
            refresh_per_second=1 / _SECONDS_BETWEEN_LOOKS,
            redirect_stdout=False,
            transient=True,
        )

    def begin(self, run: Run) -> None:
        total = run.last_step and run.last_step - run.first_step
        self._task = self._progress.add_task("compiling", total=total, step=run.step)
        self._progress.start()
        self._looked, self._examples = time.perf_counter(), 0

    def after_step(self, run: Run) -> None:
        # Reading the loss waits for the device.
        if time.perf_counter() - self._looked < _SECONDS_BETWEEN_LOOKS:
            return
        loss, now = run.loss, time.perf_counter()
        speed = (run.examples - self._examples) / (now - self._looked)
        self._looked, self._examples = now, run.examples
        self._progress.update(
            self._task,
            completed=run.step - run.first_step,
            step=run.step,
            description=f"loss {loss:<8.4g} {speed:>9,.0f} examples/s",
        )

    def end(self, run: Run) -> None:
        self.close()

    def close(self) -> None:
        self._progress.stop()
