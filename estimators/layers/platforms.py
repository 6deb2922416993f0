"""Chooses between a CPU kernel and plain JAX when a function is lowered for its platform."""

import functools
import importlib
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

_logger = logging.getLogger(__name__)
KERNELS = {
    "gather": ("cpu_kernels", 0),
    "scatter": ("cpu_kernels", 1),
    "combine": ("cpu_kernels", 2),
    "combine_transposed": ("cpu_kernels", 3),
    "product": ("product_kernels", 0),
    "product_transposed": ("product_kernels", 1),
}
"""Each kernel's module, and the last operand by which that module's handler knows it."""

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
def _register(module: str) -> bool:
    """Compiles or loads a module's kernels, and hands them to XLA."""
    handler = importlib.import_module(f"estimators.layers.{module}").handler
    try:
        capsule = jax.ffi.pycapsule(handler.ctypes)
        jax.ffi.register_ffi_target(f"estimators_{module}", capsule, platform="cpu")
    except jax.errors.JaxRuntimeError as error:
        _logger.warning("This JAX does not take our CPU kernels, so steps are slower: %s", error)
        return False
    return True


def _plain(*operands: Any, plain: Callable[..., Any], **_: Any) -> list[Any]:
    return list(plain(*operands))


def _kernel(*operands: Any, kernel: str, shapes: Any, aliases: Any, **_: Any) -> Any:
    module, kind = KERNELS[kernel]
    call = jax.ffi.ffi_call(f"estimators_{module}", shapes, input_output_aliases=dict(aliases))
    return call(*operands, np.array([kind], np.int32))


def _lower_for_cpu(context: Any, *operands: Any, **parameters: Any) -> Any:
    module = context.module_context
    fits = (
        os.environ.get("ESTIMATORS_KERNELS") != "0"
        and getattr(module.axis_context, "num_devices", None) == 1
        and not module.lowering_parameters.for_export
        and all(value.dtype.itemsize == 4 for value in (*context.avals_in, *context.avals_out))
    )
    function = _kernel if fits and _register(KERNELS[parameters["kernel"]][0]) else _plain
    return mlir.lower_fun(function)(context, *operands, **parameters)


def _batch(operands: Any, axes: Any, **parameters: Any) -> tuple[Any, list[int]]:
    results = jax.vmap(functools.partial(_plain, **parameters), tuple(axes))(*operands)
    return results, [0] * len(results)


_either.def_impl(_plain)
_either.def_abstract_eval(lambda *_, shapes, **__: shapes)
mlir.register_lowering(_either, mlir.lower_fun(_plain))
mlir.register_lowering(_either, _lower_for_cpu, platform="cpu")
batching.primitive_batchers[_either] = _batch
