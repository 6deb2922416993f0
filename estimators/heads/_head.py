"""The interface of a head, and the checks on its declaration."""

import abc
import numbers
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

import jax
import numpy as np

from estimators import metrics
from estimators.data.records import Field, Records
from estimators.errors import ConfigError
from estimators.heads._losses import at_least_float32
from estimators.heads._spec import EstimatorSpec, ModeKeys

Features = Mapping[str, Any]
Predictions = dict[Any, Any]
Metrics = dict[str, metrics.Metric]


class Head(abc.ABC):
    """Turns logits into a loss, predictions and metrics.

    `create_estimator_spec` is pure and runs on the device. The other methods run on the host.
    They say what to read, turn that into arrays, and turn class ids back into words.
    """

    name: str | None

    @property
    @abc.abstractmethod
    def logits_dimension(self) -> int:
        """The number of logits per example."""

    @abc.abstractmethod
    def create_estimator_spec(
        self,
        features: Features,
        mode: str,
        logits: Any,
        labels: Any = None,
        regularization_losses: Any = None,
    ) -> EstimatorSpec:
        """Returns predictions, with a scalar loss unless predicting, and metrics if evaluating.

        Args:
            features: Holds the weight column, if there is one.
            mode: One of `ModeKeys`.
            logits: `[batch, logits_dimension]`.
            labels: What `encode_labels` made. Labels that are not traced may also be raw, and are
                checked. If nothing is traced, the predictions come decoded.
            regularization_losses: Terms to add to the loss.
        """

    @abc.abstractmethod
    def label_fields(self) -> tuple[Field, ...]:
        """Returns the labels to read."""

    @abc.abstractmethod
    def weight_fields(self) -> tuple[Field, ...]:
        """Returns the features to read as weights."""

    @abc.abstractmethod
    def encode_labels(self, records: Records) -> dict[str, np.ndarray]:
        """Returns checked `[rows, k]` labels by field key."""

    @abc.abstractmethod
    def encode_weights(self, records: Records) -> dict[str, np.ndarray]:
        """Returns checked `float32[rows, k]` weights by feature key."""

    def scaled_labels(self) -> dict[str, str]:
        """Maps each label to standardize to the key of its moments in `features`.

        Those are `float32[2, label_dimension]`: the means, then the standard deviations.
        """
        return {}

    def decode_predictions(self, predictions: Predictions) -> Predictions:
        """Returns a batch of predictions with the keys that hold words or constants added."""
        return dict(predictions)

    def _fail(self, problem: str) -> NoReturn:
        raise ConfigError(f"{self._title()}: {problem}")

    def _refuse(self, argument: str, problem: str) -> NoReturn:
        raise ConfigError(f"{self._title()}: `{argument}` {problem}", argument=argument)

    def _title(self) -> str:
        return type(self).__name__

    def _store_tuple(self, field: str) -> tuple[Any, ...]:
        """Makes an optional list a tuple, since a static argument of `jit` must be hashable."""
        values = getattr(self, field)
        if values is None:
            return ()
        if isinstance(values, str | bytes | set | frozenset) or not isinstance(values, Iterable):
            self._refuse(field, f"must be a list, but is {values!r}.")
        values = tuple(v.item() if isinstance(v, np.generic) else v for v in values)
        object.__setattr__(self, field, values)
        return values

    def _check_count(self, field: str, least: int) -> None:
        value = getattr(self, field)
        if not isinstance(value, numbers.Integral) or isinstance(value, bool) or value < least:
            self._refuse(field, f"must be a whole number of at least {least}, but is {value!r}.")
        object.__setattr__(self, field, int(value))

    def _logits(self, logits: Any) -> jax.Array:
        logits = at_least_float32(logits)
        if logits.ndim == 1 and self.logits_dimension == 1:
            return logits[:, None]
        if logits.shape[1:] != (self.logits_dimension,):
            self._fail(
                f"the logits must have shape [batch, {self.logits_dimension}], but have "
                f"{logits.shape}. Give the last layer `head.logits_dimension` units."
            )
        return logits

    def _spec(
        self, mode: ModeKeys, predictions: Predictions, loss: Any, found: Metrics, penalties: Any
    ) -> EstimatorSpec:
        terms = jax.tree.leaves(penalties)
        if terms and loss is not None:
            penalty = sum(at_least_float32(term).sum() for term in terms)
            loss = loss + penalty
            if mode == ModeKeys.EVAL:
                found = found | {self._penalty_key(): metrics.mean(penalty)}
        return EstimatorSpec(mode, predictions, loss, found, self)

    def _penalty_key(self) -> str:
        return "regularization_loss"
