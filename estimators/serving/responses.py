"""The JSON that TensorFlow Serving answers with."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from estimators.export.outputs import Signature


def results(method: str, form: str, signature: Signature, found: Mapping[Any, Any]) -> Any:
    """Returns the answer to a request whose examples were under the key `form`."""
    outputs = {name: found[key].tolist() for name, key in signature.outputs.items()}
    if method == "classify":
        rows = zip(outputs["classes"], outputs["scores"], strict=True)
        return {"results": [list(zip(*row, strict=True)) for row in rows]}
    if method == "regress":
        return {"results": np.ravel(outputs["outputs"]).tolist()}
    key = "predictions" if form == "instances" else "outputs"
    if len(outputs) == 1:
        return {key: next(iter(outputs.values()))}
    if form == "inputs":
        return {key: outputs}
    rows = zip(*outputs.values(), strict=True)
    return {key: [dict(zip(outputs, row, strict=True)) for row in rows]}


def version_status(number: int, problem: str | None) -> dict[str, Any]:
    return {
        "version": str(number),
        "state": "END" if problem else "AVAILABLE",
        "status": {"error_code": "DATA_LOSS" if problem else "OK", "error_message": problem or ""},
    }


def metadata(
    name: str,
    number: int,
    signatures: Mapping[str, Signature],
    inputs: Mapping[str, tuple[str, tuple[int, ...]]],
    sample: Mapping[Any, np.ndarray],
) -> dict[str, Any]:
    """`inputs` has each feature's type and the shape of one example; `sample`, some predictions."""
    described = {
        own: {
            "inputs": {key: _tensor(key, *spec) for key, spec in inputs.items()},
            "outputs": {
                output: _tensor(output, sample[key].dtype.name, sample[key].shape[1:])
                for output, key in signature.outputs.items()
            },
            "method_name": signature.method_name,
        }
        for own, signature in signatures.items()
    }
    return {
        "model_spec": {"name": name, "signature_name": "", "version": str(number)},
        "metadata": {"signature_def": {"signature_def": described}},
    }


def _tensor(name: str, dtype: str, shape: tuple[int, ...]) -> dict[str, Any]:
    dtype = {"float32": "float", "float64": "double", "object": "string"}.get(dtype, dtype)
    dims = [{"size": str(size), "name": ""} for size in (-1, *shape)]
    return {
        "dtype": f"DT_{dtype.upper()}",
        "tensor_shape": {"dim": dims, "unknown_rank": False},
        "name": f"{name}:0",
    }
