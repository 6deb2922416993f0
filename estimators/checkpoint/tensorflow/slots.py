"""Finds the optimizer's state among the names of a TensorFlow checkpoint."""

import re
from collections.abc import Container, Mapping
from typing import NamedTuple

import numpy as np

from estimators.checkpoint.arrays import LazyArray
from estimators.checkpoint.views import mapped

_KERAS = re.compile(r"(?P<optimizer>training(?:_\d+)?/[^/]+)/(?P<variable>.+)/(?P<slot>[^/]+)")
_OBJECT = re.compile(r"(?P<variable>.+)/\.OPTIMIZER_SLOT/(?P<optimizer>.+)/(?P<slot>[^/]+)")

# Version 1 names a slot after its optimizer, and numbers the second. These are Keras's names.
_VERSION_1 = {
    "Adagrad": "accumulator",
    "ProximalAdagrad": "accumulator",
    "Adam": "m",
    "Adam_1": "v",
    "Ftrl": "accumulator",
    "Ftrl_1": "linear",
    "Momentum": "trace",
    "RMSProp": "rms",
    "RMSProp_1": "momentum",
    "RMSProp_2": "momentum",
}
_OURS = {"m": "mu", "v": "nu", "rms": "nu", "mg": "mu", "linear": "linear", "trace": "trace"}
_SHARED = {
    "iter": "count",
    "_iterations": "count",
    "current_loss_scale": "loss_scale",
    "good_steps": "good_steps",
}
_SETTING = re.compile(
    r"training(_\d+)?/[^/]+/[^/]+|(.*/)?(learning_rate|beta[12]_power(_\d+)?)|save_counter"
    r"|optimizer/(beta|beta_[12]|decay|momentum|rho|_learning_rate|learning_rate_power"
    r"|l[12]_regularization_strength)"
)


class Slot(NamedTuple):
    """A slot, in TensorFlow's terms. `optimizer` is the scope of its settings, if it has one."""

    variable: str
    optimizer: str
    name: str


def is_setting(name: str) -> bool:
    """Whether this is an optimizer's setting, which we take from the config and never store."""
    return bool(_SETTING.fullmatch(name))


def shared_slot(name: str) -> str | None:
    """Returns our name for a counter or a loss scale, or `None` if this is neither."""
    scope, _, leaf = name.rpartition("/")
    owned = re.match(r"training(_\d+)?/|(.*/)?\w*optimizer\w*(/|$)", scope)
    return _SHARED.get(leaf) if owned or leaf == "current_loss_scale" else None


def parse_slot(name: str, names: Container[str]) -> Slot | None:
    """Returns the slot that `name` is, among the `names` of its checkpoint, or `None`."""
    if match := _OBJECT.fullmatch(name) or _KERAS.fullmatch(name):
        known = match["slot"] in (*_OURS, "accumulator", "momentum")
        return Slot(match["variable"], match["optimizer"], match["slot"]) if known else None
    *scopes, leaf = name.split("/")
    if leaf not in _VERSION_1:
        return None
    # Any scope may come before the variable's name, and a clipped piece of one after it.
    spans = ((start, stop) for start in (0, 1, 2) for stop in range(len(scopes), start, -1))
    owners = ("/".join(scopes[start:stop]) for start, stop in spans)
    variable = next((owner for owner in owners if owner in names), None)
    if variable is None:
        return None
    slot = _VERSION_1[leaf]
    if leaf == "RMSProp_1" and name.removesuffix("1") + "2" in names:
        slot = "mg"
    return Slot(variable, "", slot)


def convert(
    slot: Slot, array: LazyArray, slots: Container[Slot], arrays: Mapping[str, LazyArray]
) -> tuple[str, LazyArray] | None:
    """Returns a slot's name and value in optax's terms. Its fellows show whose it is."""
    if slot.name == "accumulator":
        is_ftrl = slot._replace(name="linear") in slots
        return "accumulator" if is_ftrl else "sum_of_squares", array
    if slot.name != "momentum":
        return _OURS[slot.name], array
    if slot._replace(name="rms") in slots:
        # TensorFlow subtracts RMSProp's momentum from the variable, and optax adds it.
        return "trace", mapped(array, np.negative, array.dtype)
    # Keras's SGD keeps a velocity, and optax a sum of gradients.
    rate = arrays.get(f"{slot.optimizer}/learning_rate")
    if rate is None or rate.shape or not rate[...]:
        return None
    return "trace", mapped(array, lambda velocity: velocity / -rate[...], array.dtype)
