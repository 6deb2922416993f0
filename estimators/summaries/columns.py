"""The table that says what each column costs, and how it is trained."""

import io
import logging
import math
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import jax

from estimators.encoding.column import ids_of
from estimators.errors import printable
from estimators.optimizers import trees
from estimators.optimizers.rate import learning_rate
from estimators.step.definition import Declared, unwrap
from estimators.step.steps import Steps
from estimators.training.hooks import Hook
from estimators.training.run import Run, TrainingRun

if TYPE_CHECKING:
    from rich.table import Table

_logger = logging.getLogger(__name__)
_HEADINGS = ("column", "kind", "rows", "width", "memory", "optimizer", "multiplier", "updates")
_NUMBERS = ("rows", "width", "memory", "multiplier")
_BY_STATE = {"rss": "adagrad", "rms": "rmsprop", "trace": "momentum"}
_NO_METHOD = ("empty", "schedule", "masked", "partition", "inject", "wrapped")


def column_table(run: Run) -> "Table | None":
    """Returns a row for each column's table or weights, or for the column if it has neither.

    Memory includes the optimizer's slots. There is no table for a model with no columns, nor for
    one that has just trained, as before a refit, since it would be the same again.
    """
    loaded = TrainingRun.of(run).loaded
    if loaded.has_trained or not loaded.steps.model.resolved:
        return None
    from rich import box
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in _HEADINGS:
        table.add_column(
            heading, justify="right" if heading in _NUMBERS else "left", overflow="fold"
        )
    for row in _rows(loaded.steps):
        table.add_row(*(Text(printable(row.get(heading, ""))) for heading in _HEADINGS))
    return table


class ColumnTableHook(Hook):
    """Logs `column_table` at INFO."""

    def begin(self, run: Run) -> None:
        if _logger.isEnabledFor(logging.INFO) and (table := column_table(run)):
            from rich.console import Console

            text = io.StringIO()
            console = Console(file=text, width=200, color_system=None, force_jupyter=False)
            console.print(table)
            _logger.info("The columns:\n%s", text.getvalue().rstrip())


def _rows(steps: Steps) -> Iterator[dict[str, str]]:
    counted: set[str] = set()
    for column in sorted(steps.model.resolved.values(), key=lambda column: column.name):
        row = {"column": column.name, "kind": column.kind}
        table = getattr(column, "table_name", None)
        # Numbers and ids may have one name, and only ids have linear weights in a table.
        by_id = ids_of(column) is not None and table is None
        names = [
            name
            for name, variable in steps.structure.owned.items()
            if name == table
            or (
                name.partition("/")[2] == column.name
                and not name.startswith("embeddings/")
                and (variable.space is not None) == by_id
            )
        ]
        if not names:
            yield row | {"width": f"{column.width:,}"}
        for name in names:
            linear = (
                {}
                if name in (table, f"columns/{column.name}")
                else {"kind": f"{column.kind}, linear"}
            )
            shared = {"memory": "shared"} if name in counted else {}
            yield row | _variable(steps, name) | linear | shared
            counted.add(name)


def _variable(steps: Steps, name: str) -> dict[str, str]:
    from rich.filesize import decimal

    updates, like = steps.updates, steps.structure.shapes[name]
    slots = zip(updates.slots, jax.tree.leaves(updates.abstract), strict=True)
    arrays = [like, *(leaf for slot, leaf in slots if slot.variable == name)]
    row = {
        "rows": f"{like.shape[0]:,}",
        "width": f"{like.shape[1]:,}",
        "memory": decimal(sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)),
    }
    multiplier = updates.lr_multipliers.get(name, 1)
    if name not in updates.trainable:
        return row | {"multiplier": "0", "updates": "frozen"}
    return row | {
        "optimizer": _optimizer(steps, name),
        "multiplier": "schedule" if callable(multiplier) else f"{float(multiplier):g}",
        "updates": "sparse" if name in steps.structure.spaces.keys() - updates.dense else "dense",
    }


def _optimizer(steps: Steps, name: str) -> str:
    """Returns the name and the first rate of the optimizer that trains a variable."""
    own = steps.updates.table_optimizers
    pattern = trees.best_match(own, name)
    optimizer = steps.model.definition.optimizer if pattern is None else own[pattern]
    if isinstance(optimizer, Declared):
        title = _declared_name(optimizer.config)
    else:
        shapes = {key: steps.structure.shapes[key] for key in steps.updates.trainable}
        methods = _methods(jax.eval_shape(optimizer.init, shapes))
        title = " + ".join(dict.fromkeys(methods)) or "sgd"
    rate = learning_rate(unwrap(optimizer), 0, steps.updates.trainable)
    return title if rate is None else f"{title} {rate:.3g}"


def _declared_name(config: Any) -> str:
    if isinstance(config, list):
        return " + ".join(map(_declared_name, config))
    name = config.get("name", config.get("type")) if isinstance(config, dict) else config
    return str(name).removeprefix("optax.")


def _methods(state: Any) -> Iterator[str]:
    """Names an optax transformation, which has no name, after the classes of its state."""
    if type(state).__name__.endswith("State"):
        word = re.sub("^ScaleBy|State$", "", type(state).__name__).lower()
        if not word.startswith(_NO_METHOD):
            yield _BY_STATE.get(word, word)
    if isinstance(state, tuple | list | dict):
        for part in state.values() if isinstance(state, dict) else state:
            yield from _methods(part)
