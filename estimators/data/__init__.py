"""Reads files, frames and arrays as Arrow blocks, and shuffles and batches them."""

from estimators.data.batching import Cache, Position
from estimators.data.dataset import Dataset
from estimators.data.input import Input, Pass
from estimators.data.memory_batch import from_arrays
from estimators.data.pairs import as_input
from estimators.data.records import SOLE_LABEL, Field, Records
from estimators.data.rows import Ragged, Rows

__all__ = [
    "SOLE_LABEL",
    "Cache",
    "Dataset",
    "Field",
    "Input",
    "Pass",
    "Position",
    "Ragged",
    "Records",
    "Rows",
    "as_input",
    "from_arrays",
]
