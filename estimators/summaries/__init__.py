"""What a run tells about itself: logs for TensorBoard and as JSON lines, and a table of columns."""

from estimators.summaries.columns import ColumnTableHook, column_table
from estimators.summaries.recorder import Recorder

__all__ = ["ColumnTableHook", "Recorder", "column_table"]
