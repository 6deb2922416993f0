"""Exports a `normalizer_fn` that is a Python function, since an export holds no Python.

Most are part of the model's graph. One under a bucketized column runs before the ids are known,
so it has a graph of its own.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from estimators.encoding.column import Column
from estimators.errors import CheckpointError
from estimators.feature_column.numeric import BucketizedColumn, NumericColumn
from estimators.feature_column.stored import from_json

# XLA must not fuse or simplify: a value that rounds differently can land in another bucket.
_AS_WRITTEN = {"xla_disable_hlo_passes": "algsimp,fusion"}


def number(columns: Sequence[Column]) -> tuple[list[int], dict[int, NumericColumn]]:
    """Numbers the distinct numeric columns that have such a normalizer.

    Returns:
        The number of each occurrence in `columns`, and the bucketized ones by their number.
    """
    parts = [part for column in columns for part in column.walk()]
    coded = [p for p in parts if isinstance(p, NumericColumn) and callable(p.normalizer_fn)]
    sources = [p.source_column for p in parts if isinstance(p, BucketizedColumn)]
    mentions = [coded.index(column) for column in coded]
    return mentions, {i: coded[i] for i in mentions if coded[i] in sources}


def restore_columns(
    stored: list[Any], mentions: Sequence[int], graphs: Mapping[int, jax.export.Exported]
) -> tuple[Column, ...]:
    """Returns stored columns with a stand-in for each function, distinct where those were."""
    functions = {i: _stand_in(graphs.get(i)) for i in set(mentions)}
    return from_json(_with_functions(stored, (functions[i] for i in mentions)))


def _with_functions(stored: Any, functions: Iterator[Callable[..., Any]]) -> Any:
    if isinstance(stored, list):
        return [_with_functions(item, functions) for item in stored]
    if not isinstance(stored, dict):
        return stored
    if isinstance(stored.get("normalizer_fn"), dict):
        return stored | {"normalizer_fn": next(functions)}
    return {name: _with_functions(item, functions) for name, item in stored.items()}


def _stand_in(graph: jax.export.Exported | None) -> Callable[[np.ndarray], np.ndarray]:
    call = None if graph is None else jax.jit(graph.call, compiler_options=_AS_WRITTEN)

    def normalize(x: np.ndarray) -> np.ndarray:
        if call is None:
            raise CheckpointError("This `normalizer_fn` runs only inside the exported model.")
        size = max(256, 1 << (len(x) - 1).bit_length())
        return np.asarray(call(x.take(np.arange(size), axis=0, mode="clip")))[: len(x)]

    return normalize
