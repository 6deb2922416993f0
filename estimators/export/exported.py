"""The model that an export loads as."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from estimators import forking
from estimators.data import Pass, as_input
from estimators.data.threads import prefetch
from estimators.export.predictor import Predictor
from estimators.feature_column import Column
from estimators.feeding.encoded_input import EncodedInput, raw_text
from estimators.feeding.training_data import TrainingData
from estimators.heads import ModeKeys
from estimators.inference import Predictions, as_list, examples, select, with_kept
from estimators.migration import bind_input_fn
from estimators.pickling import WithCode
from estimators.step.definition import VariableKey, find_variable
from estimators.step.model import Model


class Export(NamedTuple):
    """An export in memory.

    Attributes:
        reopen: Makes this again from other copies of `variables`. It can be pickled.
    """

    model: Model
    predictor: Predictor
    variables: Mapping[str, Any]
    data: TrainingData
    reopen: Callable[[Mapping[str, Any]], "Export"]


class ExportedModel:
    """A model that predicts, and cannot train. `load` makes one. It can be copied and pickled."""

    def __init__(self, export: Export) -> None:
        self._model, self._predictor, self._variables, self._data, self._reopen = export

    def __copy__(self) -> Self:
        return self  # Nothing changes it.

    def __getstate__(self) -> tuple[Any, ...]:
        variables = {name: self.get_variable_value(name) for name in self._variables}
        return WithCode(self._reopen), variables

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        reopen, variables = state
        ExportedModel.__init__(self, reopen(variables))

    @property
    def feature_columns(self) -> tuple[Column, ...]:
        return self._model.definition.columns

    @property
    def dataset_options(self) -> dict[str, Any]:
        """The `options()` of the `Dataset` that it was trained on; empty if there was none."""
        return dict(self._data.options)

    def predict(
        self,
        input_fn: Any,
        predict_keys: str | Sequence[Any] | None = None,
        yield_single_examples: bool = True,
        *,
        keep: str | Sequence[str] | None = None,
    ) -> Iterator[dict[Any, Any]]:
        """Yields a dict for each example, as `Estimator.predict` does."""
        keys = None if predict_keys is None else as_list(predict_keys)
        source = as_input(bind_input_fn(input_fn, mode=ModeKeys.PREDICT))
        reading = EncodedInput(
            self._model, source, self._data, labelled=False, raw_keys=as_list(keep)
        )
        batches = self._batches(reading, keys)
        return examples(batches) if yield_single_examples else batches

    def get_variable_names(self) -> list[str]:
        return sorted(self._variables)

    def get_variable_value(self, variable: VariableKey) -> np.ndarray:
        """Returns a copy of a variable, given by its name or, for a table, by its column."""
        forking.check_not_forked()
        name = find_variable(variable, self._variables, self.feature_columns, "The call")
        return np.array(self._variables[name])

    def _batches(self, reading: EncodedInput, keys: Any) -> Iterator[Predictions]:
        encoded = reading.rows(Pass())
        encoded = prefetch(encoded) if reading.source.dataset else encoded
        with contextlib.closing(encoded):
            for own, _ in encoded:
                reading.report()
                found = select(self._predictor(own), keys)
                yield with_kept(found, raw_text(own))
        reading.report(finished=True)
