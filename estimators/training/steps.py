"""The pure steps: train, evaluate and predict."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from estimators import metrics
from estimators.encoding.batch import Batch
from estimators.errors import ConfigError
from estimators.heads import EstimatorSpec, ModeKeys
from estimators.layers import rows
from estimators.optimizers.loss_scale import current_scale, last_step_finite
from estimators.training import heap, mesh
from estimators.training.model import Model, Structure, Variables
from estimators.training.run_config import RunConfig
from estimators.training.splits import Splits
from estimators.training.updates import Updates


class TrainState(NamedTuple):
    """All that training changes.

    Attributes:
        step: How many steps have been taken.
        variables: A flat dict, by name.
        slots: The optimizer's state; `None` in a state that was opened only to predict.
        key: With the step, it decides dropout.
        rate_scale: If set, it multiplies every learning rate.
    """

    step: jax.Array
    variables: Variables
    slots: Any
    key: jax.Array
    rate_scale: jax.Array | None = None


class StepInfo(NamedTuple):
    """What a train step reports: the batch's loss before the update."""

    loss: jax.Array


class Steps:
    """Makes a model's state, and holds the pure functions of that state and a batch.

    `train`, `evaluate` and `predict` are those steps jitted, the first with its state donated.
    """

    def __init__(self, model: Model, config: RunConfig) -> None:
        self.model, self._precision = model, config.precision
        self.placement = mesh.choose(config.devices, config.min_sharded_rows)
        heap.reuse()
        self._surveyed: Structure | None = None
        self.train = jax.jit(self.train_step, donate_argnums=0)
        self.evaluate, self.predict = jax.jit(self.eval_step), jax.jit(self.predict_step)

    def init(self, key: jax.Array) -> TrainState:
        if not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
            key = jax.random.wrap_key_data(key)
        variables = self.create_variables(key)
        return self.start(key, variables, self.create_slots(variables))

    def train_step(self, state: TrainState, batch: Batch) -> tuple[TrainState, StepInfo]:
        """Takes one step. Donate `state`, or each step copies every table."""
        structure = self.survey(batch, ModeKeys.TRAIN)
        updates, spaces = self.updates, structure.spaces
        trimmed, slots = self.splits.trim(state.variables, state.slots)
        state = state._replace(variables=trimmed, slots=slots)
        by_row = {name: state.variables[name] for name in spaces if name not in updates.dense}
        visible = state.variables | self._gather(by_row, {name: name for name in by_row}, batch)
        scale = current_scale(state.slots)

        def objective(trainable: Variables) -> tuple[jax.Array, Any]:
            variables = visible | trainable
            for name in updates.dense:
                ids = batch.rows[rows.span(batch.layout, spaces[name])]
                variables[name] = self.placement.keep_whole(rows.take(variables[name], ids))
            key = jax.random.fold_in(state.key, state.step)
            spec, changed = self.model.apply(structure, variables, batch, ModeKeys.TRAIN, key)
            loss = _mean_loss(spec)
            return loss if scale is None else loss * scale, (loss, changed)

        trainable = {name: visible[name] for name in updates.trainable}
        gradients, (loss, changed) = jax.grad(objective, has_aux=True)(trainable)

        leaves, tree = jax.tree.flatten(state.slots)
        row_slots = {place: leaves[place] for place in updates.row_slots}
        gathered = self._gather(row_slots, updates.row_slots, batch)
        slots = jax.tree.unflatten(tree, [gathered.get(i, leaf) for i, leaf in enumerate(leaves)])
        extra = {} if state.rate_scale is None else {"rate_scale": state.rate_scale}
        steps, slots = updates.tx.update(gradients, slots, trainable, value=loss, **extra)
        if (finite := last_step_finite(slots)) is not None:
            changed = {name: jnp.where(finite, v, visible[name]) for name, v in changed.items()}
        moved, slots = self.splits.pin(optax.apply_updates(trainable, steps) | changed, slots)
        new_leaves = jax.tree.leaves(slots)
        step, loss = self.placement.keep_whole((state.step + 1, loss))
        tables = {name: table for name, table in by_row.items() if name in moved}
        moved |= self._scatter(tables, moved, {name: name for name in tables}, batch)
        scattered = self._scatter(row_slots, new_leaves, updates.row_slots, batch)
        slots = jax.tree.unflatten(tree, [scattered.get(i, x) for i, x in enumerate(new_leaves)])
        state = state._replace(step=step, variables=state.variables | moved, slots=slots)
        return state, StepInfo(loss)

    def eval_step(self, variables: Variables, batch: Batch) -> tuple[jax.Array, dict[str, Any]]:
        """Returns the batch's loss, and its metrics for `metrics.Tally` to add up."""
        spec = self._infer(variables, batch, ModeKeys.EVAL)
        found = dict(spec.metrics)
        if spec.head is None:
            losses = jnp.broadcast_to(jnp.ravel(spec.loss), (batch.size,))
            found.setdefault("average_loss", metrics.mean(losses))
        return self.placement.keep_whole((_mean_loss(spec), found))

    def predict_step(self, variables: Variables, batch: Batch) -> EstimatorSpec:
        """Returns the predictions that are numbers, and the head that adds the others."""
        spec = self._infer(variables, batch, ModeKeys.PREDICT)
        named = isinstance(spec.predictions, Mapping)
        predictions = dict(spec.predictions) if named else {"predictions": spec.predictions}
        for key, value in predictions.items():
            if jnp.shape(value)[:1] != (batch.size,):
                raise ConfigError(
                    f"The prediction {key!r} must have a row for each of {batch.size} examples, "
                    f"but has shape {jnp.shape(value)}."
                )
        # Outside `jit`, a head has added its words already.
        predictions = {
            key: value.astype(jnp.float32) if value.dtype in (jnp.bfloat16, jnp.float16) else value
            for key, value in predictions.items()
            if value.dtype != object
        }
        return EstimatorSpec(spec.mode, self.placement.keep_whole(predictions), head=spec.head)

    def _infer(self, variables: Variables, batch: Batch, mode: ModeKeys) -> EstimatorSpec:
        structure = self.survey(batch, mode)
        if batch.rows is not None:
            tables = {name: variables[name] for name in structure.spaces}
            variables = variables | self._gather(tables, {name: name for name in tables}, batch)
        return self.model.apply(structure, variables, batch, mode, jax.random.key(0))[0]

    def has_surveyed(self, mode: ModeKeys) -> bool:
        return self._surveyed is not None and (self._surveyed.labelled or mode == ModeKeys.PREDICT)

    def survey(self, batch: Batch, mode: ModeKeys | None = None) -> Structure:
        """Returns the model's structure, which the first batch with labels settles."""
        mode = mode or (ModeKeys.TRAIN if batch.labels else ModeKeys.PREDICT)
        if self._surveyed is None or not self.has_surveyed(mode):
            self._surveyed = self.model.survey(batch, mode)
            vars(self).pop("updates", None)
            vars(self).pop("splits", None)
        return self._surveyed

    @property
    def structure(self) -> Structure:
        return self._surveyed or self.survey(self.model.blank_batch())

    @functools.cached_property
    def updates(self) -> Updates:
        return Updates(self.model.recipe, self.structure, loss_scaling=self._precision == "float16")

    @functools.cached_property
    def splits(self) -> Splits:
        return Splits(self.placement, self.structure, self.updates)

    def create_variables(self, key: jax.Array) -> Variables:
        structure = self.structure
        linen = structure.create_linen(key) if structure.paths else {}
        return {
            name: self.placement.create(structure.owned[name], key, self.splits.variables[name])
            if name in structure.owned
            else self.placement.put(linen[name])
            for name in structure.shapes
        }

    def create_slots(self, variables: Variables) -> Any:
        return self.splits.create_slots(variables)

    def start(self, key: jax.Array, variables: Variables, slots: Any, step: int = 0) -> TrainState:
        # A transfer, unlike a computation, can be read back while the tables are being filled.
        count, key = self.placement.put(
            (jax.device_put(np.int32(step)), jax.random.fold_in(key, 1))
        )
        return TrainState(count, variables, slots, key)

    def _routes(self, arrays: Mapping[Any, Any], tables: Mapping[Any, str]) -> tuple[Any, Any]:
        """Returns the id space of each table or slot, and whether it is striped."""
        shapes, spaces = self.structure.shapes, self.structure.spaces
        return (
            [spaces[tables[key]] for key in arrays],
            [len(array) < shapes[tables[key]].shape[0] for key, array in arrays.items()],
        )

    def _gather(self, arrays: Mapping[Any, Any], tables: Mapping[Any, str], batch: Batch) -> Any:
        buffers = self.placement.gather(list(arrays.values()), *self._routes(arrays, tables), batch)
        return dict(zip(arrays, buffers, strict=True))

    def _scatter(
        self, arrays: Mapping[Any, Any], buffers: Any, tables: Mapping[Any, str], batch: Batch
    ) -> Any:
        written = self.placement.scatter(
            list(arrays.values()),
            [buffers[key] for key in arrays],
            *self._routes(arrays, tables),
            batch,
        )
        return dict(zip(arrays, written, strict=True))


def _mean_loss(spec: EstimatorSpec) -> jax.Array:
    loss = jnp.asarray(spec.loss)
    return jnp.mean(loss.astype(jnp.promote_types(loss.dtype, jnp.float32)))
