"""Proves that a model's prediction for one example cannot depend on the others in its batch.

Only then may a batch be padded, cut up, or shared between a server's clients. The model is traced
with a symbolic batch size, so each array's shape shows which of its axes runs over the examples.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax

from estimators.encoding.batch import Batch, Layout
from estimators.encoding.packer import single_lookups
from estimators.heads import ModeKeys
from estimators.optimizers import jaxprs
from estimators.step.model import Model, Structure

Axes = list[int | None]


def treats_examples_independently(model: Model, structure: Structure, layout: Layout) -> bool:
    """Whether that can be proved, for sequences as long as those of `layout`."""

    def predict(variables: Any, batch: Batch) -> list[jax.Array]:
        spec, _ = model.apply(structure, variables, batch, ModeKeys.PREDICT, jax.random.key(0))
        return jax.tree.leaves(spec.predictions)

    try:
        program = jax.make_jaxpr(predict)(structure.shapes, _symbolic_batch(model, layout))
        return all(map(_keeps_examples_apart, _needed_equations(program.jaxpr)))
    except Exception:  # A `model_fn` that needs the batch size as a number can fail in any way.
        return False


def _symbolic_batch(model: Model, layout: Layout) -> Batch:
    """Returns a batch with no bags. Our layers pool those, which is known to be safe."""
    (size,) = jax.export.symbolic_shape("batch")
    blank, layout = model.blank_batch(), Layout(steps=layout.steps)

    def like(array: Any, *shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((size, *shape), array.dtype)

    sequences = tuple(
        (like(values, steps, *values.shape[2:]), like(lengths))
        for (values, lengths), steps in zip(blank.sequences, layout.steps, strict=True)
    )
    numbers = like(blank.numbers, blank.numbers.shape[1])
    singles = like(blank.singles, len(single_lookups(model.encoder, layout)))
    return Batch(layout, numbers, singles, None, {}, sequences, None, {}, {})


def _needed_equations(jaxpr: Any) -> Iterator[Any]:
    """Yields the equations that the results depend on, at every depth."""
    needed = set(map(id, jaxpr.outvars))
    for eqn in reversed(jaxpr.eqns):
        if needed.intersection(map(id, eqn.outvars)):
            needed.update(map(id, eqn.invars))
            yield eqn
            for body in jaxprs.bodies(eqn):
                yield from _needed_equations(getattr(body, "jaxpr", body))


def _keeps_examples_apart(eqn: Any) -> bool:
    name = eqn.primitive.name
    operands, results = ([_batch_axis(var) for var in own] for own in (eqn.invars, eqn.outvars))
    if name == "dim_as_value" or jax.export.is_symbolic_dim(eqn.params.get("length", 0)):
        return False  # It reads the batch size, or loops over the examples.
    if name in jaxprs.CALLS | {"cond", "scan", "while"}:
        return True  # Their bodies are checked.
    if all(axis is None for axis in (*operands, *results)):
        return True
    if None in results:
        return False  # It sums over the examples, or picks one.
    return name in _ALWAYS_SAFE or (name in _RULES and _RULES[name](eqn, operands, results[0]))


def _batch_axis(var: Any) -> int | None:
    """Returns the axis that runs over the examples. Raises if they are cut, merged or paired."""
    shape = getattr(var.aval, "shape", ())
    axes = [i for i, size in enumerate(shape) if jax.export.is_symbolic_dim(size)]
    if [str(shape[axis]) for axis in axes] not in ([], ["batch"]):
        raise ValueError(f"The shape {shape} has not one index for each example.")
    return axes[0] if axes else None


def _not_along(parameter: str) -> Callable[[Any, Axes, Any], bool]:
    def rule(eqn: Any, operands: Axes, result: int) -> bool:
        along = eqn.params[parameter]
        return result not in (along if isinstance(along, tuple) else [along])

    return rule


def _reshape(eqn: Any, operands: Axes, result: int) -> bool:
    before, after = eqn.invars[0].aval.shape[: operands[0]], eqn.outvars[0].aval.shape[:result]
    return eqn.params["dimensions"] is None and math.prod(before) == math.prod(after)


def _gather(eqn: Any, operands: Axes, result: int) -> bool:
    axes, source = eqn.params["dimension_numbers"], operands[0]
    return source is None or source not in (*axes.start_index_map, *axes.collapsed_slice_dims)


def _convolution(eqn: Any, operands: Axes, result: int) -> bool:
    return operands == [eqn.params["dimension_numbers"].lhs_spec[0], None]


# These cannot mix examples without changing the size of their axis, or losing or doubling it.
_ALWAYS_SAFE = jaxprs.ELEMENTWISE | {
    *("argmax", "argmin", "broadcast_in_dim", "concatenate", "dot_general", "dynamic_slice"),
    *("erfc", "lgamma", "reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_prod"),
    *("reduce_sum", "slice", "split", "squeeze", "stack", "transpose", "unstack"),
}
_RULES: dict[str, Callable[[Any, Axes, Any], bool]] = {
    **dict.fromkeys(("cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum"), _not_along("axis")),
    **dict.fromkeys(("iota", "sort"), _not_along("dimension")),
    "conv_general_dilated": _convolution,
    "gather": _gather,
    "pad": lambda eqn, operands, result: not any(eqn.params["padding_config"][result]),
    "reshape": _reshape,
    "rev": _not_along("dimensions"),
    "top_k": _not_along("axis"),
}
