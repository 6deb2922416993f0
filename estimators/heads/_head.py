"""The interface of a head, and all that heads with one label have in common."""

import abc
import inspect
import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from estimators import data, metrics
from estimators.data.records import SOLE_LABEL, Field, Records
from estimators.errors import ConfigError, DataError, suggest
from estimators.heads._labels import Cells
from estimators.heads._losses import REDUCTIONS, at_least_float32
from estimators.heads._spec import EstimatorSpec, ModeKeys

Features = Mapping[str, Any]
Predictions = dict[Any, Any]
Metrics = dict[str, metrics.Metric]


class Head(abc.ABC):
    """Turns logits into a loss, predictions and metrics.

    `create_estimator_spec` is pure and runs on the device. The other methods are its two ends on
    the host: they say what to read, turn that into arrays, and turn class ids back into words.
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

    def _title(self) -> str:
        return type(self).__name__

    def _store_tuple(self, field: str) -> tuple[Any, ...]:
        """Makes an optional list a tuple, since a static argument of `jit` must be hashable."""
        values = getattr(self, field)
        if values is None:
            return ()
        if isinstance(values, str | bytes | set | frozenset) or not isinstance(values, Iterable):
            self._fail(f"`{field}` must be a list, but is {values!r}.")
        values = tuple(v.item() if isinstance(v, np.generic) else v for v in values)
        object.__setattr__(self, field, values)
        return values

    def _check_count(self, field: str, least: int) -> None:
        value = getattr(self, field)
        if not isinstance(value, numbers.Integral) or isinstance(value, bool) or value < least:
            self._fail(f"`{field}` must be a whole number of at least {least}, but is {value!r}.")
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


class SingleHead(Head):
    """A head with one label. Its subclasses fill in the abstract steps."""

    weight_column: Any
    loss_reduction: str

    def __post_init__(self) -> None:
        if self.name is not None and not (isinstance(self.name, str) and self.name):
            self._fail("`name` must be a string that is not empty.")
        if not isinstance(self.loss_reduction, str) or self.loss_reduction not in REDUCTIONS:
            self._fail(
                f"`loss_reduction` must give a scalar, which {self.loss_reduction!r} does not. "
                + suggest(self.loss_reduction, REDUCTIONS)
            )
        if not isinstance(self._weight_key, str | None):
            self._fail(
                "`weight_column` must be a feature's key or a numeric column, but is "
                f"{self.weight_column!r}."
            )
        for owner, field in (
            (self, "loss_fn"),
            (self, "inverse_link_fn"),
            (self.weight_column, "normalizer_fn"),
        ):
            function = getattr(owner, field, None)
            if function is not None and not callable(function):
                self._fail(f"`{field}` must be a JAX function here, but is {function!r}.")

    @abc.abstractmethod
    def _encode(self, cells: Cells) -> np.ndarray:
        """Returns checked labels, from numbers or from words."""

    @abc.abstractmethod
    def _predictions(self, logits: jax.Array) -> Predictions: ...

    @abc.abstractmethod
    def _default_losses(self, labels: jax.Array, logits: jax.Array) -> jax.Array:
        """Returns unweighted `[batch, 1]` or `[batch, logits_dimension]` losses."""

    @abc.abstractmethod
    def _metrics(self, labels: jax.Array, predictions: Predictions, weights: Any) -> Metrics: ...

    @property
    def _label_width(self) -> int:
        return self.logits_dimension

    @property
    def _loss_width(self) -> int:
        return 1

    @property
    def _weight_key(self) -> Any:
        return getattr(self.weight_column, "key", self.weight_column)

    def label_field(self, key: str) -> Field:
        """Returns how to read this head's label from `key`."""
        return Field(key, "float", label=True)

    def encode_label(self, records: Records, key: str) -> np.ndarray:
        """Returns the checked labels that were read as `label_field(key)`."""
        return self._encode(Cells.read(records, self.label_field(key)))

    def label_fields(self) -> tuple[Field, ...]:
        return (self.label_field(SOLE_LABEL),)

    def weight_fields(self) -> tuple[Field, ...]:
        return () if self.weight_column is None else (Field(self._weight_key, "float"),)

    def encode_labels(self, records: Records) -> dict[str, np.ndarray]:
        return {SOLE_LABEL: self.encode_label(records, SOLE_LABEL)}

    def encode_weights(self, records: Records) -> dict[str, np.ndarray]:
        weights = {}
        for field in self.weight_fields():
            cells = Cells.read(records, field)
            wide = (cells.lengths[:1] > 1).any()
            weights[field.key] = cells.numbers(self._loss_width if wide else 1)
        return weights

    def create_estimator_spec(
        self,
        features: Features,
        mode: str,
        logits: Any,
        labels: Any = None,
        regularization_losses: Any = None,
    ) -> EstimatorSpec:
        mode, logits = ModeKeys(mode), self._logits(logits)
        outputs = self._in_label_units(features, logits)
        predictions = self._predictions(outputs)
        loss, found = None, {}
        if mode != ModeKeys.PREDICT:
            labels, weights = (
                self._labels(labels, len(logits)),
                self._weights(features, len(logits)),
            )
            if mode == ModeKeys.TRAIN:
                losses = self._losses(features, self._in_logit_units(features, labels), logits)
            else:
                losses = self._losses(features, labels, outputs)
                found = {"average_loss": metrics.mean(losses, weights)}
                found |= self._metrics(labels, predictions, weights)
                found = {self._metric_key(key): metric for key, metric in found.items()}
            loss = REDUCTIONS[self.loss_reduction](
                losses, jnp.ones(()) if weights is None else weights
            )
        if not any(isinstance(value, jax.core.Tracer) for value in predictions.values()):
            predictions = self.decode_predictions(predictions)
        return self._spec(mode, predictions, loss, found, regularization_losses)

    def _in_label_units(self, features: Features, logits: jax.Array) -> jax.Array:
        return logits

    def _in_logit_units(self, features: Features, labels: jax.Array) -> jax.Array:
        return labels

    def _title(self) -> str:
        return super()._title() + (f" {self.name!r}" if self.name else "")

    def _metric_key(self, key: str) -> str:
        return f"{key}/{self.name}" if self.name else key

    def _penalty_key(self) -> str:
        return self._metric_key(super()._penalty_key())

    def _labels(self, labels: Any, size: int) -> jax.Array:
        key = SOLE_LABEL
        if isinstance(labels, Mapping):
            key = self.name if self.name and self.name in labels else SOLE_LABEL
            if key not in labels:
                self._fail(
                    f"the labels are a dict, so the head's `name` must be one of {list(labels)}."
                )
            labels = labels[key]
        if labels is None:
            raise DataError("Training and evaluation need labels. Name them in `Dataset(label=)`.")
        if not isinstance(labels, jax.core.Tracer):
            labels = np.asarray(labels) if isinstance(labels, jax.Array) else labels
            field = self._host_field(key, labels)
            records = data.from_arrays({}, {key: labels} if key else labels, (field,))
            labels = self._encode(Cells.read(records, field))
        return _matrix("labels", jnp.asarray(labels), size, {self._label_width})

    def _host_field(self, key: str, labels: Any) -> Field:
        """Returns how to read labels that may be raw or already encoded."""
        return self.label_field(key)

    def _weights(self, features: Features, size: int) -> jax.Array | None:
        if self.weight_column is None:
            return None
        key = self._weight_key
        if key not in features:
            raise DataError(
                f"The features lack the weight column {key!r}. {suggest(key, features)}"
            )
        weights = at_least_float32(features[key])
        if normalize := getattr(self.weight_column, "normalizer_fn", None):
            weights = normalize(weights)
        return _matrix(f"weights {key!r}", weights, size, {1, self._loss_width})

    def _losses(self, features: Features, labels: jax.Array, logits: jax.Array) -> jax.Array:
        loss_fn = getattr(self, "loss_fn", None)
        if loss_fn is None:
            return self._default_losses(labels, logits)
        extra = (
            {"features": features} if "features" in inspect.signature(loss_fn).parameters else {}
        )
        losses = at_least_float32(loss_fn(labels=labels, logits=logits, **extra))
        shape = (len(logits), self._loss_width)
        if (losses.shape + (1,) * (losses.ndim == 1)) != shape:
            self._fail(f"`loss_fn` must return losses of shape {shape}, but gave {losses.shape}.")
        return losses.reshape(shape)


def _matrix(what: str, values: jax.Array, size: int, widths: set[int]) -> jax.Array:
    """Returns `[size, width]`, so that `[batch]` never broadcasts against `[batch, 1]`."""
    width = math.prod(values.shape[1:])
    if values.shape[:1] != (size,) or width not in widths:
        shapes = " or ".join(str((size, width)) for width in sorted(widths))
        raise DataError(f"The {what} must have shape {shapes}, but have {values.shape}.")
    return values.reshape(size, width)
