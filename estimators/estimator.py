"""`Estimator`: train, evaluate and predict with a `model_fn`."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from estimators import declarations
from estimators.checkpoint import WarmStartSource, open_checkpoint, slot_key, split_key
from estimators.data import Input, as_input
from estimators.distributed import hosts
from estimators.errors import ConfigError, suggest
from estimators.feature_column import Column
from estimators.heads import ModeKeys
from estimators.migration import bind_input_fn, without
from estimators.step import state_arrays
from estimators.step.recipe import Recipe, VariableKey, find_variable, resolve_optimizer
from estimators.step.run_config import RunConfig
from estimators.summaries import ColumnTableHook, Recorder
from estimators.summaries.logs import evaluation_folder
from estimators.training import inference, loop
from estimators.training.hooks import Hook, LoggingHook
from estimators.training.session import Session

Path = str | os.PathLike[str]

_without_hooks = without(
    "hooks",
    advice="Use what the call returns. During training, `EvalSpec` takes `Hook`s.",
)


class Estimator:
    """A model that stays in memory, compiled, between calls.

    Args:
        model_fn: A function of `(features, labels, mode, params)` that builds linen modules
            inline and returns an `EstimatorSpec`.
        feature_columns: Every column that it uses.
        params: Handed to it as they are.
        optimizer: Any optax transformation, or one of TensorFlow's names. Left out, it is Adam at
            0.01.
        model_dir: Where checkpoints go, and training resumes from. Without it none are written.
        config: A `RunConfig`.
        embedding_lr_multipliers: For a column or its name, a number or schedule that multiplies
            its table's learning rate. The constant 0 freezes the table.
        gradient_multipliers: For a variable, what multiplies its gradient before clipping.
        gradient_clip_norm: The most that the norm of all gradients together may be.
        table_optimizers: For a column, a variable's name or a prefix such as `"linear/*"`, an
            optimizer of its own.
        sparse_updates: Whether a step moves only the rows in its batch, and their slots.
        warm_start_from: Where the variables come from while `model_dir` has no checkpoint: a
            model folder, a TensorFlow checkpoint, `WarmStartSettings`, or a dict of arrays.
    """

    @without(
        "input_layer_partitioner",
        "partitioner",
        advice="`RunConfig(devices=...)` shards the tables.",
    )
    def __init__(
        self,
        model_fn: Callable[..., Any],
        *,
        feature_columns: Iterable[Column],
        params: Mapping[str, Any] | None = None,
        optimizer: Any = None,
        model_dir: Path | None = None,
        config: RunConfig | None = None,
        embedding_lr_multipliers: Mapping[VariableKey, Any] | None = None,
        gradient_multipliers: Mapping[VariableKey, float] | None = None,
        gradient_clip_norm: float | None = None,
        table_optimizers: Mapping[VariableKey, Any] | None = None,
        sparse_updates: bool = True,
        warm_start_from: WarmStartSource | None = None,
    ) -> None:
        recipe = Recipe.of(
            model_fn,
            feature_columns,
            params,
            optimizer,
            table_optimizers=table_optimizers,
            embedding_lr_multipliers=embedding_lr_multipliers,
            gradient_multipliers=gradient_multipliers,
            gradient_clip_norm=gradient_clip_norm,
            sparse_updates=sparse_updates,
        )
        config = RunConfig() if config is None else config
        if not isinstance(config, RunConfig):
            raise ConfigError(f"`config` must be a `RunConfig`, not {config!r:.200}.")
        self._session = Session(recipe, config, model_dir or config.model_dir, warm_start_from)
        self._session.describe = functools.partial(_describe, type(self).__name__, config)
        self._recorder = Recorder(self._session)

    @property
    def model_dir(self) -> str | None:
        store = self._session.store
        return os.fspath(store.model_dir) if store else None

    @property
    def config(self) -> RunConfig:
        return self._session.config

    @property
    def params(self) -> dict[str, Any]:
        return dict(self._session.recipe.params)

    @property
    def feature_columns(self) -> tuple[Column, ...]:
        return self._session.recipe.columns

    def train(
        self,
        input_fn: Any,
        hooks: Iterable[Hook] | None = None,
        steps: int | None = None,
        max_steps: int | None = None,
        *,
        resume: bool | None = None,
    ) -> Self:
        """Trains until the input ends, for `steps` more steps, or until step `max_steps`.

        Args:
            input_fn: A `Dataset`, a `(features, labels)` pair, an iterable of pairs, or a
                function that returns one of these, and may take `mode`, `params` and `config`.
            hooks: `Hook`s.
            resume: Whether to go on from the last call's place in the same `Dataset`, so that its
                `epochs` are a total. Left out, only a call that was interrupted is resumed.
        """
        hooks = list(hooks or ())
        if strangers := [hook for hook in hooks if not isinstance(hook, Hook)]:
            raise ConfigError(f"`hooks` must hold subclasses of `Hook`, not {strangers[0]!r:.200}.")
        if self.config.log_step_count_steps and hosts.index() == 0:
            hooks.append(LoggingHook(self.config.log_step_count_steps))
        with self._recorder.training() as recording:
            hooks = [ColumnTableHook(), *recording, *hooks]
            source = self._input(input_fn, ModeKeys.TRAIN)
            loop.train(self._session, source, hooks, steps, max_steps, resume)
        return self

    @_without_hooks
    def evaluate(
        self,
        input_fn: Any,
        steps: int | None = None,
        checkpoint_path: Path | None = None,
        name: str | None = None,
        slice_by: str | Sequence[str] | None = None,
        group_by: str | None = None,
    ) -> dict[str, Any]:
        """Returns the metrics over one pass of the input, or over at most `steps` batches.

        Args:
            checkpoint_path: A checkpoint to use in place of the newest.
            name: Keeps the logs of several evaluation sets apart.
            slice_by: Fields by whose values to give the metrics too, under `"slices"`.
            group_by: A field, such as the user, within whose values to take AUC too.
        """
        slices, folder = _listed(slice_by) or [], evaluation_folder(name)
        session, source = self._at(checkpoint_path), self._input(input_fn, ModeKeys.EVAL)
        metrics = inference.evaluate(session, source, steps, slices, group_by)
        self._recorder.evaluation(folder, metrics)
        return metrics

    @_without_hooks
    def predict(
        self,
        input_fn: Any,
        predict_keys: str | Sequence[Any] | None = None,
        yield_single_examples: bool = True,
        *,
        checkpoint_path: Path | None = None,
        keep: str | Sequence[str] | None = None,
    ) -> Iterator[dict[Any, Any]]:
        """Yields a dict for each example, in the order of the input, which needs no labels.

        Args:
            predict_keys: Which predictions to give; all, if left out.
            yield_single_examples: If false, yields a dict of arrays for each batch.
            checkpoint_path: A checkpoint to use in place of the newest.
            keep: Fields of the input to copy into each dict as text, such as a row's id.
        """
        session, keys = self._at(checkpoint_path), _listed(predict_keys)
        source = self._input(input_fn, ModeKeys.PREDICT)
        batches = inference.predict(session, source, keys, _listed(keep) or [])
        return inference.examples(batches) if yield_single_examples else batches

    def export(self, path: Path, format: str = "estimators") -> str:
        """Writes a new numbered folder under `path` that predicts from raw features. Returns it.

        `format="saved_model"` writes one for TensorFlow Serving, and needs TensorFlow.
        """
        from estimators.export import export_model

        return export_model(self._session, path, format)

    def set_optimizer(self, optimizer: Any) -> Self:
        """Trains with another optimizer from now on. It takes over the slots that still apply."""
        recipe = dataclasses.replace(self._session.recipe, optimizer=resolve_optimizer(optimizer))
        self._session.change(recipe)
        return self

    def latest_checkpoint(self) -> str | None:
        """Returns the path of the newest checkpoint in `model_dir`, if there is one."""
        store = self._session.store
        steps = store.steps() if store else []
        return os.fspath(store.open(steps[-1]).path) if store and steps else None

    def get_variable_names(self) -> list[str]:
        return sorted(key for key in self._session.arrays() if not state_arrays.is_slot(key))

    def get_variable_value(self, variable: VariableKey) -> np.ndarray:
        """Returns a copy of a variable, given by its name or, for a table, by its column."""
        arrays = self._session.arrays()
        return np.array(arrays[self._find(variable, arrays)][...], copy=None)

    def get_slot_names(self, variable: VariableKey | None) -> list[str]:
        """Returns the names of a variable's slots; for `None`, of the optimizer's shared state."""
        arrays = self._session.arrays()
        name = None if variable is None else self._find(variable, arrays)
        return sorted(slot for owner, slot in map(split_key, arrays) if slot and owner == name)

    def get_slot(self, variable: VariableKey | None, slot: str) -> np.ndarray:
        """Returns a copy of a slot, such as Adagrad's `sum_of_squares` or Adam's `mu` and `nu`."""
        arrays = self._session.arrays()
        name = None if variable is None else self._find(variable, arrays)
        if slot_key(name, slot) not in arrays:
            hint = suggest(slot, self.get_slot_names(variable))
            raise ConfigError(f"{name or 'The optimizer'!r} has no slot {slot!r}. {hint}")
        return arrays[slot_key(name, slot)][...]

    def _input(self, input_fn: Any, mode: ModeKeys) -> Input:
        return as_input(bind_input_fn(input_fn, mode=mode, params=self.params, config=self.config))

    def _find(self, variable: VariableKey, arrays: Mapping[str, Any]) -> str:
        names = [key for key in arrays if not state_arrays.is_slot(key)]
        return find_variable(variable, names, self.feature_columns, "The call")

    def _at(self, checkpoint_path: Path | None) -> Session:
        if checkpoint_path is None:
            return self._session
        if not isinstance(checkpoint_path, str | os.PathLike):
            raise ConfigError(
                f"`checkpoint_path` must be a path, not {checkpoint_path!r:.200}. It comes where "
                "TensorFlow's `evaluate` has `hooks`, which only `train` takes."
            )
        return self._session.at(open_checkpoint(checkpoint_path))


def _describe(kind: str, config: RunConfig, recipe: Recipe) -> dict[str, Any]:
    """Returns what `load` needs beside the columns."""
    names = [field.name for field in dataclasses.fields(recipe) if field.name != "columns"]
    arguments = {n: declarations.describe(getattr(recipe, n), recipe.columns) for n in names}
    run = dataclasses.asdict(config.replace(model_dir=None, devices=1, routing="auto"))
    return {"estimator": {"class": kind, "arguments": arguments, "run": run}}


def _listed(keys: Any) -> list[Any] | None:
    return None if keys is None else [keys] if isinstance(keys, str) else list(keys)
