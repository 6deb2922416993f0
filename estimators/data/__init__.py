"""Reads files, frames and arrays as Arrow blocks, and shuffles and batches them."""

from estimators.data.arrays import from_arrays
from estimators.data.records import SOLE_LABEL, Field, Records
from estimators.data.rows import Ragged, Rows

__all__ = ["SOLE_LABEL", "Field", "Ragged", "Records", "Rows", "from_arrays"]
