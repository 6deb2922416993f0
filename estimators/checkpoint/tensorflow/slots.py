"""Finds the optimizer's state among the names of a TensorFlow checkpoint."""

import re
from collections.abc import Container
from typing import NamedTuple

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
    "Momentum": "momentum",
    "RMSProp": "rms",
    "RMSProp_1": "momentum",
    "RMSProp_2": "momentum",
}
_OURS = {
    "accumulator": "sum_of_squares",
    "linear": "linear",
    "m": "mu",
    "mg": "mu",
    "momentum": "trace",
    "rms": "nu",
    "v": "nu",
    "vhat": "nu_max",
}
_SHARED = {
    "iter": "count",
    "_iterations": "count",
    "current_loss_scale": "LossScale/scale",
    "good_steps": "LossScale/finite_steps",
}
_SETTING = re.compile(
    r"training(_\d+)?/[^/]+/[^/]+|(.*/)?(learning_rate|beta[12]_power(_\d+)?)|save_counter"
    r"|optimizer/(beta|beta_[12]|decay|momentum|rho|_learning_rate|learning_rate_power"
    r"|l[12]_regularization_strength)"
)


class TensorFlowSlot(NamedTuple):
    """A slot, in TensorFlow's terms."""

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


def parse_slot(name: str, names: Container[str]) -> TensorFlowSlot | None:
    """Returns the slot that `name` is, among the `names` of its checkpoint, or `None`."""
    if match := _OBJECT.fullmatch(name) or _KERAS.fullmatch(name):
        known = match["slot"] in _OURS
        return (
            TensorFlowSlot(match["variable"], match["optimizer"], match["slot"]) if known else None
        )
    *scopes, leaf = name.split("/")
    if leaf not in _VERSION_1:
        return None
    # Up to two scopes may come before the variable's name, and part of another after it.
    spans = ((start, stop) for start in (0, 1, 2) for stop in range(len(scopes), start, -1))
    owners = ("/".join(scopes[start:stop]) for start, stop in spans)
    variable = next((owner for owner in owners if owner in names), None)
    if variable is None:
        return None
    slot = _VERSION_1[leaf]
    if leaf == "RMSProp_1" and name.removesuffix("1") + "2" in names:
        slot = "mg"
    return TensorFlowSlot(variable, "", slot)


def our_slot_name(slot: TensorFlowSlot, slots: Container[TensorFlowSlot]) -> str:
    """Returns our name for a slot. FTRL's accumulator, unlike Adagrad's, comes with `linear`."""
    if slot.name == "accumulator" and slot._replace(name="linear") in slots:
        return "accumulator"
    return _OURS[slot.name]
