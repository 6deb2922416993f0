"""Names for the leaves of an optimizer's state that do not depend on how it is wrapped."""

import collections
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import optax

from estimators.optimizers.partition import DEFAULT

# These two also have a field `count`, which wraps around.
_STEP_COUNT = re.compile(r"(?!ApplyEvery/|ReduceLROnPlateau/)\w+/count(_\d+)?(@.*)?")


class Slot(NamedTuple):
    """One leaf of an optimizer's state.

    Attributes:
        variable: The variable that it belongs to, or None if it is shared.
        name: Its optax field, such as `mu`. A shared leaf also has its state's type, as in
            `ScaleByAdam/count`, and `@label` if several parts of a partition have that leaf.
            A repeat within a chain ends in `_1`, `_2` and so on.
    """

    variable: str | None
    name: str


class LeafLocation(NamedTuple):
    """Where a leaf lies in an optimizer's state."""

    variable: str | None = None
    owner: str = ""  # The type of the innermost state that holds it, such as `ScaleByAdam`.
    field: tuple[str, ...] = ()  # Its path within that state, without the variable's name.
    labels: tuple[str, ...] = ()  # The labels of the partitions that it is in.


def name_leaves(opt_state: optax.OptState, variable_names: Collection[str]) -> list[Slot]:
    """Returns a unique `Slot` for each of `jax.tree.leaves(opt_state)`.

    >>> state = optax.adam(0.1).init({"table": 0.0})
    >>> [tuple(slot) for slot in name_leaves(state, ["table"])]
    [(None, 'ScaleByAdam/count'), ('table', 'mu'), ('table', 'nu')]
    """
    places = locate_leaves(opt_state, variable_names)
    plain = [Slot(place.variable, _plain_name(place)) for place in places]
    parts = collections.defaultdict(set)
    for slot, place in zip(plain, places, strict=True):
        parts[slot].add(place.labels)

    slots = []
    seen: collections.Counter[tuple[Slot, str]] = collections.Counter()
    for slot, place in zip(plain, places, strict=True):
        contested = slot.variable is None and len(parts[slot]) > 1
        label = "".join(f"@{label}" for label in place.labels) if contested else ""
        repeat = f"_{seen[slot, label]}" if seen[slot, label] else ""
        seen[slot, label] += 1
        slots.append(Slot(slot.variable, slot.name + repeat + label))
    return slots


def counts(slots: Iterable[Slot]) -> list[Slot]:
    """Returns the shared leaves that count the updates so far."""
    return [slot for slot in slots if slot.variable is None and _STEP_COUNT.fullmatch(slot.name)]


def locate_leaves(opt_state: optax.OptState, variable_names: Collection[str]) -> list[LeafLocation]:
    """Returns the `LeafLocation` of each of `jax.tree.leaves(opt_state)`."""
    return list(_walk(opt_state, LeafLocation(), frozenset(variable_names)))


def _plain_name(place: LeafLocation) -> str:
    field = "/".join(place.field) or "state"
    return f"{place.owner}/{field}" if place.variable is None and place.owner else field


def _walk(node: Any, place: LeafLocation, variables: frozenset[str]) -> Iterator[LeafLocation]:
    children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    for path, child in children:
        if path:
            yield from _walk(child, _enter(place, node, path[0], variables), variables)
        else:
            yield place


def _enter(place: LeafLocation, node: Any, key: Any, variables: frozenset[str]) -> LeafLocation:
    """Returns the place of the child `key` of `node`."""
    step = jax.tree_util.keystr((key,), simple=True)
    if place.variable is not None:
        return place._replace(field=(*place.field, step))
    if isinstance(key, jax.tree_util.GetAttrKey):
        if step in {"inner_state", "inner_opt_state"}:  # A wrapper leaves no trace in the name.
            return LeafLocation(labels=place.labels)
        return place._replace(owner=type(node).__name__.removesuffix("State"), field=(step,))
    if isinstance(key, jax.tree_util.SequenceKey) or isinstance(node, collections.OrderedDict):
        return place  # A position in a chain, or in a named chain.
    if place.owner == "Partition" or place.field == ("hyperparams_states",):
        return LeafLocation(labels=place.labels if step == DEFAULT else (*place.labels, step))
    if step in variables and place.field != ("hyperparams",):
        return place._replace(variable=step)
    return place._replace(field=(*place.field, step))
