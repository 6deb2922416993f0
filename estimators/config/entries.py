"""The entries of `columns`, and what their names stand for."""

import dataclasses
from collections.abc import Callable

from estimators.config import shapes
from estimators.config.nodes import Node
from estimators.config.shapes import ListOf, Scope
from estimators.errors import suggest
from estimators.feature_column import Column

FOR_EACH = ListOf(shapes.TEXT)
MAX_COLUMNS = 20_000
_MAX_CHAIN = 16
_MAX_WORK = 2_000_000


class Entries:
    """Builds each entry when it is first asked for, so that their order does not matter.

    Attributes:
        parts: The columns that other entries name.
        named: The columns that the model names.
        inline: The columns that are declared where they are used.
    """

    def __init__(
        self, nodes: dict[str, Node], folder: str, build: Callable[[Node, Scope], list[Column]]
    ) -> None:
        self._nodes, self._build = nodes, build
        self.scope = Scope(folder, self)
        self.parts: set[Column] = set()
        self.named: set[Column] = set()
        self.inline: list[Column] = []
        self._built: dict[tuple[str, str], list[Column]] = {}
        self._building: list[tuple[str, str]] = []
        self._work = 0
        self._keys = {name: self._keys_of(name, node) for name, node in nodes.items()}
        self._members: dict[str, list[tuple[str, str]]] = {}
        for name, keys in self._keys.items():
            for key in keys if nodes[name].get("for_each") else ():
                self._members.setdefault(key, []).append((name, key))
                self._members.setdefault(f"{name}.{key}", []).append((name, key))

    def names(self) -> list[str]:
        return [*self._nodes, *self._members]

    def all(self) -> list[Column]:
        members = [(name, key) for name, keys in self._keys.items() for key in keys]
        columns = [c for member in members for c in self._member(member, self._nodes[member[0]])]
        return list(dict.fromkeys(columns))

    def meanings(self, node: Node, scope: Scope) -> list[list[Column]]:
        """Returns each thing that a name may stand for. No entry stands for itself."""
        name = node.value
        if name in self._nodes:
            keys = self._keys[name]
            # Inside a `for_each`, another one's name means its column with the same key.
            paired = self._building and self._nodes[self._building[-1][0]].get("for_each")
            groups = [[(name, k) for k in ([scope.key] if paired and scope.key in keys else keys)]]
        else:
            groups = [[member] for member in self._members.get(name, ())]
        groups = [group for group in groups if not set(group) & set(self._building[-1:])]
        return [[c for member in group for c in self._member(member, node)] for group in groups]

    def resolve(self, node: Node, scope: Scope) -> list[Column]:
        """Returns the columns that a name stands for."""
        return self.choose(node, self.meanings(node, scope))

    def choose(self, node: Node, meanings: list[list[Column]]) -> list[Column]:
        name = node.value
        if len(meanings) > 1:
            spelled = " or ".join(repr(f"{entry}.{key}") for entry, key in self._members[name][:5])
            raise node.error(f"Several entries of `columns` have the key {name!r}. Say {spelled}.")
        if not meanings and name in self.names():
            raise node.error(
                f"The column {name!r} is made from itself. Write its part here, as a mapping "
                "with a `type`."
            )
        if not meanings:
            raise node.error(f"`columns` has no entry {name!r:.80}. {suggest(name, self.names())}")
        self.spend(node, len(meanings[0]))
        (self.parts if self._building else self.named).update(meanings[0])
        return meanings[0]

    def spend(self, node: Node, values: int) -> None:
        """Counts values against a limit, since `for_each` and groups multiply a small config."""
        self._work += values
        if self._work > _MAX_WORK or len(self._built) > MAX_COLUMNS:
            raise node.error(
                f"Here `columns` passes the limit of {MAX_COLUMNS:,} columns, or of "
                f"{_MAX_WORK:,} values in all."
            )

    def _keys_of(self, name: str, node: Node) -> dict[str, None]:
        listed = node.get("for_each")
        keys = FOR_EACH.read(listed, self.scope) if listed else [name]
        if listed and (not keys or len(set(keys)) < len(keys)):
            raise listed.error("`for_each` takes one key or more, each once.")
        return dict.fromkeys(keys)

    def _member(self, member: tuple, asker: Node) -> list[Column]:
        if member not in self._built:
            name, key = member
            if member in self._building or len(self._building) > _MAX_CHAIN:
                chain = " -> ".join(entry for entry, _ in [*self._building, member])
                raise asker.error(f"Columns are made from each other without end: {chain:.300}.")
            node = self._nodes[name]
            self.spend(node, _size(node.without("for_each")) if node.get("for_each") else 1)
            self._building.append(member)
            rest = node.without("for_each") if isinstance(node.value, dict) else node
            self._built[member] = self._build(rest, dataclasses.replace(self.scope, key=key))
            self._building.pop()
        return self._built[member]


def _size(node: Node) -> int:
    return 1 + sum(map(_size, node.children()))
