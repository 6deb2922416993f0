"""The ready-made estimators, with the arguments of `tf.estimator` in its order."""

from estimators.canned._baseline import BaselineClassifier, BaselineEstimator, BaselineRegressor
from estimators.canned._combined import (
    DNNLinearCombinedClassifier,
    DNNLinearCombinedEstimator,
    DNNLinearCombinedRegressor,
)
from estimators.canned._dnn import DNNClassifier, DNNEstimator, DNNRegressor
from estimators.canned._linear import LinearClassifier, LinearEstimator, LinearRegressor

__all__ = [
    "BaselineClassifier",
    "BaselineEstimator",
    "BaselineRegressor",
    "DNNClassifier",
    "DNNEstimator",
    "DNNLinearCombinedClassifier",
    "DNNLinearCombinedEstimator",
    "DNNLinearCombinedRegressor",
    "DNNRegressor",
    "LinearClassifier",
    "LinearEstimator",
    "LinearRegressor",
]
