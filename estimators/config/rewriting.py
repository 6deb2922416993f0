"""Writes a config's overrides into its text, and keeps its comments."""

import io
import os
import re
from os.path import realpath
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import Comment, CommentedMap, CommentedSeq, Format
from ruamel.yaml.resolver import VersionedResolver
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from estimators.config.experiment import Experiment
from estimators.config.nodes import OVERRIDE, Node

_WIDTH = 100


class _TextResolver(VersionedResolver):
    """Leaves each scalar as text, so that `007` and `True` are written as they were read."""

    @property
    def versioned_resolver(self) -> Any:
        merge = ("tag:yaml.org,2002:merge", re.compile("^<<$"))
        return {"<": [merge], "": [("tag:yaml.org,2002:null", re.compile("^$"))]}


def rewritten(text: str, experiment: Experiment, folder: str | os.PathLike[str] | None) -> str:
    """Returns a config that declares `experiment` without overrides.

    Args:
        text: The config that the experiment was read from.
        experiment: It has the overrides.
        folder: Where the result will be saved. Left out, its paths are absolute.
    """
    yaml = YAML()
    yaml.Resolver = _TextResolver
    yaml.preserve_quotes = True
    yaml.width = _WIDTH
    yaml.indent(mapping=2, sequence=4, offset=2)
    moved = {
        node: _seen_from(folder, path)
        for node, path in experiment.relative_paths.items()
        if folder is None or realpath(os.path.join(folder, node.value)) != realpath(path)
    }
    document = next(filter(None, yaml.load_all(text)))
    result = io.StringIO()
    yaml.dump(_updated(document, experiment.root, moved), result)
    return re.sub(r", \n", ",\n", result.getvalue())  # It leaves a space where it wraps a list.


def _seen_from(folder: str | os.PathLike[str] | None, path: str) -> str:
    path = os.path.join(realpath(os.path.dirname(path)), os.path.basename(path))
    return path if folder is None else os.path.relpath(path, realpath(folder))


def _updated(written: Any, node: Node, moved: dict[Node, str]) -> Any:
    """Returns a part of the document as `node` has it. What changes is copied, for its aliases."""
    if not _has_changed(node, moved):
        return written
    if isinstance(node.value, str):
        text = moved.get(node, node.value)
        return DoubleQuotedScalarString(text) if node.quoted else text or None
    is_new = node.where.startswith(OVERRIDE) or written is None
    updated: Any
    if isinstance(node.value, dict):
        before = {} if is_new else written
        updated = CommentedMap(
            (key, _updated(before.get(key), child, moved)) for key, child in node.value.items()
        )
    else:
        items = [None] * len(node.value) if is_new else written
        pairs = zip(items, node.value, strict=True)
        updated = CommentedSeq([_updated(item, child, moved) for item, child in pairs])
    if type(written) is type(updated):
        for attribute in (Comment.attrib, Format.attrib):
            if hasattr(written, attribute):
                setattr(updated, attribute, getattr(written, attribute))
    else:
        updated.fa.set_flow_style()
    return updated


def _has_changed(node: Node, moved: dict[Node, str]) -> bool:
    if node in moved or node.where.startswith(OVERRIDE):
        return True
    return any(_has_changed(child, moved) for child in node.children())
