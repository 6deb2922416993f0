"""`LoadedModel`: a model whose variables are on the devices."""

import dataclasses
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import jax

from estimators import declarations
from estimators.checkpoint import Checkpoint
from estimators.data import Input
from estimators.encoding.batch import Batch
from estimators.feeding.encoded_input import EncodedInput
from estimators.feeding.feeder import Feeder
from estimators.persistence import compatibility, state_arrays
from estimators.persistence.notes import Notes
from estimators.step.run_config import RunConfig
from estimators.step.state import TrainState
from estimators.step.steps import Steps

_Result = TypeVar("_Result")
IN_MEMORY = Path("(in memory)")


@dataclasses.dataclass(eq=False)
class LoadedModel:
    """Compiled steps, and the state that they run on.

    Attributes:
        lock: A train step donates `state`, so that step and every other thread's reads hold this.
        slots_on_disk: The checkpoint that has the slots, if `state` was restored without them.
    """

    steps: Steps
    state: TrainState
    notes: Notes
    feeder: Feeder
    lock: threading.RLock
    slots_on_disk: Checkpoint | None = None
    has_trained: bool = False

    @property
    def step(self) -> int:
        with self.lock:
            return int(self.state.step)

    def encoded(self, source: Input, **options: Any) -> EncodedInput:
        return EncodedInput(self.steps.model, source, self.notes.data, **options)

    def train(self, batch: Batch) -> jax.Array:
        """Starts a train step, and returns its loss without waiting for it."""
        with self.lock:
            self.state, info = self.steps.train(self.state, batch)
        self.has_trained = True
        return info.loss

    def infer(self, step: Callable[[Any, Batch], _Result], batch: Batch) -> _Result:
        """Starts the evaluate or the predict step, on the variables as they are now."""
        with self.lock:
            return step(self.state.variables, batch)

    def as_checkpoint(self, class_name: str, config: RunConfig) -> Checkpoint:
        """Returns the state as a checkpoint, whose arrays can be read until the next train step."""
        model, definition = self.steps.model, self.steps.model.definition
        arguments = {
            field.name: declarations.describe(getattr(definition, field.name), definition.columns)
            for field in dataclasses.fields(definition)
            if field.name != "columns"
        }
        run = dataclasses.asdict(config.replace(model_dir=None, devices=1, routing="auto"))
        metadata = {
            **compatibility.declaration(model),
            "learned": model.learned,
            "notes": self.notes.to_json(),
            "estimator": {"class": class_name, "arguments": arguments, "run": run},
        }
        return Checkpoint(self.arrays(), metadata, self.step, IN_MEMORY)

    def arrays(self) -> dict[str, Any]:
        """Returns the variables and slots by name. Indexing one copies it to the host."""
        on_disk = self.slots_on_disk.arrays if self.slots_on_disk else {}
        return {**on_disk, **state_arrays.to_arrays(self.steps, self.state)}
