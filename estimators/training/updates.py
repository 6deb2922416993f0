"""Decides how each variable is trained: by which optimizer, and row by row or whole."""

import logging
from collections.abc import Mapping
from typing import Any

import jax

from estimators.errors import ConfigError
from estimators.optimizers import per_variable
from estimators.optimizers.assemble import assemble
from estimators.optimizers.multipliers import frozen_variables
from estimators.optimizers.row_wise import examine
from estimators.optimizers.slots import name_leaves
from estimators.training.model import Structure
from estimators.training.recipe import Declared, Recipe, find_variable, unwrap

_logger = logging.getLogger(__name__)


class Updates:
    """The optimizer of a model whose variables are known.

    Attributes:
        optimizer: The user's, with those of single tables.
        tx: The whole chain, over a flat dict of the `trainable` variables.
        trainable: The names of the variables that it gets.
        dense: The tables whose every row is updated at each step, each with the reason.
        lr_multipliers: By table.
        table_optimizers: By variable name or pattern, as the user gave them.
        abstract: The shapes of the optimizer's state.
        slots: A name for each leaf of that state.
        row_slots: Maps the place of each leaf that has a row for each of a table's to that table.
    """

    def __init__(self, recipe: Recipe, structure: Structure, *, loss_scaling: bool) -> None:
        def named(argument: str, names: Any, noun: str = "variable") -> dict[str, Any]:
            def find(key: str) -> str:
                if key.endswith("*") and argument == "table_optimizers":
                    return key
                return find_variable(key, names, recipe.columns, f"`{argument}`", noun)

            return {find(key): value for key, value in getattr(recipe, argument).items()}

        by_table = named("embedding_lr_multipliers", structure.spaces, "table")
        self.lr_multipliers = _unwrapped(by_table)
        frozen = frozen_variables(self.lr_multipliers)
        shapes = {
            name: shape
            for name, shape in structure.shapes.items()
            if structure.is_trainable(name) and name not in frozen
        }
        self.trainable = list(shapes)

        def in_use(settings: Mapping[str, Any]) -> dict[str, Any]:
            return {k: v for k, v in settings.items() if k in shapes or k not in structure.shapes}

        self.table_optimizers = in_use(named("table_optimizers", structure.shapes))
        self.optimizer = unwrap(recipe.optimizer)
        if self.table_optimizers:
            self.optimizer = per_variable(self.optimizer, _unwrapped(self.table_optimizers))
        gradient_multipliers = in_use(named("gradient_multipliers", structure.shapes))
        self.tx = assemble(
            self.optimizer,
            lr_multipliers=in_use(self.lr_multipliers),
            gradient_multipliers=_unwrapped(gradient_multipliers),
            clip_norm=recipe.gradient_clip_norm,
            loss_scaling=loss_scaling,
        )
        self.dense = self._find_dense(recipe, shapes, [n for n in structure.spaces if n in shapes])
        self.abstract = jax.eval_shape(self.tx.init, shapes)
        self.slots = name_leaves(self.abstract, self.trainable)
        self.row_slots: dict[int, str] = {
            place: slot.variable
            for place, (slot, leaf) in enumerate(
                zip(self.slots, jax.tree.leaves(self.abstract), strict=True)
            )
            if slot.variable in structure.spaces
            and slot.variable not in self.dense
            and leaf.shape[:1] == shapes[slot.variable].shape[:1]
        }
        for name, optimizer in {"the model": recipe.optimizer, **self.table_optimizers}.items():
            if isinstance(optimizer, Declared):
                _logger.info("The optimizer of %s is %s.", name, optimizer.config)

    def _find_dense(self, recipe: Recipe, shapes: Any, tables: list[str]) -> dict[str, str]:
        verdict = examine(self.optimizer, shapes, tables if recipe.sparse_updates else ())
        if verdict.untouched:
            raise ConfigError(
                f"The optimizer would add the raw gradient to {verdict.untouched}, which climbs "
                "the loss. `optax.masked` does that to the variables that it skips. Give each "
                "variable an optimizer with `optax.partition` or `table_optimizers`, or freeze a "
                "table with an `embedding_lr_multipliers` of 0."
            )
        if not recipe.sparse_updates:
            return dict.fromkeys(tables, "`sparse_updates` is off")
        if verdict.dense:
            reasons = "; ".join(dict.fromkeys(verdict.dense.values()))
            _logger.warning(
                "These tables get dense updates, which move every row at each step: %s. Why: %s.",
                ", ".join(verdict.dense),
                reasons,
            )
        return verdict.dense


def _unwrapped(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: unwrap(value) for name, value in settings.items()}
