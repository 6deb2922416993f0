"""The estimators and heads that a config can name."""

from typing import Any

from estimators import heads
from estimators.canned.base import CannedEstimator
from estimators.checkpoint import WarmStartSettings
from estimators.config import shapes
from estimators.config.calls import Call, Choice, parameters_of
from estimators.config.columns import Entries, by_variable, column_rule
from estimators.config.nodes import Node
from estimators.config.optimizers import MULTIPLIER, OPTIMIZER
from estimators.config.shapes import Scope, Shape, Words
from estimators.encoding.column import CategoricalColumn, Column
from estimators.estimator import Estimator
from estimators.feature_column.numeric import BucketizedColumn
from estimators.models import ACTIVATIONS

_NOT_OPTIONS = ("model_fn", "feature_columns", "params", "head", "options")


def _rule(name: str, annotation: Any) -> Shape | None:
    if name.endswith("optimizer"):
        return OPTIMIZER
    if name.endswith("activation_fn"):
        return Words(ACTIVATIONS) | shapes.NULL
    if name == "metrics":
        return shapes.ListOf(shapes.registered_name("metric"))
    if name == "ckpt_to_initialize_from":
        return shapes.PATH
    if name == "warm_start_from":
        return shapes.PATH | Call(WarmStartSettings, _rule)
    if isinstance(annotation, type) and issubclass(annotation, heads.Head):
        return _HEAD
    return _BY_VARIABLE.get(name) or column_rule(name, annotation)


def _model_call(unit: Any) -> Call | None:
    """Returns the call of an estimator's class, with its `**options` spelled out."""
    if not isinstance(unit, type):  # A `model_fn` is registered only so that it can be stored.
        return None
    own = parameters_of(unit)
    named = {name: p for name, p in own.items() if p.kind is not p.VAR_KEYWORD}
    if len(named) < len(own):
        base = CannedEstimator if issubclass(unit, CannedEstimator) else Estimator
        options = parameters_of(Estimator) | parameters_of(base)
        named |= {n: p for n, p in options.items() if n not in (*named, *_NOT_OPTIONS)}
    hidden = ("model_dir", "config")
    return Call(unit, _rule, parameters=named, hidden=hidden, optional=["feature_columns"])


def build_estimator(node: Node, scope: Scope, **settings: Any) -> Estimator:
    """Returns the estimator that `model` declares. `settings` are further arguments."""
    call, rest = MODEL.pick(node)
    arguments = call.arguments(rest, scope)
    defaults = _default_columns(set(call.fields), set(arguments), scope.entries)
    return call.call(rest, defaults | arguments | settings)


def _default_columns(takes: set[str], given: set[str], entries: Entries) -> dict[str, list[Column]]:
    """Returns the column arguments that take the entries which no other argument names."""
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
_HEAD = Choice.registered("head", lambda unit: Call(unit, _rule), short=True)
MODEL = Choice.registered("model", _model_call)
