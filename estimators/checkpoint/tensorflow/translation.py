"""Renames the arrays of a TensorFlow checkpoint to ours."""

import warnings
from collections.abc import Iterable, Mapping, Sequence

from estimators.checkpoint.arrays import LazyArray
from estimators.checkpoint.keys import slot_key, split_key
from estimators.checkpoint.tensorflow import slots
from estimators.checkpoint.tensorflow.bundle import ATTRIBUTE
from estimators.checkpoint.tensorflow.contrib import InputColumn, in_our_order
from estimators.checkpoint.tensorflow.tensors import Slice, Tensor, from_slices
from estimators.checkpoint.tensorflow.variables import our_name
from estimators.errors import CheckpointError


def translate(
    arrays: Mapping[str, LazyArray], input_widths: Sequence[InputColumn] = ()
) -> Mapping[str, LazyArray]:
    """Returns TensorFlow's variables and slots under our names. Other names pass through.

    Args:
        arrays: By TensorFlow's names.
        input_widths: Our dense inputs, in our order. Without them, the first kernel of
            `tf.contrib.learn` can be listed but not read.

    >>> import numpy as np
    >>> bias = "linear/linear_model/bias_weights"
    >>> list(translate({bias: np.zeros(1), f"{bias}/Adagrad": np.ones(1)}))
    ['linear/bias', '.slots/sum_of_squares/linear/bias']
    """
    arrays = {ATTRIBUTE.sub("", name): array for name, array in arrays.items()}
    partitions: dict[slots.TensorFlowSlot, list[str]] = {}
    plain: list[str] = []
    for name in arrays:
        slot = None if split_key(name)[1] else slots.parse_slot(name, arrays)
        (partitions.setdefault(slot, []) if slot else plain).append(name)
    renamed = _rename([*plain, *(slot.variable for slot in partitions)])
    has_hidden = any(name.startswith("dnn/hiddenlayer_") for name in renamed)
    first = "dnn/hiddenlayer_0/weights" if has_hidden else "dnn/logits/weights"

    def ordered(variable: str, array: LazyArray) -> LazyArray:
        return in_our_order(variable, array, input_widths) if variable == first else array

    result = {renamed[name]: ordered(name, arrays[name]) for name in plain}
    for slot, names in partitions.items():
        key = slot_key(renamed[slot.variable], slots.our_slot_name(slot, partitions))
        result[key] = ordered(slot.variable, _joined(names, arrays))
    return result


def _rename(names: Iterable[str]) -> dict[str, str]:
    """Maps each name to ours. Of two that would get the same, the later keeps its own."""
    names = sorted(set(names))
    renamed, used = {}, set(names)
    for name in names:
        shared = slots.shared_slot(name)
        ours = slot_key(None, shared) if shared else our_name(name)
        if ours != name and ours in used:
            if not shared:
                warnings.warn(
                    f"{name!r} keeps its name, since another array is {ours!r} already.",
                    stacklevel=3,
                )
            ours = name
        renamed[name] = ours
        used.add(ours)
    return renamed


def _joined(names: list[str], arrays: Mapping[str, LazyArray]) -> LazyArray:
    """Returns one slot from those of a variable's partitions, each of which has its own rows."""
    first = arrays[names[0]]
    if len(names) == 1:
        return first
    slices: list[Slice] = []
    for name in names:
        part = arrays[name]
        if not isinstance(part, Tensor) or part.shape != first.shape or part.dtype != first.dtype:
            raise CheckpointError(f"{names} all name one slot. Give it once, whole.")
        slices.extend(part.slices)
    return from_slices(names[0], first.shape, first.dtype, slices)
