"""The JSON of TensorFlow Serving's REST API: how requests are read and answers are written."""

import base64
import json
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from estimators.errors import DataError, nearest
from estimators.export.outputs import Signature

_MOST_VALUES = 1 << 24
_SCALARS = frozenset({str, int, float, bool})
_JSON_NAMES = {dict: "an object", list: "a list", str: "a string", type(None): "null"}


class Column(NamedTuple):
    """One feature's values, end to end, and how many of them each example has."""

    values: list[Any]
    lengths: list[int]


class Request(NamedTuple):
    """A parsed body. `form` is the key that held the examples; `unknown`, the fields left over."""

    form: str
    signature: str
    size: int
    columns: dict[str, Column]
    unknown: Collection[str] = ()


def parse(body: bytes, method: str, required: Mapping[str, bool]) -> Request:
    """Reads the features that `required` has, and lists any others as unknown.

    >>> parse(b'{"instances": [[1, 2], null]}', "predict", {"x": True}).columns
    {'x': Column(values=[1, 2], lengths=[2, 0])}
    """
    try:
        given = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise DataError(f"The body is not JSON: {error}.") from None
    _expect(given, dict, "The body")
    signature = _expect(given.get("signature_name", ""), str, "'signature_name'")
    forms = ("instances", "inputs") if method == "predict" else ("examples",)
    present = [form for form in forms if form in given]
    if len(present) != 1:
        wanted = "either 'instances' or 'inputs'" if method == "predict" else "'examples'"
        raise DataError(f"A {method} request needs {wanted}, but has {list(given)!r:.200}.")
    form = present[0]
    size, cells = _READERS[form](given, required)
    if not size:
        raise DataError(f"{form!r} holds no examples.")
    columns = {key: _column(cells.get(key) or [None] * size, key, form) for key in required}
    examples = given[form] if isinstance(given[form], list) else [given[form]]
    named = filter(_is_named, [*examples, given.get("context")])
    return Request(form, signature, size, columns, set().union(*named).difference(required))


def _instances(given: Any, required: Mapping[str, bool]) -> tuple[int, dict[str, list[Any]]]:
    instances = _expect(given["instances"], list, "'instances'")
    if len(required) == 1 and not any(map(_is_named, instances)):
        return len(instances), dict.fromkeys(required, instances)
    for i, instance in enumerate(instances):
        _require(_expect(instance, dict, f"instances[{i}]"), required, f"instances[{i}]")
    return len(instances), {key: [row.get(key) for row in instances] for key in required}


def _inputs(given: Any, required: Mapping[str, bool]) -> tuple[int, dict[str, list[Any]]]:
    inputs = given["inputs"]
    if len(required) == 1 and not _is_named(inputs):
        inputs = dict.fromkeys(required, inputs)
    _require(_expect(inputs, dict, "'inputs'"), required, "'inputs'")
    used = [key for key in inputs if key in required] or list(inputs)[:1]
    sizes = {key: len(_expect(inputs[key], list, f"inputs[{key!r}]")) for key in used}
    for key, size in sizes.items():
        if size != sizes[used[0]]:
            raise DataError(
                f"Each of 'inputs' needs an entry for every example, but {used[0]!r} has "
                f"{sizes[used[0]]} and {key!r} has {size}."
            )
    return max(sizes.values(), default=0), inputs


def _examples(given: Any, required: Mapping[str, bool]) -> tuple[int, dict[str, list[Any]]]:
    """As in a `tf.Example`, a feature that is left out is missing."""
    examples = _expect(given["examples"], list, "'examples'")
    context = _expect(given.get("context", {}), dict, "'context'")
    for i, example in enumerate(examples):
        if twice := _expect(example, dict, f"examples[{i}]").keys() & context.keys():
            raise DataError(f"examples[{i}]: {min(twice)!r:.200} is in 'context' too. Keep one.")
    shared = sum(len(_column([context[k]], k, "context").values) for k in required if k in context)
    if len(examples) * (shared + len(required)) > _MOST_VALUES:
        raise DataError(f"'examples' and 'context' make over {_MOST_VALUES:,} values. Send fewer.")
    return len(examples), {k: [row.get(k, context.get(k)) for row in examples] for k in required}


_READERS = {"instances": _instances, "inputs": _inputs, "examples": _examples}


def _require(given: Collection[str], required: Mapping[str, bool], where: str) -> None:
    for key, needed in required.items():
        if needed and key not in given:
            typo = nearest(key, [name for name in given if name not in required][:100])
            hint = f" Is {typo!r:.200} a misspelling of it?" if typo else ""
            raise DataError(f"{where} has no feature {key!r}. Give null if it is missing.{hint}")


def _column(cells: list[Any], key: str, form: str) -> Column:
    if _SCALARS.issuperset(map(type, cells)):
        return Column(cells, [1] * len(cells))
    values: list[Any] = []
    lengths = []
    for row, cell in enumerate(cells):
        before, pending = len(values), [] if cell is None else [cell]
        while pending:
            item = pending.pop()
            if type(item) is list:
                pending += reversed(item)
            else:
                values.append(_bytes(item, key, f"{form}[{row}]") if type(item) is dict else item)
        lengths.append(len(values) - before)
    return Column(values, lengths)


def _bytes(value: dict[str, Any], key: str, where: str) -> bytes:
    try:
        if not _is_named(value):
            padding = "=" * (-len(value["b64"]) % 4)
            return base64.b64decode(value["b64"] + padding, validate=True)
    except (TypeError, ValueError) as error:
        raise DataError(f"{where}: the feature {key!r} is not valid base64: {error}.") from None
    raise DataError(
        f"{where}: the feature {key!r} should be a number, a string, a list or "
        '{"b64": ...}, but is another object.'
    )


def _is_named(value: Any) -> bool:
    return type(value) is dict and value.keys() != {"b64"}


def _expect(value: Any, kind: type, what: str) -> Any:
    if type(value) is not kind:
        found = _JSON_NAMES.get(type(value)) or json.dumps(value)[:50]
        raise DataError(f"{what} should be {_JSON_NAMES[kind]}, but is {found}.")
    return value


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
