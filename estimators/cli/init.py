"""`estimators init`: a first config for a data set."""

from pathlib import Path
from typing import Annotated

import typer


def command(
    data: Annotated[str, typer.Argument(help="A file, folder or glob, in any known format.")],
    label: Annotated[str, typer.Option(metavar="KEY", help="The field to predict.")],
    threshold: Annotated[
        float | None,
        typer.Option(metavar="N", help="Predict whether a numeric label is above this number."),
    ] = None,
    classes: Annotated[
        bool | None,
        typer.Option("--classify/--regress", help="What a numeric label is. Guessed if left out."),
    ] = None,
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="KEY", help="A field to leave out. May be repeated.")
    ] = None,
    names: Annotated[
        str | None,
        typer.Option(metavar="A,B,C", help="The names of the fields, if there is no header."),
    ] = None,
    skip_rows: Annotated[int, typer.Option(min=0, help="Lines to pass over at the top.")] = 0,
    delimiter: Annotated[str | None, typer.Option(help="Detected if left out.")] = None,
    decimal: Annotated[str | None, typer.Option(help="Detected if left out.")] = None,
    encoding: Annotated[str | None, typer.Option(help="Detected if left out.")] = None,
    date_format: Annotated[
        str | None, typer.Option(metavar="FORMAT", help="Such as %d/%m/%Y. Detected if left out.")
    ] = None,
    na_value: Annotated[
        list[str] | None,
        typer.Option(
            metavar="WORD", help="One more way to write a missing value. May be repeated."
        ),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Write a new file instead."),
    ] = None,
) -> None:
    """Look at a data set, and print a config that trains on it."""
    from estimators.data.text import DEFAULT_NA_VALUES
    from estimators.errors import ConfigError
    from estimators.starter import starter_config

    if output is not None and output.exists():
        raise ConfigError(f"{output} exists. Remove it, or choose another name.")
    config = starter_config(
        data,
        label,
        threshold=threshold,
        classes=classes,
        ignore=ignore or (),
        date_format=date_format,
        folder=None if output is None else output.parent,
        names=None if names is None else [name.strip() for name in names.split(",")],
        skip_rows=skip_rows,
        delimiter=delimiter,
        decimal=decimal,
        encoding=encoding,
        na_values=na_value and [*na_value, *sorted(DEFAULT_NA_VALUES - set(na_value))],
    )
    if output is None:
        typer.echo(config, nl=False)
        return
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(config, encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"{output} cannot be written: {error.strerror}.") from None
    typer.echo(f"Wrote {output}. Next: estimators train {output}", err=True)
