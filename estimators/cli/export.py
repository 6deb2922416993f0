"""`estimators export`."""

import enum
from pathlib import Path
from typing import Annotated

import typer


class Format(enum.StrEnum):
    ESTIMATORS = "estimators"
    SAVED_MODEL = "saved_model"


def command(
    model_dir: Annotated[str, typer.Argument(help="A trained model's folder.")],
    out: Annotated[Path, typer.Argument(help="Gets a new numbered folder with the model.")],
    format: Annotated[
        Format, typer.Option(help="`saved_model` is for TensorFlow Serving, and needs TensorFlow.")
    ] = Format.ESTIMATORS,
) -> None:
    """Write a model for inference, without its optimizer, and print where it is."""
    import estimators as es
    from estimators.export import is_export

    if is_export(model_dir):
        raise es.ConfigError(f"{model_dir} is an export. Give the folder that it was trained in.")
    typer.echo(es.load(model_dir).export(out, format.value))
