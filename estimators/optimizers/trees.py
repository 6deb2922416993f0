"""Finds and names the leaves of a tree of variables, or of an optimizer's state."""

import collections
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax

from estimators.errors import ConfigError, suggest

DEFAULT = "*"
"""The label of the variables that no other pattern claims."""

State = TypeVar("State")
# These two also have a field `count`, which wraps around.
_STEP_COUNT = re.compile(r"(?!ApplyEvery/|ReduceLROnPlateau/)\w+/count(_\d+)?(@.*)?")


def map_named(function: Callable[..., Any], tree: Any, *rest: Any) -> Any:
    """Like `jax.tree.map`, with each leaf's name as the first argument."""
    return jax.tree.map_with_path(lambda path, *leaves: function(_name(path), *leaves), tree, *rest)


def names(tree: Any, *, masked: bool = False) -> list[str]:
    """Returns the leaves' names; with `masked`, also of those that `optax.masked` hides."""
    leaves = jax.tree.leaves_with_path(
        tree, is_leaf=lambda node: masked and isinstance(node, optax.MaskedNode)
    )
    return [_name(path) for path, _ in leaves]


def matches(pattern: str, name: str) -> bool:
    """Whether `pattern` is `name`, or a prefix of it followed by `*`."""
    return name.startswith(pattern[:-1]) if pattern.endswith("*") else name == pattern


def best_match(patterns: Iterable[str], name: str) -> str | None:
    """Returns the pattern that claims `name`: the name itself, or else the longest prefix."""
    fitting = (pattern for pattern in patterns if matches(pattern, name))
    return max(fitting, key=lambda pattern: (pattern == name, len(pattern)), default=None)


def check_names(where: str, wanted: Iterable[str], params: Any, *, patterns: bool = False) -> None:
    """Raises if one of `wanted` stands for no variable."""
    known = names(params, masked=True)
    for name in wanted:
        if name in known or (patterns and any(matches(str(name), other) for other in known)):
            continue
        nearest = suggest(name, known)
        hint = f" {nearest}" if nearest.startswith("Did you mean") else ""
        raise ConfigError(
            f"{where}: {name!r} names no variable.{hint} "
            f"The variables are {', '.join(map(repr, known))}.",
            value=name,
        )


def find_states(state: Any, kind: type[State]) -> list[State]:
    """Returns the outermost nodes of type `kind` in an optimizer's state."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def no_update(gradient: jax.Array) -> jax.Array:
    """Returns an update that changes no bit: adding +0.0 would flip the sign of a -0.0."""
    return jnp.full_like(gradient, -0.0)


def _name(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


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
    """Returns a unique `Slot` for each leaf of the state, the same however it is wrapped.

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
