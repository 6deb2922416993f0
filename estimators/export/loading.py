"""Opens an export as a model that predicts.

It runs the export's graphs, or if this JAX cannot run those, is rebuilt from its declaration.
"""

import contextlib
import dataclasses
import functools
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, Self

import jax
import numpy as np

from estimators import declarations, forking
from estimators.checkpoint import Checkpoint
from estimators.data import Pass, as_input
from estimators.data.threads import prefetch
from estimators.errors import CheckpointError
from estimators.export import chain, graphs, versions
from estimators.export.predictor import Predictor
from estimators.feature_column import Column
from estimators.feature_column.vectors import row_words
from estimators.feeding.encoded_input import EncodedInput, raw_text
from estimators.feeding.training_data import TrainingData
from estimators.files import AnyPath
from estimators.heads import ModeKeys
from estimators.inference import Predictions, as_list, examples, select, with_kept
from estimators.migration import bind_input_fn
from estimators.persistence import compatibility, state_arrays
from estimators.pickling import WithCode
from estimators.step.definition import ModelDefinition, VariableKey, find_variable
from estimators.step.model import Model
from estimators.tables.cpu.tables import HostTables
from estimators.tables.stack import Stacked

_logger = logging.getLogger(__name__)
_Code = tuple[Any, Mapping[str, Any], Any]


class Export(NamedTuple):
    """An export in memory.

    Attributes:
        reopen: Makes this again from other copies of `variables`. It can be pickled.
    """

    model: Model
    predictor: Predictor
    variables: dict[str, Any]
    data: TrainingData
    reopen: Callable[[Mapping[str, Any]], "Export"]


class ExportedModel:
    """A model that predicts, and cannot train. `load` makes one. It can be copied and pickled."""

    def __init__(self, export: Export) -> None:
        self._export = export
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
        source = as_input(bind_input_fn(input_fn, mode=ModeKeys.PREDICT), predicting=True)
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

    def get_vocabulary(self, column: Column | str) -> list[Any]:
        """Returns a column's words in the order of their rows. Any further rows have no word."""
        return row_words(self._model.resolved, column)

    def _batches(self, reading: EncodedInput, keys: Any) -> Iterator[Predictions]:
        encoded = reading.rows(Pass())
        encoded = prefetch(encoded) if reading.source.dataset else encoded
        with contextlib.closing(encoded):
            for own, _ in encoded:
                reading.report()
                found = select(self._predictor(own), keys)
                yield with_kept(found, raw_text(own))
        reading.report(finished=True)


def export_of(model: ExportedModel) -> Export:
    """Returns the parts of an exported model, for the rest of the library."""
    return model._export  # noqa: SLF001


def load_export(
    path: str | os.PathLike[str],
    *,
    model_fn: Callable[..., Any] | None = None,
    params: Mapping[str, Any] | None = None,
    feature_columns: Iterable[Column] | None = None,
) -> ExportedModel:
    """Opens one version of an export, or the newest under `path`.

    The other arguments stand for what was Python code. They are used only if this JAX cannot run
    the stored graphs.
    """
    return ExportedModel(open_export(path, model_fn, params, feature_columns))


def open_export(
    path: str | os.PathLike[str], model_fn: Any = None, params: Any = None, columns: Any = None
) -> Export:
    folder = versions.newest(path)
    if folder is None:
        raise CheckpointError(f"{path} holds no export. Write one with `estimators export`.")
    code = (model_fn, params or {}, None if columns is None else list(columns))
    return load_version(chain.open_version(folder), code)


def load_version(
    version: chain.Version,
    code: _Code = (None, {}, None),
    *,
    kept: Mapping[str, jax.Array] | None = None,
    compiled: Export | None = None,
) -> Export:
    """Reads a version into memory.

    Args:
        code: The `model_fn`, `params` and `feature_columns` of `load_export`.
        kept: Arrays to take in place of the stored ones.
        compiled: An export that has the same graphs, which then need not compile again.
    """
    version.verify_replaced_arrays()
    weights = version.weights()
    arrays = {**weights.arrays, **(kept or {})}
    weights = dataclasses.replace(weights, arrays={})  # `reopen` keeps this, and is pickled.
    serialized = {} if compiled else {name: own[...] for name, own in version.graphs.arrays.items()}
    stored = dataclasses.replace(version.graphs, arrays=serialized)
    return _open(weights, stored, version.manifest["jax"], code, arrays, compiled)


