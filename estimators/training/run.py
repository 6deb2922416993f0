"""One call to `train`, as hooks see it."""

import collections
import math
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from estimators.checkpoint import open_checkpoint
from estimators.errors import ConfigError, NanLossError
from estimators.optimizers.multipliers import schedule_free_variables
from estimators.step import state_arrays
from estimators.tables.stack import all_finite
from estimators.training.session import Session

if TYPE_CHECKING:
    from estimators.training.hooks import Hook

_BEST = "best"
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

    def __init__(self, session: Session, hooks: Sequence["Hook"]) -> None:
        self._session, self._hooks = session, hooks
        self.step = self.first_step = int(session.state.step)
        self.last_step: int | None = None
        self.examples = self.epoch = 0
        self.resumed = self.stop_requested = self._went_back = False
        self._losses: collections.deque[tuple[int, jax.Array]] = collections.deque()
        self._burst, self._last_wait = 1, (self.step, time.perf_counter())
        self._loss = math.nan

    @property
    def loss(self) -> float:
        """The loss of the last step's batch; NaN before the first."""
        self._check_losses(0)
        return self._loss

    @property
    def notes(self) -> dict[str, Any]:
        """A place for JSON that is saved with each checkpoint, and restored with it."""
        return self._session.notes.setdefault("hooks", {})

    @property
    def rate_scale(self) -> float:
        """What multiplies every learning rate. A hook may set it, and it is saved."""
        scale = self._session.state.rate_scale
        return 1.0 if scale is None else float(scale)

    @rate_scale.setter
    def rate_scale(self, scale: float) -> None:
        session = self._session
        if schedule_free_variables(session.state.slots):
            raise ConfigError(
                "A schedule-free optimizer sets its own rate, which cannot be scaled."
            )
        placed = session.steps.tables.put(np.float32(scale))
        session.state = session.state._replace(rate_scale=placed)

    def request_stop(self) -> None:
        """Ends the run. The next `train` on the same `Dataset` goes on from this place in it."""
        self.stop_requested = True

    def save(self) -> None:
        """Saves a checkpoint now, if there is a `model_dir` and all variables are finite."""
        self._check_losses(0)
        finite = jax.device_get(all_finite(self._session.state.variables))
        if broken := [name for name, is_finite in finite.items() if not is_finite]:
            raise self._diverged(f"After step {self.step}, {broken[0]!r} holds NaN or infinity")
        self._session.save()

    def keep_best(self) -> None:
        """Keeps the present variables and slots, in `model_dir/best` or else in memory."""
        session = self._session
        self.save()
        if session.store:
            session.store.keep_as(self.step, _BEST)
        else:
            session.best = {name: array[...] for name, array in session.arrays().items()}

    def restore_best(self) -> None:
        """Goes back to what `keep_best` kept. The global step stays."""
        session = self._session
        store = session.store
        best = open_checkpoint(store.model_dir / _BEST).arrays if store else session.best
        arrays = {k: v for k, v in best.items() if k != state_arrays.STEP}
        session.state, _ = state_arrays.overwrite(session.steps, session.state, arrays)
        self._went_back = True

    def _took_step(self, loss: jax.Array, examples: int) -> None:
        self.step += 1
        self.examples += examples
        self._losses.append((self.step, loss))
        if len(self._losses) >= _STEPS_AHEAD + self._burst:
            self._await_burst()

    def _await_burst(self) -> None:
        """Sleeps until the device is nearly idle, so as not to disturb it at every step.

        The next burst of steps is short enough that a stop or a NaN is soon seen to.
        """
        self._losses[-1 - _STEPS_AHEAD][1].block_until_ready()
        self._check_losses(_STEPS_AHEAD)
        (step, then), now = self._last_wait, time.perf_counter()
        fitting = int(_BURST_SECONDS * (self.step - step) / (now - then))
        self._burst = min(max(fitting, 1), 2 * self._burst, _LONGEST_BURST)
        self._last_wait = (self.step, now)

    def _tell_hooks(self, event: str, *arguments: Any) -> None:
        for hook in self._hooks:
            getattr(hook, event)(self, *arguments)

    def _check_losses(self, leave: int) -> None:
        while len(self._losses) > leave:
            step, loss = self._losses.popleft()
            self._loss = float(loss)
            if not math.isfinite(self._loss):
                raise self._diverged(
                    f"The loss is {'NaN' if math.isnan(self._loss) else 'infinite'} at step {step}"
                )

    def _diverged(self, what: str) -> NanLossError:
        store = self._session.store
        if store:
            store.wait()
        saved = store.steps() if store else []
        kept = f" The last good checkpoint is that of step {saved[-1]}." if saved else ""
        return NanLossError(
            f"{what}, so training stopped.{kept} Look for NaN or huge values among the features, "
            "scale them with `normalizer_fn`, lower the learning rate, or set `gradient_clip_norm`."
        )
