"""Chooses between a CPU kernel and plain JAX when a function is lowered for its platform."""

import functools
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

_logger = logging.getLogger(__name__)

KERNELS = ("gather", "scatter", "combine", "combine_transposed", "product", "product_transposed")
"""The last operand tells a handler in `handlers` which to run, by its place here."""

_either = Primitive("kernel_or_plain")
_either.multiple_results = True


def kernel_or_plain(
    kernel: str,
    plain: Callable[..., Sequence[Any]],
    operands: Sequence[Any],
    results: Sequence[jax.ShapeDtypeStruct],
    aliases: Mapping[int, int] | None = None,
) -> list[jax.Array]:
    """Returns `plain(*operands)`, computed by one of `KERNELS` where that can run.

    That is on one CPU device, outside `jax.export`, unless `ESTIMATORS_KERNELS=0`. The result
    cannot be differentiated. `aliases` maps operands to the results that overwrite them.
    """
    shapes = tuple(jax.core.ShapedArray(result.shape, result.dtype) for result in results)
    pairs = tuple((aliases or {}).items())
    return _either.bind(*operands, kernel=kernel, plain=plain, shapes=shapes, aliases=pairs)


@functools.cache
def _register(kernel: str) -> bool:
    """Compiles or loads a kernel, and hands it to XLA."""
    from estimators.tables.cpu.handlers import handler_for

    handler, _ = handler_for(kernel.startswith("product"))
    try:
        capsule = jax.ffi.pycapsule(handler.ctypes)
        jax.ffi.register_ffi_target(f"estimators_{kernel}", capsule, platform="cpu")
    except jax.errors.JaxRuntimeError as error:
        _logger.warning("This JAX does not take our CPU kernels, so steps are slower: %s", error)
        return False
    return True


def _plain(*operands: Any, plain: Callable[..., Any], **_: Any) -> list[Any]:
    return list(plain(*operands))


def _kernel(*operands: Any, kernel: str, shapes: Any, aliases: Any, **_: Any) -> Any:
    call = jax.ffi.ffi_call(f"estimators_{kernel}", shapes, input_output_aliases=dict(aliases))
    return call(*operands, np.array([KERNELS.index(kernel)], np.int32))


def _lower_for_cpu(context: Any, *operands: Any, **parameters: Any) -> Any:
    module = context.module_context
    fits = (
        os.environ.get("ESTIMATORS_KERNELS") != "0"
        and getattr(module.axis_context, "num_devices", None) == 1
        and not module.lowering_parameters.for_export
        and all(value.dtype.itemsize == 4 for value in (*context.avals_in, *context.avals_out))
    )
    function = _kernel if fits and _register(parameters["kernel"]) else _plain
    return mlir.lower_fun(function)(context, *operands, **parameters)


def _batch(operands: Any, axes: Any, **parameters: Any) -> tuple[Any, list[int]]:
    results = jax.vmap(functools.partial(_plain, **parameters), tuple(axes))(*operands)
    return results, [0] * len(results)


_either.def_impl(_plain)
_either.def_abstract_eval(lambda *_, shapes, **__: shapes)
mlir.register_lowering(_either, mlir.lower_fun(_plain))
mlir.register_lowering(_either, _lower_for_cpu, platform="cpu")
batching.primitive_batchers[_either] = _batch
