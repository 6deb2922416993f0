"""Puts an exported JAX graph into a TensorFlow graph."""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
import tensorflow as tf
from jaxlib.mlir.dialects import stablehlo
from tensorflow.compiler.tf2xla.python import xla

from estimators.jax_internals import thread_local_option

# TensorFlow 2.14 reads the first version. A graph with a newer operation needs the second.
_STABLEHLO_VERSIONS = ("0.14.0", "1.0.0")


def for_tensorflow() -> contextlib.AbstractContextManager[None]:
    """Has graphs exported in the oldest calling convention, which most servers know."""
    oldest = jax.export.minimum_supported_calling_convention_version
    return thread_local_option("jax_export_calling_convention_version", oldest)


def call(graph: jax.export.Exported, operands: Sequence[Any]) -> list[tf.Tensor]:
    """Returns the graph's flat results for its flat operands."""
    shapes = [[n if isinstance(n, int) else None for n in out.shape] for out in graph.out_avals]
    version = graph.calling_convention_version
    # Up to 2.15, TensorFlow stops at convention 8. 9 differs only in how effects are passed.
    if version == 9 and not graph.ordered_effects:
        version = 8
    results = xla.call_module(
        [operands[i] for i in graph.module_kept_var_idx],
        version=version,
        module=_oldest_form(graph),
        Tout=[tf.as_dtype(out.dtype) for out in graph.out_avals],
        Sout=shapes,
        platforms=[platform.upper() for platform in graph.platforms],
    )
    return list(results)


def _oldest_form(graph: jax.export.Exported) -> bytes:
    """JAX's own StableHLO version is only four weeks old, and most servers are older than that."""
    for version in _STABLEHLO_VERSIONS:
        with contextlib.suppress(ValueError):
            return stablehlo.serialize_portable_artifact_str(graph.mlir_module(), version)
    return graph.mlir_module_serialized
