"""`estimators inspect`."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from estimators.cli import console, options


def command(
    path: Annotated[
        Path,
        typer.Argument(
            metavar="PATH", help="A model folder, checkpoint or export; or TensorFlow's checkpoint."
        ),
    ],
    as_json: options.Json = False,
) -> None:
    """List the variables, slots and sizes of a saved model."""
    from rich.filesize import decimal

    found = _contents(path)
    if as_json:
        return console.print_json(found)
    print(f"{found['path']}: step {found['step']:,}, format {found['format']}\n")
    rows = [
        [name, str(array["shape"]), array["dtype"], decimal(array["bytes"])]
        for name, array in sorted((found["variables"] | found["slots"]).items())
    ]
    console.print_table(["name", "shape", "type", "size"], rows, texts=3)
    totals = [
        f"{len(found[kind])} {kind}, {decimal(sum(a['bytes'] for a in found[kind].values()))}"
        for kind in ("variables", "slots")
    ]
    print("\n" + "; ".join(totals))


def _contents(path: Path) -> dict[str, Any]:
    from estimators.checkpoint import open_checkpoint, split_key

    checkpoint = open_checkpoint(path)
    slots = {key for key in checkpoint.arrays if split_key(key)[1]}
    return {
        "path": str(checkpoint.path),
        "format": checkpoint.format,
        "step": checkpoint.step,
        "variables": _described({k: v for k, v in checkpoint.arrays.items() if k not in slots}),
        "slots": _described({k: v for k, v in checkpoint.arrays.items() if k in slots}),
    }


def _described(arrays: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: {
            "shape": list(array.shape),
            "dtype": str(array.dtype),
            "bytes": math.prod(array.shape) * array.dtype.itemsize,
        }
        for name, array in sorted(arrays.items())
    }
