"""`estimators serve`."""

import importlib.util
from pathlib import Path
from typing import Annotated

import typer

from estimators.errors import ConfigError


def command(
    path: Annotated[
        Path, typer.Argument(help="An export, one of its versions, or a model folder.")
    ],
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8501,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    name: Annotated[
        str | None, typer.Option(help="The model's name in URLs.", show_default="the folder's")
    ] = None,
    max_batch_size: Annotated[int, typer.Option(min=1, help="Examples in one step.")] = 256,
    max_request_bytes: Annotated[
        int, typer.Option(min=1, help="A larger request gets status 413.")
    ] = 8 * 2**20,
    poll_seconds: Annotated[
        float, typer.Option(min=0.01, help="How often to look for a new version.")
    ] = 1.0,
) -> None:
    """Answer TensorFlow Serving's REST API with the newest version of a model."""
    if not all(map(importlib.util.find_spec, ("starlette", "uvicorn"))):
        raise ConfigError("Serving needs an extra: pip install 'jax-estimators[serve]'")
    from estimators.serving import create_app, run

    app = create_app(
        path,
        name=name,
        max_batch_size=max_batch_size,
        max_request_bytes=max_request_bytes,
        poll_seconds=poll_seconds,
    )
    run(app, host, port)
