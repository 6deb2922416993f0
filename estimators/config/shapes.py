"""The types of a config's values. A `Shape` converts a node, and gives its own JSON Schema."""

import dataclasses
import glob
import os
from collections.abc import Callable, Iterable
from typing import Any

from estimators import registry
from estimators.config.nodes import OVERRIDE, Node
from estimators.errors import suggest

Schema = dict[str, Any]
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@dataclasses.dataclass(frozen=True)
class Scope:
    """What a value's meaning depends on, besides its text.

    Attributes:
        folder: What paths are relative to.
        entries: The named columns, as `Entries`.
        key: The field that a column reads unless it names one.
        relative_paths: Collects the paths that were written as relative ones, with where they lead.
    """

    folder: str = ""
    entries: Any = None
    key: str | None = None
    relative_paths: dict[Node, str] = dataclasses.field(default_factory=dict, compare=False)


class Shape:
    expected: str
    """Completes "`x` takes ..."."""

    def fits(self, node: Node) -> bool:
        """Whether the node is of this kind, whatever may be wrong inside it."""
        raise NotImplementedError

    def convert(self, node: Node, scope: Scope) -> Any:
        raise NotImplementedError

    def schema(self, definitions: dict[str, Schema]) -> Schema:
        raise NotImplementedError

    def read(self, node: Node, scope: Scope) -> Any:
        if not self.fits(node):
            raise node.mismatch(self.expected)
        return self.convert(node, scope)

    def __or__(self, other: "Shape") -> "Shape":
        return Either(self, other)


@dataclasses.dataclass(frozen=True, eq=False)
class Leaf(Shape):
    expected: str
    test: Callable[[Node], bool]
    value: Callable[[Node, Scope], Any]
    described: Schema | Callable[[], Schema]

    def fits(self, node: Node) -> bool:
        return self.test(node)

    def convert(self, node: Node, scope: Scope) -> Any:
        return self.value(node, scope)

    def schema(self, definitions: dict[str, Schema]) -> Schema:
        return self.described() if callable(self.described) else self.described


def is_text(node: Node) -> bool:
    return isinstance(node.value, str) and node.bare != ""


def _is_whole(node: Node) -> bool:
    return node.number is not None and abs(node.number) < 2**64 and node.number % 1 == 0


def _path(node: Node, scope: Scope) -> str:
    path = os.path.expanduser(node.value)
    if not path:
        raise node.mismatch("a path")
    if "://" in path:
        return path
    beside = os.path.join(scope.folder, path)
    if not os.path.exists(beside) and glob.escape(path) != path:
        beside = os.path.join(glob.escape(scope.folder), path)
    # A path in `--set` may be relative to the shell's folder, as tab completion makes it.
    if node.where.startswith(OVERRIDE) and not _exists(beside) and _exists(path):
        beside = os.path.abspath(path)
    if not os.path.isabs(path):
        scope.relative_paths[node] = beside
    return beside


def _exists(pattern: str) -> bool:
    return os.path.exists(pattern) or any(glob.iglob(pattern, recursive=True))


NULL = Leaf("null", lambda node: node.is_null, lambda *_: None, {"type": "null"})
BOOLEAN = Leaf(
    "true or false",
    lambda node: (node.bare or "").lower() in _BOOLEANS,
    lambda node, _: _BOOLEANS[node.value.lower()],
    {"type": "boolean"},
)
WHOLE = Leaf("a whole number", _is_whole, lambda n, _: int(n.number or 0), {"type": "integer"})
NUMBER = Leaf("a number", lambda n: n.number is not None, lambda n, _: n.number, {"type": "number"})
# An editor's parser takes `007` for a number, where we take it as written.
TEXT = Leaf("text", is_text, lambda node, _: node.value, {"type": ["string", "number", "boolean"]})
PATH = Leaf("a path", is_text, _path, {"type": "string"})
WORKING_PATH = Leaf("a path", is_text, lambda node, _: _path(node, Scope()), {"type": "string"})
ANYTHING = Leaf("anything", lambda _: True, lambda node, _: node.plain(), {})


