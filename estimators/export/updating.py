"""Brings a loaded export up to a later version in place, so that its tables are not copied."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from estimators.checkpoint.arrays import row_bytes
from estimators.export import patches
from estimators.export.chain import Version
from estimators.export.loading import Export, load_version
from estimators.tables import rows

# Rows are written a fixed number at a time, so that each table compiles once.
_BYTES_AT_A_TIME = 2**20


def shares_arrays(loaded: Version, wanted: Version) -> bool:
    """Whether a version was reached from the loaded one by deltas that left some of it."""
    bases = {id(own.base) for own in loaded.variables.values()}
    return any(id(own.base) in bases for own in wanted.variables.values())


class Update:
    """The export of a later version, made from the arrays of an earlier one.

    Making it reads and verifies all that has changed, and leaves the earlier export as it is.

    Attributes:
        export: Has the right shapes at once, and the right values after `apply`.
    """

    def __init__(self, earlier: Export, loaded: Version, wanted: Version) -> None:
        self._writes: dict[str, Callable[[jax.Array], jax.Array]] = {}
        kept = {}
        for name, new in wanted.variables.items():
            old = loaded.variables.get(name)
            if old is None or old.base is not new.base:
                continue
            kept[name] = earlier.variables[name]
            if old.shape != new.shape:
                kept[name] = rows.pad_rows(kept[name], new.shape[0])
            if added := new.patches[len(old.patches) :]:
                self._writes[name] = _writer(kept[name], *patches.merge(added))
        same_graphs = wanted.graphs is loaded.graphs
        self.export = load_version(wanted, kept=kept, compiled=earlier if same_graphs else None)

    def apply(self) -> None:
        """Writes the changed rows. Nothing may use the earlier export during this, or after it."""
        variables = self.export.variables
        for name, write in self._writes.items():
            variables[name] = write(variables[name])
        jax.block_until_ready(variables)


def _writer(like: jax.Array, ids: np.ndarray, new: np.ndarray) -> Callable[[jax.Array], jax.Array]:
    """Returns a function that writes rows into a table. All that takes time is done here."""
    size = max(min(_BYTES_AT_A_TIME // max(row_bytes(new), 1), len(like)), 1)
    put = _compiled_put(like.shape, like.dtype, size)
    parts = []
    for start in range(0, len(ids), size):
        places = np.arange(start, start + size)
        own_ids = np.where(places < len(ids), ids.take(places, mode="clip"), -1)
        own_rows = new.take(places, axis=0, mode="clip")
        parts.append(jax.device_put((own_ids.astype(np.int32), own_rows.astype(like.dtype))))

    def write(table: jax.Array) -> jax.Array:
        for part in parts:
            table = put(table, *part)
        return table

    return write


@functools.lru_cache(maxsize=1024)
def _compiled_put(shape: tuple[int, ...], dtype: Any, size: int) -> Any:
    table = jax.ShapeDtypeStruct(shape, dtype)
    ids = jax.ShapeDtypeStruct((size,), np.int32)
    new = jax.ShapeDtypeStruct((size, *shape[1:]), dtype)
    return jax.jit(rows.put, donate_argnums=0).lower(table, ids, new).compile()
