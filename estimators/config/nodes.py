"""A config as a tree of text that remembers where each part was written."""

import contextlib
import dataclasses
import math
import re
from collections.abc import Iterator
from typing import Any

from estimators.errors import ConfigError, EstimatorsError

_NULLS = ("", "~", "null", "Null", "NULL")
_WHOLE = re.compile(r"[+-]?[0-9](_?[0-9]){0,30}")
_DECIMAL = re.compile(r"[+-]?([0-9](_?[0-9])*\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
_HEXADECIMAL = re.compile(r"0x[0-9a-fA-F]{1,16}")
_SPECIAL = {".inf": math.inf, "+.inf": math.inf, "-.inf": -math.inf, ".nan": math.nan}


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """A scalar is kept as it was written, since only its position says what type it has.

    Attributes:
        value: Text, a list of nodes, or a dict of them.
        where: Such as `model.yaml, line 3`. A value in a mapping has its key's line.
        quoted: Whether a scalar was marked as text.
        name: The key that it is under.
    """

    value: Any
    where: str
    quoted: bool = False
    name: str = ""

    @classmethod
    def of(cls, value: Any, where: str, name: str = "") -> "Node":
        """Returns the tree for JSON."""
        if isinstance(value, dict):
            value = {key: cls.of(item, where, key) for key, item in value.items()}
        elif isinstance(value, list):
            value = [cls.of(item, where, name) for item in value]
        else:
            value = "null" if value is None else str(value)
        return cls(value, where, name=name)

    @property
    def bare(self) -> str | None:
        """The text of a scalar without quotes, which alone can be something other than text."""
        return self.value if isinstance(self.value, str) and not self.quoted else None

    @property
    def is_null(self) -> bool:
        return self.bare in _NULLS

    @property
    def number(self) -> int | float | None:
        text = self.bare or ""
        if _WHOLE.fullmatch(text):
            return int(text)
        if _HEXADECIMAL.fullmatch(text):
            return int(text, 16)
        if len(text) < 400 and _DECIMAL.fullmatch(text):
            return float(text)
        return _SPECIAL.get(text.lower())

    def plain(self) -> Any:
        """Returns JSON, for a position that takes any type. `007` and `NO` stay text."""
        if isinstance(self.value, dict):
            return {key: item.plain() for key, item in self.value.items()}
        if isinstance(self.value, list):
            return [item.plain() for item in self.value]
        if self.is_null:
            return None
        if (self.bare or "").lower() in ("true", "false"):
            return self.value.lower() == "true"
        number = None if re.match(r"[+-]?0[0-9]", self.value) else self.number
        return number if number is not None and math.isfinite(number) else self.value

    def get(self, key: str) -> "Node | None":
        return self.value.get(key) if isinstance(self.value, dict) else None

    def without(self, *keys: str) -> "Node":
        return self.holding({key: item for key, item in self.value.items() if key not in keys})

    def holding(self, value: Any) -> "Node":
        return dataclasses.replace(self, value=value)

    def error(self, message: str) -> ConfigError:
        return ConfigError(f"{self.where}: {message}")

    def mismatch(self, expected: str) -> ConfigError:
        if isinstance(self.value, str):
            got = "nothing" if self.bare == "" else f"{'the text ' * self.quoted}{self.value!r:.80}"
        else:
            got = "a list" if isinstance(self.value, list) else "a mapping"
        subject = f"`{self.name:.80}` takes" if self.name else "Expected"
        return self.error(f"{subject} {expected}, but got {got}.")

    def find(self, word: str) -> "Node | None":
        """Returns the shallowest part that is `word`, or is under that key."""
        level = [self]
        while level := [child for node in level for child in node.children()]:
            if found := [node for node in level if word in (node.name, node.value)]:
                return found[0]
        return None

    def children(self) -> list["Node"]:
        if isinstance(self.value, str):
            return []
        return list(self.value.values()) if isinstance(self.value, dict) else self.value


@contextlib.contextmanager
def located(node: Node, *kinds: type[Exception]) -> Iterator[None]:
    """Gives errors of these kinds the line, within `node`, of their argument or value."""
    try:
        yield
    except kinds as error:
        raise at(node_of(error, node) or node, error) from error


def at(node: Node, error: Exception) -> EstimatorsError:
    """Returns the error with a place in front, and of one of our types."""
    kind = type(error) if isinstance(error, EstimatorsError) else ConfigError
    return kind(f"{node.where}: {str(error) or 'These arguments do not fit together.'}")


def node_of(error: Exception, within: Node) -> Node | None:
    """Returns the node of an error's `argument`, or within that of its `value`."""
    if not isinstance(error, EstimatorsError):
        return None
    argument = within.find(error.argument) if error.argument else None
    value = (argument or within).find(error.value) if error.value else None
    return value or argument
