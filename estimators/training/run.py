"""One call to `train`, as hooks see it."""

import collections
import math
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from estimators.data import Rows
from estimators.data.rows import count
from estimators.distributed import hosts
from estimators.encoding.batch import Batch
from estimators.errors import ConfigError, NanLossError
from estimators.optimizers.by_variable import schedule_free_variables
from estimators.persistence.loaded import LoadedModel
from estimators.persistence.manager import StateManager
from estimators.tables.cpu import heap
from estimators.tables.stack import all_finite

_STEPS_AHEAD, _LONGEST_BURST, _BURST_SECONDS = 2, 24, 0.25


class Run:
    """What a `Hook` gets.

    Attributes:
        step: The global step: how many steps the model has taken.
        first_step: What that was when this call began.
        last_step: At about which step it will end, if that is known.
        examples: How many examples this call has trained on.
        epoch: How many passes over a `Dataset` are complete.
        resumed: Whether this call goes on from an earlier one's place in the data.
        stop_requested: Whether the run ends before its next step.
    """

    def __init__(self, manager: StateManager, loaded: LoadedModel) -> None:
        self._manager, self._loaded = manager, loaded
        self.step = self.first_step = loaded.step
        self.last_step: int | None = None
        self.examples = self.epoch = self._restores = 0
        self.resumed = self.stop_requested = False
        self._losses: collections.deque[tuple[int, jax.Array]] = collections.deque()
        self._loss = math.nan

    @property
    def loss(self) -> float:
        """The loss of the last step's batch; NaN before the first."""
        self._check_losses(0)
        return self._loss

    @property
    def notes(self) -> dict[str, Any]:
        """A place for JSON that is saved with each checkpoint, and restored with it."""
        return self._loaded.notes.hooks

    @property
    def rate_scale(self) -> float:
        """What multiplies every learning rate. A hook may set it, and it is saved."""
        scale = self._loaded.state.rate_scale
        return 1.0 if scale is None else float(scale)

    @rate_scale.setter
    def rate_scale(self, scale: float) -> None:
        loaded = self._loaded
        if schedule_free_variables(loaded.state.slots):
            raise ConfigError(
                "A schedule-free optimizer sets its own rate, which cannot be scaled."
            )
        loaded.state = loaded.state._replace(rate_scale=loaded.steps.tables.put(np.float32(scale)))

    def request_stop(self) -> None:
        """Ends the run. The next `train` on the same `Dataset` goes on from this place in it."""
        self.stop_requested = True

    def save(self) -> None:
        """Saves a checkpoint now, if there is a `model_dir` and all variables are finite."""
        self._check_losses(0)
        finite = jax.device_get(all_finite(self._loaded.state.variables))
        if broken := [name for name, is_finite in finite.items() if not is_finite]:
            raise self._diverged(f"After step {self.step}, {broken[0]!r} holds NaN or infinity")
        if self._manager.store and self._manager.config.tune_memory:
            heap.trim()
        self._manager.save(self._loaded)

    def keep_best(self) -> None:
        """Keeps the present variables and slots, in `model_dir/best` or else in memory."""
        self.save()
        self._manager.keep_best(self._loaded)

    def restore_best(self) -> None:
        """Goes back to what `keep_best` kept. The global step stays."""
        self._manager.restore_best(self._loaded)
        self._restores += 1

    def _check_losses(self, leave: int) -> None:
        while len(self._losses) > leave:
            step, loss = self._losses.popleft()
            self._loss = float(loss)
            if not math.isfinite(self._loss):
                raise self._diverged(
                    f"The loss is {'NaN' if math.isnan(self._loss) else 'infinite'} at step {step}"
                )

    def _diverged(self, what: str) -> NanLossError:
        store = self._manager.store
        if store:
            store.wait()
        saved = store.steps() if store else []
        kept = f" The last good checkpoint is that of step {saved[-1]}." if saved else ""
        return NanLossError(
            f"{what}, so training stopped.{kept} Look for NaN or huge values among the features, "
            "scale them with `normalizer_fn`, lower the learning rate, or set `gradient_clip_norm`."
        )


class TrainingRun(Run):
    """A `Run` with the private side that the loop and the library's own hooks use."""

    def __init__(self, manager: StateManager, loaded: LoadedModel, hooks: Sequence[Any]) -> None:
        super().__init__(manager, loaded)
        self._hooks = hooks
        self._burst, self._last_wait = 1, (self.step, time.perf_counter())

    @classmethod
    def of(cls, run: Run) -> "TrainingRun":
        assert isinstance(run, cls)
        return run

    @property
    def loaded(self) -> LoadedModel:
        return self._loaded

    @property
    def version(self) -> tuple[int, int]:
        """A value that changes whenever the variables do."""
        return self.step, self._restores

    def notify(self, event: str, *arguments: Any) -> None:
        """Calls the method of that name on every hook."""
        for hook in self._hooks:
            getattr(hook, event)(self, *arguments)

    def check_losses(self) -> None:
        """Waits for all steps, and raises if the loss of one was not finite."""
        self._check_losses(0)

    def take_step(self, batch: Batch, rows: Rows) -> None:
        """Starts a train step, and does not wait for it."""
        loss = self._loaded.train(batch, rows)
        self.step += 1
        # The batch may be padded, but in a cluster the rows are only this process's.
        self.examples += count(rows) if hosts.count() == 1 else batch.size
        self._losses.append((self.step, loss))

    def await_burst(self) -> None:
        """After a burst of steps, sleeps until the device is nearly idle.

        Waking at every step would disturb a CPU that needs all its cores. The next burst is short
        enough that a stop or a NaN is soon noticed.
        """
        if len(self._losses) < _STEPS_AHEAD + self._burst:
            return
        self._losses[-1 - _STEPS_AHEAD][1].block_until_ready()
        self._check_losses(_STEPS_AHEAD)
        (step, then), now = self._last_wait, time.perf_counter()
        fitting = int(_BURST_SECONDS * (self.step - step) / (now - then))
        self._burst = min(max(fitting, 1), 2 * self._burst, _LONGEST_BURST)
        self._last_wait = (self.step, now)
