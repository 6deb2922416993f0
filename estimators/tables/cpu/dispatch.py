"""Chooses between a CPU kernel and plain JAX, when a function is lowered for its platform.

The kernels rest on private interfaces of JAX, XLA and Numba. All of them are first used from this
module, which warns and goes on in plain JAX if one has changed.
"""

import functools
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from estimators.jax_internals import warn_of_change
from estimators.tables.cpu.constants import KERNELS

_SLOWER = "steps on a CPU run in plain JAX, which is slower"
_warn_once = functools.cache(warn_of_change)


def kernel_or_plain(
    kernel: str,
    plain: Callable[..., Sequence[Any]],
    operands: Sequence[Any],
    results: Sequence[jax.ShapeDtypeStruct],
    aliases: Mapping[int, int] | None = None,
) -> list[jax.Array]:
    """Returns `plain(*operands)`, computed by one of `KERNELS` where that can run.

    That is on one CPU device, outside `jax.export`, unless `ESTIMATORS_KERNELS=0`. Derivatives
    and `vmap` go through `plain`. `aliases` maps operands to the results that overwrite them.
    """
    if (primitive := _primitive()) is None:
        return list(plain(*operands))
    pairs = tuple((aliases or {}).items())
    shapes = tuple((result.shape, result.dtype) for result in results)
    return primitive.bind(*operands, kernel=kernel, plain=plain, shapes=shapes, aliases=pairs)


@functools.cache
def _primitive() -> Any:
    try:
        # A new thread is outside the caller's trace and mesh, which must not affect the trial.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(_define_primitive).result()
    except Exception as error:
        warn_of_change("JAX", f"{_SLOWER} ({error!r})")
        return None


def _define_primitive() -> Any:
    """Returns the primitive that stands for any kernel, once each of its rules has been tried."""
    from jax.core import ShapedArray
    from jax.extend.core import Primitive
    from jax.interpreters import ad, batching, mlir

    def lower_for_cpu(context: Any, *operands: Any, **params: Any) -> Any:
        module = context.module_context
        can_run = (
            not module.lowering_parameters.for_export
            and getattr(module.axis_context, "num_devices", None) == 1
            and all(value.dtype.itemsize == 4 for value in (*context.avals_in, *context.avals_out))
            and os.environ.get("ESTIMATORS_KERNELS") != "0"
            and sys.platform != "win32"  # The kernels call `sched_yield`.
        )
        function = _kernel if can_run and _register(params["kernel"]) else _plain
        return mlir.lower_fun(function)(context, *operands, **params)

    def batch(operands: Any, axes: Any, **params: Any) -> tuple[Any, list[int]]:
        results = jax.vmap(functools.partial(_plain, **params), tuple(axes))(*operands)
        return results, [0] * len(results)

    def jvp(operands: Any, tangents: Any, **params: Any) -> Any:
        tangents = [ad.instantiate_zeros(tangent) for tangent in tangents]
        return jax.jvp(functools.partial(_plain, **params), list(operands), tangents)

    primitive = Primitive("kernel_or_plain")
    primitive.multiple_results = True
    primitive.def_impl(_plain)
    primitive.def_abstract_eval(lambda *_, shapes, **__: [ShapedArray(*like) for like in shapes])
    mlir.register_lowering(primitive, mlir.lower_fun(_plain))
    mlir.register_lowering(primitive, lower_for_cpu, platform="cpu")
    batching.primitive_batchers[primitive] = batch
    ad.primitive_jvps[primitive] = jvp

    def trial(x: jax.Array) -> Any:
        shapes = (((), x.dtype),)
        bind = functools.partial(primitive.bind, kernel="", plain=lambda x: [x], shapes=shapes)
        return bind(x), jax.jvp(bind, [x], [x]), jax.vmap(bind)(x[None])

    # No kernel takes float16, so the trial compiles none.
    jax.jit(trial).trace(np.float16(0)).lower(lowering_platforms=("cpu",))
    return primitive


@functools.cache
def _register(kernel: str) -> bool:
    """Compiles a kernel or loads it from the cache, and says whether XLA has taken it."""
    try:
        from estimators.tables.cpu.kernels import handler_for

        handler, _ = handler_for(kernel.startswith("product"))
        capsule = jax.ffi.pycapsule(handler.ctypes)
        jax.ffi.register_ffi_target(f"estimators_{kernel}", capsule, platform="cpu")
    except Exception as error:
        _warn_once("Numba or JAX", f"{_SLOWER} ({type(error).__name__}: {str(error)[:200]})")
        return False
    return True


def _plain(*operands: Any, plain: Callable[..., Any], **_: Any) -> list[Any]:
    return list(plain(*operands))


def _kernel(*operands: Any, kernel: str, shapes: Any, aliases: Any, **_: Any) -> Any:
    results = [jax.ShapeDtypeStruct(*like) for like in shapes]
    call = jax.ffi.ffi_call(f"estimators_{kernel}", results, input_output_aliases=dict(aliases))
    return call(*operands, np.array([KERNELS.index(kernel)], np.int32))
