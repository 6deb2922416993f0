"""Finds the axes of a model's variables that run along an input layer, such as a kernel's rows.

It reads no names, so it serves any `model_fn`. The model is traced, and each axis of each array is
followed back to the input layers and the variables that it comes from. Where a product or a sum
lines up a variable's axis with an input layer, that axis has a place for each input.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.ad_checkpoint import checkpoint_name

from estimators.encoding.batch import Batch
from estimators.encoding.column import Column
from estimators.optimizers import jaxprs
from estimators.step.model import Model, Structure


class Segment(NamedTuple):
    """A stretch of an axis. `layer` is its place in `Structure.input_layers`, if it is one."""

    width: int
    layer: int | None = None


class InputAxis(NamedTuple):
    """A variable's axis that runs along inputs. It is `summed` if a product adds up along it."""

    segments: tuple[Segment, ...]
    summed: bool


class _Origin(NamedTuple):
    """The inputs that an axis of an array runs along, and the variables' axes that it does."""

    segments: tuple[Segment, ...] = ()
    variables: frozenset[tuple[str, int]] = frozenset()


_Origins = Mapping[tuple[int, int], _Origin]
"""By the number of elements before an axis and its length. A reshape changes neither."""


def input_axes(
    model: Model, structure: Structure, batch: Batch
) -> dict[tuple[str, int], InputAxis]:
    """Returns the axes that run along an input layer, by the variable's name and their number."""
    layers: dict[str, Segment] = {}

    def mark(columns: Sequence[Column], x: jax.Array) -> jax.Array:
        name = f"input layer {len(layers)}"
        layers[name] = Segment(x.shape[-1], len(layers))
        return checkpoint_name(x, name)

    def run(variables: Any, batch: Batch) -> None:
        model.apply(structure, variables, batch, structure.mode, jax.random.key(0), mark)

    program = jax.make_jaxpr(run)(structure.shapes, batch)
    variables = [
        _by_span(like.shape, [_Origin((), frozenset([(name, i)])) for i in range(like.ndim)])
        for name, like in sorted(structure.shapes.items())
    ]
    follower = _Follower(layers)
    inputs = [*variables, *[{}] * len(jax.tree.leaves(batch))]
    jaxprs.interpret(program, inputs, lambda _: {}, follower.apply)
    return {key: axis for key, axis in follower.found.items() if key[0] not in structure.spaces}


class _Follower:
    """Carries the origins of axes through a program, one equation at a time."""

    def __init__(self, layers: Mapping[str, Segment]) -> None:
        self._layers = layers
        self.found: dict[tuple[str, int], InputAxis] = {}

    def apply(self, eqn: Any, inputs: list[_Origins]) -> list[_Origins]:
        if eqn.primitive.name in ("reshape", "squeeze"):
            return inputs[:1]
        operands = [
            [origins.get(span, _Origin()) for span in _spans(_shape(var))]
            for var, origins in zip(eqn.invars, inputs, strict=True)
        ]
        axes = self._result_axes(eqn, operands)
        return [_by_span(_shape(var), axes) for var in eqn.outvars]

    def _result_axes(self, eqn: Any, operands: list[list[_Origin]]) -> list[_Origin]:
        """Returns the origin of each axis of the result; nothing if the operation is unknown."""
        name, params = eqn.primitive.name, eqn.params
        if name == "name" and params["name"] in self._layers:
            return [*[_Origin()] * (len(operands[0]) - 1), _Origin((self._layers[params["name"]],))]
        if name == "dot_general":
            return self._product(*operands, *params["dimension_numbers"])
        if name == "transpose":
            return [operands[0][axis] for axis in params["permutation"]]
        if name.startswith("reduce_") and "axes" in params:
            return [own for axis, own in enumerate(operands[0]) if axis not in params["axes"]]
        if name == "concatenate":
            return _concatenated(eqn, operands)
        if name == "broadcast_in_dim":
            return self._side_by_side(eqn, operands[:1], params["broadcast_dimensions"])
        if name in jaxprs.ELEMENTWISE or name == "name":
            return self._side_by_side(eqn, operands, range(len(_shape(eqn.outvars[0]))))
        return []

    def _side_by_side(
        self, eqn: Any, operands: list[list[_Origin]], places: Sequence[int]
    ) -> list[_Origin]:
        """Lines up the operands' axes, which go to `places`. One that is broadcast drops out."""
        shape = _shape(eqn.outvars[0])
        lined_up: list[list[_Origin]] = [[] for _ in shape]
        for var, origins in zip(eqn.invars, operands, strict=False):
            for place, size, origin in zip(places, _shape(var), origins, strict=False):
                if size == shape[place]:
                    lined_up[place].append(origin)
        return [self._line_up(origins) for origins in lined_up]

    def _product(
        self, left: list[_Origin], right: list[_Origin], summed: Any, batched: Any
    ) -> list[_Origin]:
        for i, j in zip(*summed, strict=True):
            self._line_up([left[i], right[j]], summed=True)
        result = [self._line_up([left[i], right[j]]) for i, j in zip(*batched, strict=True)]
        for origins, *taken in zip((left, right), summed, batched, strict=True):
            result += [own for i, own in enumerate(origins) if i not in (*taken[0], *taken[1])]
        return result

    def _line_up(self, origins: Sequence[_Origin], *, summed: bool = False) -> _Origin:
        segments = next((origin.segments for origin in origins if origin.segments), ())
        variables = frozenset().union(*(origin.variables for origin in origins))
        if not segments:
            return _Origin((), variables)
        for key in variables:
            self.found.setdefault(key, InputAxis(segments, summed))
        return _Origin(segments)


def _concatenated(eqn: Any, operands: list[list[_Origin]]) -> list[_Origin]:
    axis = eqn.params["dimension"]
    if not any(origins[axis].segments for origins in operands):
        return []
    segments: tuple[Segment, ...] = ()
    for var, origins in zip(eqn.invars, operands, strict=True):
        segments += origins[axis].segments or (Segment(_shape(var)[axis]),)
    return [*[_Origin()] * axis, _Origin(segments)]


def _shape(var: Any) -> tuple[int, ...]:
    return getattr(var.aval, "shape", ())


def _spans(shape: tuple[int, ...]) -> list[tuple[int, int]]:
    return [(math.prod(shape[:axis]), size) for axis, size in enumerate(shape)]


def _by_span(shape: tuple[int, ...], axes: Sequence[_Origin]) -> _Origins:
    return dict(zip(_spans(shape), axes, strict=False))
