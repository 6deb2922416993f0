"""Keeps a model's compiled steps for as long as they fit the state that is loaded."""

from typing import NamedTuple

from estimators.data import Input
from estimators.encoding import learning
from estimators.encoding.batch import Batch
from estimators.feeding.encoded_input import EncodedInput
from estimators.feeding.feeder import Feeder
from estimators.feeding.training_data import TrainingData
from estimators.heads import ModeKeys
from estimators.step.definition import ModelDefinition
from estimators.step.model import Model
from estimators.step.run_config import RunConfig
from estimators.step.steps import Steps


class Compiled(NamedTuple):
    """Steps, the feeder of their batches, and the batch that they were traced with."""

    steps: Steps
    feeder: Feeder
    sample: Batch


class StepsCache:
    """Holds the last steps. Their shapes depend on what the columns learned, such as vocabularies.

    Attributes:
        model: The model with what its columns last learned; at first, with nothing.
    """

    def __init__(self, definition: ModelDefinition, config: RunConfig) -> None:
        self.model, self._config = Model(definition, {}, config.precision), config
        self._last: Compiled | None = None

    def get(
        self, learned: learning.Learned, mode: ModeKeys, source: Input | None, data: TrainingData
    ) -> Compiled:
        """Returns steps that serve `mode`. New ones are traced with the start of `source`."""
        definition = self.model.definition
        learned = learning.learn_all(definition.columns, learned, None)
        if source is not None:
            learned |= learning.learn_types(definition.columns, learned, source)
        if learned != self.model.learned:
            self.model, self._last = Model(definition, learned, self._config.precision), None
        self.model.check_learned()
        if not (self._last and self._last.steps.serves(mode)):
            if source is None:
                sample = self.model.blank_batch()
            else:
                sample = EncodedInput(
                    self.model, source, data, labelled=mode != ModeKeys.PREDICT
                ).sample()
            steps = Steps(self.model, self._config, sample, mode)
            self._last = Compiled(steps, Feeder(steps), sample)
        return self._last

    def describe_size(self) -> str:
        return self._last.steps.describe_size() if self._last else "Its tables were not yet made"
