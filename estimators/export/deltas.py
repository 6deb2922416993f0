"""Finds what has changed since a version, as the arrays of a delta."""

import numpy as np

from estimators.checkpoint.arrays import LazyArray, RowReader, gather, row_bytes
from estimators.export import chain, patches
from estimators.feature_column.vocabulary import VocabularyListColumn
from estimators.persistence.loaded import Snapshot
from estimators.persistence.matching import ModelInputs


def changed_arrays(snapshot: Snapshot, base: chain.Version) -> dict[str, LazyArray]:
    """Returns each variable that has changed, as a patch or whole, whichever is smaller.

    The row log says which rows of a large table were written. Where it does not reach back to
    `base`, and for all other variables, the two are compared.
    """
    logged = snapshot.row_log.changed_since(base.manifest.get("state"))
    inputs = ModelInputs(list(snapshot.model.resolved.values()), ())
    arrays: dict[str, LazyArray] = {}
    for name, new in snapshot.variables.items():
        old = base.variables.get(name)
        if old is None or not _can_patch(old, new):
            arrays[chain.WHOLE + name] = new
            continue
        ids = logged[name] if name in logged else patches.differing_ids(old.reader(), new)
        ids = _without_spare_ids(ids, inputs.vocabulary_of_table(name), new)
        if len(ids) * (row_bytes(new) + ids.itemsize) > new.shape[0] * row_bytes(new):
            arrays[chain.WHOLE + name] = new
        elif len(ids) or old.shape != new.shape:
            arrays[chain.IDS + name] = ids
            arrays[chain.ROWS + name] = _rows_at(new, ids)
    return arrays


def _can_patch(old: patches.Patched, new: LazyArray) -> bool:
    """Whether an array has the same kind of rows as before, and at least as many."""
    if not (old.shape and new.shape) or old.base.dtype != new.dtype:
        return False
    return old.shape[1:] == new.shape[1:] and old.shape[0] <= new.shape[0]


def _without_spare_ids(
    ids: np.ndarray, vocabulary: VocabularyListColumn | None, table: LazyArray
) -> np.ndarray:
    """Leaves out the rows that no word has yet, of which a table that has just grown has many."""
    if vocabulary is None or vocabulary.num_buckets != table.shape[0]:
        return ids
    return ids[(ids < len(vocabulary.vocabulary_list)) | (ids >= vocabulary.first_oov_bucket)]


def _rows_at(array: LazyArray, ids: np.ndarray) -> LazyArray:
    shape = (len(ids), *array.shape[1:])
    return RowReader(shape, array.dtype, lambda start, stop: gather(array, ids[start:stop]))