def registered_name(kind: registry.Kind) -> Shape:
    """The name of a unit. Whatever takes the name looks it up, and only the schema lists them."""
    return dataclasses.replace(TEXT, described=lambda: {"enum": sorted(registry.registered(kind))})


class Words(Shape):
    """One of a few words."""

    def __init__(self, words: Iterable[str]) -> None:
        self.words = sorted(words)
        self.expected = " or ".join(map(repr, self.words)) if len(self.words) < 4 else "a name"

    def fits(self, node: Node) -> bool:
        return is_text(node) and node.number is None

    def convert(self, node: Node, scope: Scope) -> str:
        if node.value not in self.words:
            hint = suggest(node.value, self.words)
            raise node.error(f"There is no `{node.name}` {node.value!r:.80}. {hint}")
        return node.value

    def schema(self, definitions: dict[str, Schema]) -> Schema:
        return {"enum": self.words}


@dataclasses.dataclass(eq=False)
class ListOf(Shape):
    item: Shape
    expected = "a list"

    def fits(self, node: Node) -> bool:
        return isinstance(node.value, list)

    def convert(self, node: Node, scope: Scope) -> list[Any]:
        return [self.item.read(item, scope) for item in node.value]

    def schema(self, definitions: dict[str, Schema]) -> Schema:
        return {"type": "array", "items": self.item.schema(definitions)}


@dataclasses.dataclass(eq=False)
class MapOf(Shape):
    item: Shape
    key: Shape = TEXT
    expected = "a mapping"

    def fits(self, node: Node) -> bool:
        return isinstance(node.value, dict)

    def convert(self, node: Node, scope: Scope) -> dict[Any, Any]:
        converted = {}
        for text, item in node.value.items():
            key = self.key.read(Node(text, item.where, not text, node.name), scope)
            converted[key] = self.item.read(item, scope)
        return converted

    def schema(self, definitions: dict[str, Schema]) -> Schema:
        return {"type": "object", "additionalProperties": self.item.schema(definitions)}


class Either(Shape):
    """The first that fits, where null comes before all others and text after them."""

    def __init__(self, *shapes: Shape) -> None:
        flat = [one for s in shapes for one in (s.shapes if isinstance(s, Either) else [s])]
        late = (TEXT, PATH, ANYTHING)
        self.shapes: list[Shape] = sorted(
            dict.fromkeys(flat), key=lambda shape: (shape is not NULL, shape in late)
        )
        named = [shape.expected for shape in self.shapes if shape is not NULL]
        self.expected = " or ".join(dict.fromkeys(named))

    def fits(self, node: Node) -> bool:
        return any(shape.fits(node) for shape in self.shapes)

    def convert(self, node: Node, scope: Scope) -> Any:
        shape = next(shape for shape in self.shapes if shape.fits(node))
        if isinstance(shape, Words) and node.value not in shape.words and WHOLE in self.shapes:
            raise node.mismatch(self.expected)  # The number is more likely what was meant.
        return shape.convert(node, scope)

    def schema(self, definitions: dict[str, Schema]) -> Schema:
        parts = [shape.schema(definitions) for shape in self.shapes]
        if any(part.keys() != {"type"} for part in parts):
            return {"anyOf": parts}
        types = [p["type"] if isinstance(p["type"], list) else [p["type"]] for p in parts]
        return {"type": sorted({name for names in types for name in names})}


@dataclasses.dataclass(eq=False)
class Then(Shape):
    """Another shape, whose value `finish(value, node, scope)` works on."""

    shape: Shape
    finish: Callable[[Any, Node, Scope], Any]

    def __post_init__(self) -> None:
        self.expected = self.shape.expected

    def fits(self, node: Node) -> bool:
        return self.shape.fits(node)

    def convert(self, node: Node, scope: Scope) -> Any:
        return self.finish(self.shape.convert(node, scope), node, scope)

    def schema(self, definitions: dict[str, Schema]) -> Schema:
        return self.shape.schema(definitions)
