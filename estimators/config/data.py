"""The `data` section: `Dataset`'s arguments, for the rows to train on and those to evaluate."""

from typing import Any

from estimators.config import shapes
from estimators.config.calls import Call, Fields
from estimators.config.nodes import Node, located
from estimators.config.shapes import ListOf, MapOf, Scope, Shape
from estimators.data import Dataset
from estimators.errors import ConfigError

_FILES = shapes.PATH | ListOf(shapes.PATH)
_SPECIAL = {
    "source": _FILES,
    "format": shapes.registered_name("format"),
    "na_values": shapes.TEXT | ListOf(shapes.TEXT),
    "label_map": MapOf(MapOf(shapes.ANYTHING) | shapes.ANYTHING),
}
_TRAIN_ONLY = ("epochs", "shuffle")


def _rule(name: str, annotation: Any) -> Shape | None:
    return _SPECIAL.get(name)


_DATASET = Call(Dataset, _rule, title="A source")
OPTIONS = Call(Dataset, _rule, hidden=["source"])
DATA = Fields(
    "`data`",
    {
        "train": _FILES | _DATASET,
        "eval": shapes.NULL | shapes.NUMBER | _FILES | _DATASET,
        **OPTIONS.fields,
    },
    ["train", "label"],
)


def build_datasets(node: Node, scope: Scope) -> tuple[Dataset, Dataset | None]:
    """Returns the rows to train on, and those to evaluate on."""
    given = DATA.check(node)
    common = node.without("train", "eval")
    train = _dataset(given["train"], common, scope)
    held_out = given.get("eval")
    if held_out is None or held_out.is_null:
        return train, None
    if held_out.number is None:
        return train, _dataset(held_out, common.without(*_TRAIN_ONLY), scope)
    return split(train, held_out)


def split(dataset: Dataset, fraction: Node) -> tuple[Dataset, Dataset]:
    """Holds out a fraction of the rows, to be read once and in order."""
    if fraction.number is None or not 0 < fraction.number < 1:
        raise fraction.mismatch("a fraction between 0 and 1")
    with located(fraction, ConfigError):
        kept, held_out = dataset.split(fraction.number)
    return kept, held_out.replace(epochs="auto", shuffle=False)


def _dataset(side: Node, common: Node, scope: Scope) -> Dataset:
    if isinstance(side.value, dict):
        own = _DATASET.check(side)
    else:
        _FILES.read(side, scope)
        own = {"source": side}
    return _DATASET.read(side.holding(common.value | own), scope)
