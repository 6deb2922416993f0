"""What a checkpoint keeps beside its arrays, about the run that wrote it."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from estimators.feeding.resume_point import ResumePoint
from estimators.feeding.training_data import TrainingData


@dataclasses.dataclass
class Notes:
    """The part of a model's state that lives on the host.

    Attributes:
        data: How the training data was read.
        resume: Where training stands in that data.
        hooks: The JSON behind `Run.notes`.
        eval_data: The `source` and `options` of the rows that a config evaluates on.
    """

    data: TrainingData = dataclasses.field(default_factory=TrainingData)
    resume: ResumePoint = dataclasses.field(default_factory=ResumePoint)
    hooks: dict[str, Any] = dataclasses.field(default_factory=dict)
    eval_data: dict[str, Any] | None = None

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, Any]) -> Self:
        stored = copy.deepcopy(metadata.get("notes", {}))
        resume = ResumePoint.from_json(stored.get("place", {}))
        return cls(
            TrainingData.from_json(stored), resume, stored.get("hooks", {}), stored.get("eval")
        )

    def to_json(self) -> dict[str, Any]:
        own = {"place": self.resume.to_json(), "hooks": self.hooks, "eval": self.eval_data}
        return copy.deepcopy(self.data.to_json() | own)
