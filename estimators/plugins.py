"""What a package needs to add a column, head, metric, model or file format.

Subclass one of the base classes here, decorate it with `register`, and name your module in the
entry point group `estimators.plugins`. Configs and saved models can then name it.
"""

from estimators.canned.base import CannedEstimator
from estimators.data import Field, Ragged, Records
from estimators.data.formats import Format
from estimators.encoding.column import CategoricalColumn, ColumnInputs, DenseColumn, Learner
from estimators.heads.single_head import SingleHead
from estimators.registry import register, registered

__all__ = [
    "CannedEstimator",
    "CategoricalColumn",
    "ColumnInputs",
    "DenseColumn",
    "Field",
    "Format",
    "Learner",
    "Ragged",
    "Records",
    "SingleHead",
    "register",
    "registered",
]
