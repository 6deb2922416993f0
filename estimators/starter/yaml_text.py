"""Writes nested values as compact, commented YAML, in which any text stays text."""

import dataclasses
import re
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

_WIDTH = 100
_BARE = re.compile(r"(\.{0,2}/|[A-Za-z_])[A-Za-z0-9_./-]*")
_KEYWORDS = frozenset(["true", "false", "null", "yes", "no", "on", "off", "y", "n", "nan", "inf"])


@dataclasses.dataclass(frozen=True)
class Commented:
    """A value with a comment, which goes above its key."""

    value: Any
    comment: str


def document(comments: list[str], sections: Mapping[str, Any]) -> str:
    heading = [line for comment in comments for line in _comment(comment, "")]
    parts = ["\n".join(_entry(key, value, "")) for key, value in sections.items()]
    return "\n".join(heading) + "\n" + "\n\n".join(parts) + "\n"


def _entry(key: str, value: Any, indent: str) -> Iterator[str]:
    if isinstance(value, Commented):
        yield from _comment(value.comment, indent)
        value = value.value
    start = f"{indent}{flow(key)}:"
    line = f"{start} {flow(value)}"
    if isinstance(value, Mapping) and (not indent or len(line) > _WIDTH):
        yield start
        for inner, item in value.items():
            yield from _entry(inner, item, indent + "  ")
    elif isinstance(value, list) and len(line) > _WIDTH:
        lines = [f"{start} [{flow(value[0])}"]
        for item in map(flow, value[1:]):
            lines[-1] += ","
            if len(lines[-1]) + len(item) + 2 > _WIDTH:
                lines.append(" " * (len(start) + 1))
            lines[-1] += f" {item}"
        yield "\n".join(lines) + "]"
    else:
        yield line


def flow(value: Any) -> str:
    """Returns a value on one line.

    >>> print(flow({"keys": ["age", "no", "007", "a: b"], "size": 7, "shuffle": True}))
    {keys: [age, "no", "007", "a: b"], size: 7, shuffle: true}
    """
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{flow(k)}: {flow(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(flow, value))}]"
    if not isinstance(value, str):
        return "null" if value is None else str(value).lower()
    if _BARE.fullmatch(value) and value.lower() not in _KEYWORDS:
        return value
    return '"' + _printable(value.replace("\\", "\\\\").replace('"', '\\"')) + '"'


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _comment(text: str, indent: str) -> list[str]:
    lines = textwrap.wrap(_printable(text), _WIDTH - len(indent) - 2, break_on_hyphens=False)
    return [f"{indent}# {line}" for line in lines]
