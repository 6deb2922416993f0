from . import feature_column as feature_column
from . import metrics as metrics
from . import models as models
from . import optimizers as optimizers
from .canned import BaselineClassifier as BaselineClassifier
from .canned import BaselineEstimator as BaselineEstimator
from .canned import BaselineRegressor as BaselineRegressor
from .canned import DNNClassifier as DNNClassifier
from .canned import DNNEstimator as DNNEstimator
from .canned import DNNLinearCombinedClassifier as DNNLinearCombinedClassifier
from .canned import DNNLinearCombinedEstimator as DNNLinearCombinedEstimator
from .canned import DNNLinearCombinedRegressor as DNNLinearCombinedRegressor
from .canned import DNNRegressor as DNNRegressor
from .canned import LinearClassifier as LinearClassifier
from .canned import LinearEstimator as LinearEstimator
from .canned import LinearRegressor as LinearRegressor
from .checkpoint import VocabInfo as VocabInfo
from .checkpoint import WarmStartSettings as WarmStartSettings
from .checkpoint import open_checkpoint as open_checkpoint
from .data import Dataset as Dataset
from .errors import CheckpointError as CheckpointError
from .errors import ConfigError as ConfigError
from .errors import DataError as DataError
from .errors import EstimatorsError as EstimatorsError
from .errors import NanLossError as NanLossError
from .estimator import Estimator as Estimator
from .evaluation import EvalSpec as EvalSpec
from .evaluation import TrainSpec as TrainSpec
from .evaluation import train_and_evaluate as train_and_evaluate
from .heads import BinaryClassHead as BinaryClassHead
from .heads import EstimatorSpec as EstimatorSpec
from .heads import Head as Head
from .heads import LogisticRegressionHead as LogisticRegressionHead
from .heads import ModeKeys as ModeKeys
from .heads import MultiClassHead as MultiClassHead
from .heads import MultiHead as MultiHead
from .heads import MultiLabelHead as MultiLabelHead
from .heads import PoissonRegressionHead as PoissonRegressionHead
from .heads import RegressionHead as RegressionHead
from .heads import (
    sparse_softmax_cross_entropy_with_logits as sparse_softmax_cross_entropy_with_logits,
)
from .layers.compiled import compile_columns as compile_columns
from .layers.inputs import input_layer as input_layer
from .layers.inputs import linear_model as linear_model
from .layers.inputs import sequence_input_layer as sequence_input_layer
from .models import dnn_model_fn as dnn_model_fn
from .training.cluster import join_cluster as join_cluster
from .training.hooks import EarlyStopping as EarlyStopping
from .training.hooks import Hook as Hook
from .training.hooks import ReduceRateOnPlateau as ReduceRateOnPlateau
from .training.hooks import StopAtStepHook as StopAtStepHook
from .training.program import compile_model as compile_model
from .training.run import Run as Run
from .training.run_config import RunConfig as RunConfig
from .training.steps import TrainState as TrainState

__version__: str
