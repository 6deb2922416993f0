"""Decides how each variable and slot lies on the devices."""

import logging
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from estimators.training.model import Structure, Variables
from estimators.training.placement import Placement, Split
from estimators.training.updates import Updates

_logger = logging.getLogger(__name__)
_ON_ONE_DEVICE = {"geqrf", "qr", "sort", "svd", "top_k"}
"""XLA gathers the operands of these."""


def for_inference(placement: Placement, structure: Structure) -> dict[str, Split]:
    """Returns the split of each variable, in a state that takes no train step."""
    return {
        name: Split.STRIPES
        if name in structure.spaces and placement.shards(like.shape[0])
        else Split.WHOLE
        for name, like in structure.shapes.items()
    }


class Splits:
    """How a state lies on the devices in training.

    Attributes:
        variables: The split of each variable. A large table with dense updates lies in runs.
        slots: The split of each leaf of the optimizer's state. One with a row for each of a
            table's lies as that table does.
    """

    def __init__(self, placement: Placement, structure: Structure, updates: Updates) -> None:
        self._placement, self._shapes, self._updates = placement, structure.shapes, updates
        self.variables = {
            name: Split.RUNS if split == Split.STRIPES and name in updates.dense else split
            for name, split in for_inference(placement, structure).items()
        }
        leaves, tree = jax.tree.flatten(updates.abstract)
        splits = [
            self.variables[name]
            if name and leaf.shape[:1] == structure.shapes[name].shape[:1]
            else Split.WHOLE
            for (name, _), leaf in zip(updates.slots, leaves, strict=True)
        ]
        self.slots = jax.tree.unflatten(tree, splits)
        for table, reason in dict(self._find_whole_copies()).items():
            _logger.warning(
                "%s is sharded, but its optimizer %s, so each device needs room for all of it. "
                "Give it another in `table_optimizers`.",
                table,
                reason,
            )

    def create_slots(self, variables: Variables) -> Any:
        def init(trainable: Variables) -> Any:
            slots = self._updates.tx.init(self._trimmed(trainable))
            # Strong types, as a step leaves them, spare a second compile. Copies allow donation.
            return jax.tree.map(lambda x: jnp.array(x, jnp.result_type(x)), slots)

        trainable = {name: variables[name] for name in self._updates.trainable}
        splits = {name: self.variables[name] for name in trainable}
        return self._placement.create_slots(init, trainable, splits, self.slots)

    def trim(self, variables: Variables, slots: Any) -> tuple[Variables, Any]:
        """Inside a step, cuts the padding off runs, so that the optimizer sees true shapes."""
        slots = jax.tree.map(_trim, slots, self._updates.abstract, self.slots)
        return self._trimmed(variables), slots

    def pin(self, variables: Variables, slots: Any) -> tuple[Variables, Any]:
        """Pads the optimizer's results that lie in runs again, and keeps all others whole."""
        splits = {name: self.variables[name] for name in variables}
        return jax.tree.map(self._placement.pin, (variables, slots), (splits, self.slots))

    def _find_whole_copies(self) -> Iterator[tuple[str, str]]:
        """Yields the tables in runs whose optimizer cannot be split, each with a reason."""
        updates = self._updates
        sizes = {n: self._shapes[n].size for n, s in self.variables.items() if s == Split.RUNS}
        if not sizes:
            return
        shapes = {name: self._shapes[name] for name in updates.trainable}
        trace = jax.make_jaxpr(updates.tx.update)(shapes, updates.abstract, shapes, value=0.0)
        gathering = [e for e in _equations(trace.jaxpr) if e.primitive.name in _ON_ONE_DEVICE]
        leaves = jax.tree.leaves(updates.abstract), jax.tree.leaves(self.slots)
        for table, size in sizes.items():
            for eqn in gathering:
                if math.prod(getattr(eqn.invars[0].aval, "shape", ())) == size:
                    yield table, f"uses `{eqn.primitive.name}`"
            for slot, leaf, split in zip(updates.slots, *leaves, strict=True):
                if slot.variable in (table, None) and split == Split.WHOLE and leaf.size >= size:
                    yield table, f"keeps {slot.name!r} in a shape that cannot be split by row"

    def _trimmed(self, variables: Mapping[str, jax.Array]) -> Variables:
        return {n: _trim(x, self._shapes[n], self.variables[n]) for n, x in variables.items()}


def _equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from _equations(inner)


def _trim(array: jax.Array, like: Any, split: Split) -> jax.Array:
    return array[: like.shape[0]] if split == Split.RUNS else array