def _open(
    weights: Checkpoint,
    stored: Checkpoint,
    written_by: str,
    code: _Code,
    arrays: Mapping[str, Any],
    compiled: Export | None = None,
) -> Export:
    """Builds an export from its parts, of which only `arrays`, the weights, are large."""
    forking.check_not_forked()
    data = TrainingData.from_json(weights.metadata["notes"])
    if compiled:
        model, traced = compiled.model, compiled.predictor.graphs
        if model.learned != weights.metadata["learned"]:
            model = _model(model.definition, weights.metadata)
    else:
        described = dataclasses.replace(weights, arrays=arrays)
        model, traced = _model_and_graphs(described, stored, written_by, code, data)
    variables = {name: _load(name, array) for name, array in arrays.items()}
    reopen = functools.partial(_open, weights, stored, written_by, code)
    return Export(model, Predictor(model.encoder, traced, variables), variables, data, reopen)


def _model_and_graphs(
    weights: Checkpoint, stored: Checkpoint, written_by: str, code: _Code, data: TrainingData
) -> tuple[Model, graphs.Graphs]:
    try:
        exported = {name: graphs.deserialize(own[...]) for name, own in stored.arrays.items()}
    except Exception as error:  # What JAX raises for a graph that it does not take varies.
        problem = _why_refused(error, weights.path.parent, written_by)
        model = _rebuild(weights, *code, problem)
        traced = graphs.trace(model, data)
        graphs.check_variables(traced, weights.arrays, weights.path.parent)
        _logger.warning("%s. The model was rebuilt from its declaration.", problem)
        return model, traced
    return _from_graphs(exported, stored.metadata, weights.metadata)


def _why_refused(error: Exception, folder: AnyPath, written_by: str) -> str:
    if isinstance(error, graphs.NeedsX64Error):
        return (
            f"{folder} has 64-bit variables, and `jax_enable_x64` is off here. Turn it on, as with "
            "JAX_ENABLE_X64=1, to run the model as it was exported. Without it the model has to be "
            "rebuilt in 32 bits"
        )
    return (
        f"JAX {jax.__version__} does not take the graphs that JAX {written_by} wrote to {folder} "
        f"({str(error)[:200]})"
    )


def _from_graphs(
    exported: Mapping[str, Any], interface: Mapping[str, Any], declaration: Mapping[str, Any]
) -> tuple[Model, graphs.Graphs]:
    mentions, shapes = interface["normalizers"], graphs.Shapes(**interface["shapes"])
    own = {i: exported[name] for i in mentions if (name := f"normalizer/{i}") in exported}
    columns = graphs.restore_columns(declaration["columns"], mentions, own)
    traced = graphs.Graphs(
        [exported[f"predict/{i}"] for i in range(len(shapes.bags))],
        shapes,
        interface["variables"],
        [tuple(key) if isinstance(key, list) else key for key in interface["keys"]],
        declarations.rebuild(interface["head"], (), _absent),
        interface["sequence_groups"],
        # For exports that do not say: the ready-made models treat examples independently.
        interface.get("independent", graphs.holds_no_code(declaration)),
    )
    return _model(ModelDefinition.of(_absent, columns), declaration), traced


def _rebuild(
    weights: Checkpoint, model_fn: Any, params: Mapping[str, Any], columns: Any, problem: str
) -> Model:
    declaration = weights.metadata
    try:
        stored = declarations.StoredModel(declaration["columns"], columns, _absent)
        model_fn = model_fn or stored.argument(declaration["model_fn"], "model_fn=...")
        params = stored.params(declaration["params"], params)
    except CheckpointError as error:
        raise CheckpointError(f"{problem}. {error}") from None
    model = _model(ModelDefinition.of(model_fn, stored.columns, params), declaration)
    compatibility.check(model, declaration, weights.path)
    return model


def _model(definition: ModelDefinition, declaration: Mapping[str, Any]) -> Model:
    return Model(definition, declaration["learned"], declaration["precision"])


def _load(name: str, array: Any) -> Any:
    if isinstance(array, jax.Array):
        return array
    if name == state_arrays.STEP:
        return array[...]
    stored = Stacked({})
    HostTables().load(stored, name, jax.ShapeDtypeStruct(array.shape, array.dtype), array)
    return stored[name]


def _absent(*_: Any) -> NoReturn:
    raise CheckpointError("An export holds no Python code.")
