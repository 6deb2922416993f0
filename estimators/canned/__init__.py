"""The ready-made estimators. Those that `tf.estimator` has take its arguments, in its order."""

from estimators.canned._baseline import BaselineClassifier, BaselineEstimator, BaselineRegressor
from estimators.canned._combined import (
    DNNLinearCombinedClassifier,
    DNNLinearCombinedEstimator,
    DNNLinearCombinedRegressor,
)
from estimators.canned._dnn import DNNClassifier, DNNEstimator, DNNRegressor
from estimators.canned._linear import LinearClassifier, LinearEstimator, LinearRegressor
from estimators.canned._ranking import (
    DCNEstimator,
    DeepFMEstimator,
    DINEstimator,
    DLRMEstimator,
    MMoEEstimator,
)

__all__ = [
    "BaselineClassifier",
    "BaselineEstimator",
    "BaselineRegressor",
    "DCNEstimator",
    "DINEstimator",
    "DLRMEstimator",
    "DNNClassifier",
    "DNNEstimator",
    "DNNLinearCombinedClassifier",
    "DNNLinearCombinedEstimator",
    "DNNLinearCombinedRegressor",
    "DNNRegressor",
    "DeepFMEstimator",
    "LinearClassifier",
    "LinearEstimator",
    "LinearRegressor",
    "MMoEEstimator",
]
