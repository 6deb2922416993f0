"""`compile_model`: a model as pure functions, for programs with their own training loop."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax

from estimators import data
from estimators.checkpoint import open_checkpoint, write_checkpoint
from estimators.data.memory_batch import label_shapes
from estimators.encoding import learning
from estimators.encoding.batch import Batch
from estimators.encoding.packer import check_equal_lengths
from estimators.feature_column import Column
from estimators.feeding.labels import LabelReader
from estimators.feeding.reading import learn
from estimators.step import state_arrays
from estimators.step.model import Model
from estimators.step.recipe import Recipe
from estimators.step.run_config import RunConfig
from estimators.step.state import StepInfo, TrainState
from estimators.step.state_arrays import RestoreReport
from estimators.step.steps import Steps
from estimators.tables import devices
from estimators.tables.cpu import heap


class Program:
    """What `compile_model` returns. Its steps are pure, and are the caller's to `jax.jit`."""

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._packer = steps.packer()

    @property
    def compiler_options(self) -> dict[str, Any] | None:
        """What `jax.jit` needs under that name, for the steps to follow the `RunConfig`."""
        return self._steps.compiler_options

    def encode(self, features: Any, labels: Any = None) -> Batch:
        """Returns raw features and labels as arrays, in shapes that seldom change."""
        model = self._steps.model
        readers: list[Any] = [model.encoder]
        readers += [] if labels is None else [LabelReader(model.head, label_shapes(labels))]
        records = data.from_arrays(features, labels, [f for r in readers for f in r.fields])
        batch = self._packer({k: v for r in readers for k, v in r.encode(records).items()})
        if batch.sequences:
            check_equal_lengths(batch, self._steps.survey(batch).sequence_groups)
        return self._steps.tables.put_batch(batch)

    def init(self, key: jax.Array, batch: Batch) -> TrainState:
        """Returns the state before the first step. Variables take their shapes from `batch`."""
        self._steps.survey(batch)
        with devices.explaining_memory(self._steps.tables, self._steps.describe_size):
            state = self._steps.init(key)
        heap.use_huge_pages(state)
        return state

    def train_step(self, state: TrainState, batch: Batch) -> tuple[TrainState, StepInfo]:
        """Takes one step. Donate `state`, or each step copies every table."""
        return self._steps.train_step(state, batch)

    def eval_step(self, state: TrainState, batch: Batch) -> tuple[jax.Array, dict[str, Any]]:
        """Returns the batch's loss, and its metrics for a `metrics.Tally` to add up."""
        return self._steps.eval_step(state.variables, batch)

    def predict_step(self, state: TrainState, batch: Batch) -> dict[Any, jax.Array]:
        """Returns the predictions that are numbers."""
        return self._steps.predict_step(state.variables, batch).predictions

    def save(self, path: str | os.PathLike[str], state: TrainState) -> None:
        """Writes the variables and slots, by name, as one checkpoint folder."""
        arrays = state_arrays.to_arrays(self._steps, state)
        write_checkpoint(path, arrays, {"learned": self._steps.model.learned})

    def restore(
        self, path: str | os.PathLike[str], state: TrainState
    ) -> tuple[TrainState, RestoreReport]:
        """Returns `state` with all that a checkpoint holds of it, and what did and did not match.

        If `state.slots` is `None`, no slot is read. Restore again once there are slots.
        """
        checkpoint, own = open_checkpoint(path), self._steps.model.learned
        stored = checkpoint.metadata.get("learned", {})
        if changed := [topic for topic in own if stored.get(topic, own[topic]) != own[topic]]:
            warnings.warn(
                f"{checkpoint.path} was trained with another {changed[0]}, so its variables do "
                "not fit this model's input. Pass the same data as `learn_from`.",
                stacklevel=2,
            )
        return state_arrays.overwrite(self._steps, state, checkpoint.arrays)


def compile_model(
    model_fn: Callable[..., Any],
    *,
    feature_columns: Iterable[Column],
    params: Mapping[str, Any] | None = None,
    optimizer: Any = None,
    config: RunConfig | None = None,
    learn_from: Any = None,
    **options: Any,
) -> Program:
    """Compiles a model into pure functions. `Estimator` is a loop over the same ones.

    Args:
        model_fn: As for `Estimator`, like `feature_columns`, `params` and `optimizer`.
        config: Its `precision`, `devices`, `min_sharded_rows` and `routing` apply. For what
            `deterministic` does, pass `Program.compiler_options` to `jax.jit`.
        learn_from: Input as `Estimator.train` takes it, if a column or the head learns from data.
        **options: `Estimator`'s multipliers, `gradient_clip_norm`, `table_optimizers` and
            `sparse_updates`.
    """
    config = config or RunConfig()
    recipe = Recipe.of(model_fn, feature_columns, params, optimizer, **options)
    if learn_from is None:
        learned = learning.learn_all(recipe.columns, {}, None)
    else:
        learned = learn(Model(recipe, {}, config.precision), data.as_input(learn_from))
    model = Model(recipe, learned, config.precision)
    model.check_learned()
    return Program(Steps(model, config))
