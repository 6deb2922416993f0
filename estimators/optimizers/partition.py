"""An optimizer for each variable, chosen by name."""

from collections.abc import Hashable, Mapping
from typing import Any

import optax

from estimators.optimizers import trees
from estimators.optimizers.checks import as_transformation

DEFAULT = "*"
"""The label of the variables that no other pattern claims."""


def per_variable(
    default: optax.GradientTransformation, optimizers: Mapping[str, optax.GradientTransformation]
) -> optax.GradientTransformationExtraArgs:
    """Gives some variables an optimizer of their own, and the rest `default`.

    Args:
        default: The optimizer of every variable that no key matches.
        optimizers: By a variable's name, or by a prefix followed by `*`. A name wins over a
            prefix, and a longer prefix over a shorter one. A key that matches nothing is an error.

    Example:
        >>> tx = per_variable(optax.sgd(0.5), {"linear/*": optax.sgd(2.0)})
        >>> ones = {"dnn/kernel": 1.0, "linear/city": 1.0}
        >>> updates, _ = tx.update(ones, tx.init(ones))
        >>> float(updates["dnn/kernel"]), float(updates["linear/city"])
        (-0.5, -2.0)
    """
    chosen = {DEFAULT: default, **optimizers}

    def label(name: str, _: Any) -> str | None:
        return trees.best_match(chosen, name)

    parts: dict[Hashable, Any] = {key: as_transformation(tx) for key, tx in chosen.items()}
    partition = optax.partition(parts, lambda params: trees.map_named(label, params))

    def init(params: Any) -> optax.OptState:
        trees.check_names("Optimizers by variable", chosen, params, patterns=True)
        return partition.init(params)

    return optax.GradientTransformationExtraArgs(init, partition.update)
