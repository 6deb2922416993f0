"""The estimators and heads that a config can name."""

import inspect
from typing import Any

from estimators import canned, heads
from estimators.checkpoint import WarmStartSettings
from estimators.config import shapes
from estimators.config.calls import Call, Choice, parameters_of
from estimators.config.columns import by_variable, column_rule, entries_of
from estimators.config.entries import Entries
from estimators.config.nodes import Node
from estimators.config.optimizers import MULTIPLIER, OPTIMIZER
from estimators.config.shapes import Scope, Shape, Words
from estimators.encoding.column import (
    CategoricalColumn,
    Column,
)
from estimators.estimator import Estimator
from estimators.feature_column.numeric import BucketizedColumn
from estimators.models.parts import ACTIVATIONS

_NOT_OPTIONS = ("model_fn", "feature_columns", "params")


def _rule(name: str, annotation: Any) -> Shape | None:
    if name.endswith("optimizer"):
        return OPTIMIZER
    if name.endswith("activation_fn"):
        return Words(ACTIVATIONS) | shapes.NULL
    if name == "ckpt_to_initialize_from":
        return shapes.PATH
    if name == "warm_start_from":
        return shapes.PATH | Call(WarmStartSettings, _rule)
    if isinstance(annotation, type) and issubclass(annotation, heads.Head):
        return _HEAD
    return _BY_VARIABLE.get(name) or column_rule(name, annotation)


def estimator_classes() -> dict[str, type[Estimator]]:
    found = {name: getattr(canned, name) for name in canned.__all__}
    return {n: c for n, c in found.items() if isinstance(c, type) and issubclass(c, Estimator)}


def _parameters(kind: type[Estimator]) -> dict[str, inspect.Parameter]:
    """Returns a class's parameters, with `**options` spelled out as those of `Estimator`."""
    own = parameters_of(kind)
    named = {name: p for name, p in own.items() if p.kind is not p.VAR_KEYWORD}
    options = parameters_of(Estimator) if len(named) < len(own) else {}
    return named | {n: p for n, p in options.items() if n not in (*named, *_NOT_OPTIONS)}


def _model_calls() -> dict[str, Call]:
    return {
        name: Call(
            kind,
            _rule,
            parameters=_parameters(kind),
            hidden=("model_dir", "config"),
            optional=["feature_columns"],
        )
        for name, kind in estimator_classes().items()
    }


def _head_calls() -> dict[str, Call]:
    names = [name for name in heads.__all__ if name.endswith("Head") and name != "Head"]
    return {name: Call(getattr(heads, name), _rule) for name in names}


def build_estimator(node: Node, scope: Scope, **settings: Any) -> Estimator:
    """Returns the estimator that `model` declares. `settings` are further arguments."""
    call, rest = MODEL.pick(node)
    arguments = call.arguments(rest, scope)
    defaults = _default_columns(set(call.fields), set(arguments), entries_of(scope))
    return call.call(rest, defaults | arguments | settings)


def _default_columns(takes: set[str], given: set[str], entries: Entries) -> dict[str, list[Column]]:
    """Hands out the entries that the model's other arguments do not name."""
    left = [column for column in entries.all() if column not in entries.named]
    wide_and_deep = {"linear_feature_columns", "dnn_feature_columns"}
    if wide_and_deep <= takes and not wide_and_deep & given:
        return {
            "linear_feature_columns": [c for c in left if isinstance(c, CategoricalColumn)],
            "dnn_feature_columns": [c for c in left if not isinstance(c, CategoricalColumn)],
        }
    if "feature_columns" not in takes:
        return {}
    if "sparse_combiner" not in takes:  # Only a linear model takes bare ids.
        left = [c for c in left if not (_is_bare_ids(c) and c in entries.parts)]
    return {"feature_columns": left}


def _is_bare_ids(column: Column) -> bool:
    return isinstance(column, CategoricalColumn) and not isinstance(column, BucketizedColumn)


_BY_VARIABLE = {
    "embedding_lr_multipliers": by_variable(MULTIPLIER),
    "gradient_multipliers": by_variable(shapes.NUMBER),
    "table_optimizers": by_variable(OPTIMIZER),
}
_HEAD = Choice("head", _head_calls, short=True)
MODEL = Choice("model", _model_calls)
