"""What a `model_fn` is asked for, and what it returns."""

import dataclasses
import enum
from collections.abc import Mapping
from typing import Any, NoReturn

import jax
import numpy as np

from estimators.errors import ConfigError, suggest
from estimators.migration import without

_TRAINING = (
    "Leave it out, and pass `Estimator(optimizer=...)`: the estimator takes the gradient of `loss` "
    "and updates the variables."
)
without_train_op = without(
    "train_op", "optimizer", "trainable_variables", "train_op_fn", "update_ops", advice=_TRAINING
)


class ModeKeys(enum.StrEnum):
    """Why a `model_fn` is called."""

    TRAIN = "train"
    EVAL = "eval"
    PREDICT = "infer"

    @classmethod
    def _missing_(cls, value: object) -> NoReturn:
        raise ConfigError(f"There is no mode {value!r}. {suggest(value, cls)}")


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, init=False, eq=False)
class EstimatorSpec:
    """The result of a `model_fn`. It is a pytree, so a jitted function may return it.

    Attributes:
        mode: The mode that the `model_fn` was called in.
        predictions: A dict of `[batch, ...]` arrays, or one array. Needed to predict.
        loss: A scalar, `[batch]` or `[batch, 1]`. Needed to train and to evaluate.
        metrics: `Metric`s by name; a plain array stands for its mean. `eval_metric_ops` is
            another name for it.
        head: The head that made this spec, if one did.
    """

    mode: ModeKeys
    predictions: Any
    loss: Any
    metrics: dict[str, Any]
    head: Any

    @without_train_op
    @without("training_hooks", "training_chief_hooks", advice="Pass `Hook`s to `train`.")
    @without("evaluation_hooks", "prediction_hooks", advice="Use what the call returns.")
    @without("export_outputs", advice="An export gives all of `predictions`.")
    @without("scaffold", advice="For starting values, pass `Estimator(warm_start_from=...)`.")
    def __init__(
        self,
        mode: str,
        predictions: Any = None,
        loss: Any = None,
        metrics: Mapping[str, Any] | None = None,
        head: Any = None,
        *,
        eval_metric_ops: Mapping[str, Any] | None = None,
    ) -> None:
        mode = ModeKeys(mode)
        needed, value = ("predictions", predictions) if mode == ModeKeys.PREDICT else ("loss", loss)
        if value is None:
            raise ConfigError(f"An EstimatorSpec needs `{needed}` in mode {mode.name}.")
        if np.shape(loss)[1:] not in ((), (1,)):
            raise ConfigError(
                f"`loss` must be a scalar, [batch] or [batch, 1], but has shape {np.shape(loss)}. "
                "Reduce the other axes, and check that [batch] was not broadcast against "
                "[batch, 1]."
            )
        if not isinstance(metrics, Mapping | None):
            raise ConfigError(
                f"`metrics`, the fourth argument of `EstimatorSpec`, must be a dict, not "
                f"{metrics!r:.200}. Is that a `train_op`? {_TRAINING}"
            )
        metrics = {**(metrics or {}), **(eval_metric_ops or {})}
        vars(self).update(mode=mode, predictions=predictions, loss=loss, metrics=metrics, head=head)

    @property
    def eval_metric_ops(self) -> dict[str, Any]:
        return self.metrics

    def tree_flatten(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        return (self.predictions, self.loss, self.metrics), (self.mode, self.head)

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], children: tuple[Any, ...]) -> "EstimatorSpec":
        # JAX rebuilds pytrees around placeholders, which the checks would refuse.
        spec = object.__new__(cls)
        names = ("predictions", "loss", "metrics", "mode", "head")
        vars(spec).update(zip(names, (*children, *static), strict=True))
        return spec
