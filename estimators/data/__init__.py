"""Reads files, frames and arrays as typed Arrow columns, and shuffles and batches their rows.

A `Dataset` opens its `source` as `fragments`: files (see `formats`), row groups or a table. `plan`
decides which chunks of them to read, `reader` decodes those into the fields that a model asks for,
and `batching` makes batches, each with the `Position` from which a run can resume. `filters` pick
rows by their values, `joins` adds the fields of side tables, and `group_batching` keeps `groups`
whole. `input` gives a `Dataset` and the user's own batches one interface. Nothing here imports JAX.
"""
# ruff: noqa: F401

from estimators.data.arrays import from_arrays
from estimators.data.batching import Cache, Position
from estimators.data.dataset import Dataset
from estimators.data.input import Input, Pass, as_input
from estimators.data.records import SOLE_LABEL, Field, Records
from estimators.data.rows import Ragged, Rows
