"""The base class of the ready-made estimators, and the checks that they share."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from estimators import models
from estimators.encoding.encoder import check_columns, check_distinct_names
from estimators.errors import ConfigError, refusal
from estimators.estimator import Estimator, Path
from estimators.feature_column import Column
from estimators.heads import BinaryClassHead, Head, MultiClassHead, RegressionHead
from estimators.step.run_config import RunConfig

_ESTIMATOR_ARGUMENTS = ("head", "model_dir", "optimizer", "config", "warm_start_from")
_HEAD_ARGUMENTS = (
    *("n_classes", "label_vocabulary", "label_dimension", "label_normalizer"),
    *("weight_column", "loss_reduction"),
)


class CannedEstimator(Estimator):
    """An `Estimator` whose class has its `model_fn`, as a static method.

    Args:
        head: Becomes `params["head"]`.
        params: The other settings of the `model_fn`. Lists of columns among them are declared.
        metrics: Further metrics for the head to report, as its own `metrics` takes them.
        **options: Other arguments of `Estimator`.
    """

    model_fn: Callable[..., Any]

    def __init__(
        self,
        head: Head,
        params: Mapping[str, Any],
        model_dir: Path | None = None,
        optimizer: Any = None,
        config: RunConfig | None = None,
        *,
        metrics: Sequence[str | Callable[..., Any]] | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(head, Head):
            raise refusal("head", "one such as `BinaryClassHead()`", head)
        if metrics is not None:
            if vars(head).get("metrics", ()) is not None:
                raise ConfigError(
                    f"This {type(head).__name__} has `metrics` already, or takes none. List them "
                    "all in the head, or in each part of a MultiHead.",
                    argument="metrics",
                )
            head = dataclasses.replace(head, metrics=metrics)  # type: ignore[type-var]
        lists = [value for value in params.values() if isinstance(value, list | tuple)]
        super().__init__(
            type(self).model_fn,
            feature_columns=[item for own in lists for item in own if isinstance(item, Column)],
            params={"head": head, **params},
            optimizer=optimizer,
            model_dir=model_dir,
            config=config,
            **options,
        )


def with_head(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Turns the `locals()` of a `...Classifier` or `...Regressor` into its base class's arguments.

    Those that describe the labels become one `head`, and the others are passed on as they are.
    """
    rest = _named(arguments)
    labels = {name: rest.pop(name) for name in _HEAD_ARGUMENTS if name in rest}
    head: Head
    if "n_classes" not in labels:
        head = RegressionHead(**labels)
    elif (n_classes := labels.pop("n_classes")) == 2:
        head = BinaryClassHead(**labels)
    else:
        head = MultiClassHead(n_classes, **labels)
    return dict(head=head, **rest, **arguments["options"])


def checked_columns(columns: Iterable[Column], argument: str = "feature_columns") -> list[Column]:
    listed = check_columns(columns, argument)
    if not listed:
        raise ConfigError(
            f"`{argument}` is empty. Give the model at least one column.", argument=argument
        )
    check_distinct_names(listed)
    return list(listed)


def with_params(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Turns the `locals()` of an estimator with a network into `CannedEstimator`'s arguments.

    Those that are not for `Estimator` become the `params`, and the network's are checked.
    """
    params = _named(arguments)
    own = {name: params.pop(name) for name in _ESTIMATOR_ARGUMENTS if name in params}
    return dict(params=checked_network(params), **own, **arguments["options"])


def checked_network(params: Mapping[str, Any]) -> dict[str, Any]:
    sizes = {k: models.check_units(k, v) for k, v in params.items() if k.endswith("_units")}
    activation = params["activation_fn"]
    batch_norm = {"batch_norm": bool(params["batch_norm"])} if "batch_norm" in params else {}
    return {
        **params,
        **sizes,
        "activation_fn": None if activation is None else models.activation(activation),
        "dropout": models.check_dropout(params["dropout"]),
        **batch_norm,
    }


def _named(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in arguments.items() if k not in ("self", "__class__", "options")}
