"""One plug-in of each kind. Importing the package registers them."""

from example_plugin.column import TfidfColumn
from example_plugin.format import Ltsv
from example_plugin.head import QuantileHead
from example_plugin.metric import relative_error
from example_plugin.model import ResidualEstimator

__all__ = ["Ltsv", "QuantileHead", "ResidualEstimator", "TfidfColumn", "relative_error"]
