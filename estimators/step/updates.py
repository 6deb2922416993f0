"""Decides how each variable is trained: by which optimizer, and row by row or whole."""

import logging
import math
from collections.abc import Collection, Hashable, Mapping
from typing import Any

import jax

from estimators.errors import ConfigError
from estimators.optimizers import jaxprs, per_variable
from estimators.optimizers.assemble import assemble
from estimators.optimizers.averaging import averaged
from estimators.optimizers.by_variable import frozen_variables
from estimators.optimizers.row_wise import analyze, signatures
from estimators.optimizers.trees import name_leaves
from estimators.step.definition import ModelDefinition, find_variable, unwrap
from estimators.step.model import Structure

_logger = logging.getLogger(__name__)
_ON_ONE_DEVICE = {"geqrf", "qr", "sort", "svd", "top_k"}
"""XLA cannot split these operations over devices, so it brings their operands together."""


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
    """

    def __init__(
        self, definition: ModelDefinition, structure: Structure, *, loss_scaling: bool
    ) -> None:
        def named(argument: str, names: Any, noun: str = "variable") -> dict[str, Any]:
            def find(key: str) -> str:
                if key.endswith("*") and argument == "table_optimizers":
                    return key
                return find_variable(key, names, definition.columns, f"`{argument}`", noun)

            return {find(key): value for key, value in getattr(definition, argument).items()}

        by_table = named("embedding_lr_multipliers", structure.spaces, "table")
        self.lr_multipliers = _unwrapped(by_table)
        frozen = frozen_variables(self.lr_multipliers)
        shapes = {
            name: shape
            for name, shape in structure.shapes.items()
            if structure.is_trainable(name) and name not in frozen
        }
        self.trainable = list(shapes)
        self._shapes = shapes
        self._tables = [name for name in structure.spaces if name in shapes]

        def in_use(settings: Mapping[str, Any]) -> dict[str, Any]:
            return {k: v for k, v in settings.items() if k in shapes or k not in structure.shapes}

        self.table_optimizers = in_use(named("table_optimizers", structure.shapes))
        self.optimizer = unwrap(definition.optimizer)
        if self.table_optimizers:
            self.optimizer = per_variable(self.optimizer, _unwrapped(self.table_optimizers))
        self._gradient_multipliers = _unwrapped(
            in_use(named("gradient_multipliers", structure.shapes))
        )
        self.tx = assemble(
            self.optimizer,
            lr_multipliers=in_use(self.lr_multipliers),
            gradient_multipliers=self._gradient_multipliers,
            clip_norm=definition.gradient_clip_norm,
            loss_scaling=loss_scaling,
        )
        if definition.average_steps:
            others = [name for name in shapes if name not in self._tables]
            self.tx = averaged(self.tx, others, definition.average_steps)
        self.dense = self._find_dense(definition, shapes, self._tables)
        self.abstract = jax.eval_shape(self.tx.init, shapes)
        self.slots = name_leaves(self.abstract, self.trainable)

    def kinds(self) -> dict[str, Hashable]:
        """Returns a key for each table with sparse updates. Equal keys can share one update."""
        sparse = [name for name in self._tables if name not in self.dense]
        multipliers = (self.lr_multipliers, self._gradient_multipliers)
        return {
            name: (signature, *(_identity(own.get(name, 1)) for own in multipliers))
            for name, signature in signatures(self.optimizer, self._shapes, sparse).items()
        }

    def needing_whole_tables(self, tables: Collection[str]) -> dict[str, str]:
        """Returns those of some dense tables whose update cannot be split, each with a reason."""
        if not tables:
            return {}
        shapes = self._shapes
        reasons = {}
        trace = jax.make_jaxpr(self.tx.update)(shapes, self.abstract, shapes, value=0.0)
        gathering = [e for e in jaxprs.equations(trace) if e.primitive.name in _ON_ONE_DEVICE]
        for table in tables:
            like = shapes[table]
            for eqn in gathering:
                if math.prod(getattr(eqn.invars[0].aval, "shape", ())) == like.size:
                    reasons[table] = f"uses `{eqn.primitive.name}`"
            for (owner, slot), leaf in zip(self.slots, jax.tree.leaves(self.abstract), strict=True):
                by_row = owner == table and leaf.shape[:1] == like.shape[:1]
                if owner in (table, None) and not by_row and leaf.size >= like.size:
                    reasons[table] = f"keeps {slot!r} in a shape that cannot be split by row"
        return reasons

    def _find_dense(
        self, definition: ModelDefinition, shapes: Any, tables: list[str]
    ) -> dict[str, str]:
        analysis = analyze(self.optimizer, shapes, tables if definition.sparse_updates else ())
        if analysis.untouched:
            raise ConfigError(
                f"The optimizer would add the raw gradient to {analysis.untouched}, which climbs "
                "the loss. `optax.masked` does that to the variables that it skips. Give each "
                "variable an optimizer with `optax.partition` or `table_optimizers`, or freeze a "
                "table with an `embedding_lr_multipliers` of 0."
            )
        if not definition.sparse_updates:
            return dict.fromkeys(tables, "`sparse_updates` is off")
        if analysis.dense:
            reasons = "; ".join(dict.fromkeys(analysis.dense.values()))
            _logger.warning(
                "These tables get dense updates, which move every row at each step: %s. Why: %s.",
                ", ".join(analysis.dense),
                reasons,
            )
        return analysis.dense


def _identity(multiplier: Any) -> Hashable:
    return ("schedule", id(multiplier)) if callable(multiplier) else float(multiplier)


def _unwrapped(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: unwrap(value) for name, value in settings.items()}
