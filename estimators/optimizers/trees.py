"""Names for the leaves of a tree of variables, and searches in an optimizer's state."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax

from estimators.errors import ConfigError, suggest

State = TypeVar("State")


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
