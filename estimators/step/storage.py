"""How a state in training is stored, and what the optimizer sees of it."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from estimators.checkpoint import slot_key
from estimators.step.model import Structure
from estimators.step.updates import Updates
from estimators.tables.base import Tables
from estimators.tables.stack import Stack, Stacked

_logger = logging.getLogger(__name__)
Flat = dict[str, Any]
"""Stored variables and slots under their names in a checkpoint. A stack has its first table's."""


class Storage:
    """Converts between a state's variables and slots, their flat form, and the optimizer's view.

    The optimizer always gets every trainable name, so that its masks and labels hold. It gets the
    rows of a stack under the first table's name, and two idle rows for each of the others. Tables
    are stacked only where that gives each row the update that it would get alone.

    Attributes:
        stacks: Where every table lies.
        row_keys: For each stack that trains, the keys of its array and of the slots that lie so.
    """

    def __init__(self, tables: Tables, structure: Structure, updates: Updates) -> None:
        self._tables, self._updates = tables, updates
        self._jitted_initial_slots = jax.jit(self._pinned_initial_slots, keep_unused=True)
        self.stacks = tables.arrange(structure.tables, updates.kinds, updates.dense)
        self._slot_keys = [slot_key(*slot) for slot in updates.slots]
        leaves, self._slot_tree = jax.tree.flatten(updates.abstract)
        self.shapes = structure.shapes | dict(zip(self._slot_keys, leaves, strict=True))
        self._stack_of = {stack.name: stack for stack in self.stacks}
        self.row_keys = {s.name: [s.name] for s in self.stacks if s.name in updates.trainable}
        for key, (table, slot) in zip(self._slot_keys, updates.slots, strict=True):
            if (
                table in self.row_keys
                and self.shapes[key].shape[:1] == self.shapes[table].shape[:1]
            ):
                stack = self._stack_of[table]
                names = tuple(slot_key(name, slot) for name in stack.names)
                self._stack_of[key] = dataclasses.replace(stack, names=names)
                self.row_keys[table].append(key)
        self._inner = {key for stack in self._stack_of.values() for key in stack.names[1:]}
        keys = jax.tree.unflatten(self._slot_tree, self._slot_keys)
        keys = jax.tree.map(self._by_table, keys, is_leaf=lambda node: bool(self._stacks_in(node)))
        self._stored_keys, self._stored_tree = jax.tree.flatten(keys)
        sharded = [stack.name for stack in self.stacks if stack.dense and stack.shards > 1]
        for table, reason in updates.needing_whole_tables(sharded).items():
            _logger.warning(
                "%s is sharded, but its optimizer %s, so each device needs room for all of it. "
                "Give it another in `table_optimizers`.",
                table,
                reason,
            )

    def _stacks_in(self, node: Any) -> list[Stack]:
        """Returns the stacks that have a slot in a node of the optimizer's state, given as keys."""
        keys = node if isinstance(node, dict) else {}
        return [s for s in self.stacks if keys.get(s.name) in self.row_keys.get(s.name, ())]

    def _by_table(self, node: Any) -> Any:
        if not (stacks := [stack for stack in self._stacks_in(node) if not stack.is_plain]):
            return node
        inner = {name for stack in stacks for name in stack.names[1:]}
        return Stacked({name: own for name, own in node.items() if name not in inner}, stacks)

    def flatten(self, variables: Mapping[str, Any], slots: Any) -> Flat:
        arrays = Stacked.of(variables).restacked(self.stacks).arrays
        return arrays | dict(zip(self._stored_keys, jax.tree.leaves(slots), strict=True))

    def unflatten(self, flat: Flat) -> tuple[Any, Any]:
        """Returns the variables and the slots."""
        slots = jax.tree.unflatten(self._stored_tree, [flat[key] for key in self._stored_keys])
        names = flat.keys() - set(self._stored_keys)
        return Stacked({n: flat[n] for n in sorted(names)}, self.stacks).simplest(), slots

    def by_key(self, flat: Flat) -> Stacked:
        """Returns a mapping that has every variable and slot, stacked or not."""
        return Stacked(flat, self._stack_of.values())

    def variables_for_optimizer(self, flat: Flat) -> dict[str, Any]:
        """Returns trainable variables, or their gradients, from whole stacks or row buffers."""
        return {name: self._for_optimizer(flat, name) for name in self._updates.trainable}

    def slots_for_optimizer(self, flat: Flat) -> Any:
        return jax.tree.unflatten(
            self._slot_tree, [self._for_optimizer(flat, k) for k in self._slot_keys]
        )

    def _for_optimizer(self, flat: Flat, key: str) -> Any:
        like, stack = self.shapes[key], self._stack_of.get(key)
        if key in self._inner:
            return jnp.zeros((2, *like.shape[1:]), like.dtype)
        return flat[key][: like.shape[0]] if stack and stack.dense else flat[key]

    def from_optimizer(self, variables: Mapping[str, Any], slots: Any) -> Flat:
        named = {**variables, **dict(zip(self._slot_keys, jax.tree.leaves(slots), strict=True))}
        return {key: value for key, value in named.items() if key not in self._inner}

    def pin(self, flat: Flat) -> Flat:
        """Inside a step, lays whole arrays out on the devices as they are stored."""
        return {key: self._tables.pin(own, self._stack_of.get(key)) for key, own in flat.items()}

    def create_slots(self, variables: Flat) -> Flat:
        trainable = {name: variables[name] for name in self._updates.trainable if name in variables}
        return self._jitted_initial_slots(trainable)

    def _pinned_initial_slots(self, variables: Flat) -> Flat:
        return self.pin(self.initial_slots(variables))

    def initial_slots(self, variables: Flat) -> Flat:
        """An optimizer that works row by row may be given any rows of a stack, in any order."""
        slots = self._updates.tx.init(self.variables_for_optimizer(variables))
        # Strong types, as a step leaves them, spare a second compile. Copies allow donation.
        slots = jax.tree.map(lambda x: jnp.array(x, jnp.result_type(x)), slots)
        return self.from_optimizer({}, slots)
