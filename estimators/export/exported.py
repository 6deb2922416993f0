"""The model that an export loads as."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from estimators.data import Pass, as_input
from estimators.data.threads import prefetch
from estimators.export.graphs import Graphs
from estimators.export.predictor import Predictor
from estimators.feature_column import Column
from estimators.feeding.reading import Reading, raw_text
from estimators.heads import ModeKeys
from estimators.migration import bind_input_fn
from estimators.step.model import Model
from estimators.step.recipe import VariableKey, find_variable
from estimators.training import inference


class ExportedModel:
    """A model that predicts, and cannot train. `load` makes one."""

    def __init__(
        self, model: Model, graphs: Graphs, variables: Mapping[str, Any], notes: Mapping[str, Any]
    ) -> None:
        self._model, self._variables, self._notes = model, variables, notes
        self._predictor = Predictor(model.encoder, graphs, variables)

    @property
    def feature_columns(self) -> tuple[Column, ...]:
        return self._model.recipe.columns

    @property
    def dataset_options(self) -> dict[str, Any]:
        """The `options()` of the `Dataset` that it was trained on; empty if there was none."""
        return dict(self._notes.get("dataset", {}))

    def predict(
        self,
        input_fn: Any,
        predict_keys: str | Sequence[Any] | None = None,
        yield_single_examples: bool = True,
        *,
        keep: str | Sequence[str] | None = None,
    ) -> Iterator[dict[Any, Any]]:
        """Yields a dict for each example, as `Estimator.predict` does."""
        keys = [predict_keys] if isinstance(predict_keys, str) else predict_keys
        kept = [keep] if isinstance(keep, str) else list(keep or ())
        source = as_input(bind_input_fn(input_fn, mode=ModeKeys.PREDICT))
        reading = Reading(self._model, source, self._notes, labelled=False, raw_keys=kept)
        batches = self._batches(reading, keys)
        return inference.examples(batches) if yield_single_examples else batches

    def get_variable_names(self) -> list[str]:
        return sorted(self._variables)

    def get_variable_value(self, variable: VariableKey) -> np.ndarray:
        """Returns a copy of a variable, given by its name or, for a table, by its column."""
        name = find_variable(variable, self._variables, self.feature_columns, "The call")
        return np.array(self._variables[name])

    def _batches(self, reading: Reading, keys: Any) -> Iterator[inference.Predictions]:
        encoded = reading.rows(Pass())
        encoded = prefetch(encoded) if reading.source.dataset else encoded
        with contextlib.closing(encoded):
            for own, _ in encoded:
                reading.report()
                found = inference.select(self._predictor(own), keys)
                yield inference.with_kept(found, raw_text(own))
        reading.report(finished=True)
