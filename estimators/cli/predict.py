"""`estimators predict`."""

from pathlib import Path
from typing import Annotated

import typer

from estimators.cli import options
from estimators.errors import ConfigError

_BATCH_SIZE = 4096


def command(
    model_dir: Annotated[
        Path, typer.Argument(metavar="MODEL_DIR", help="A model folder, checkpoint or export.")
    ],
    data: Annotated[
        list[str], typer.Argument(metavar="DATA...", help="Files or globs. They need no label.")
    ],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help="A .csv, .tsv or .parquet file to write."
        ),
    ] = None,
    keep: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY", help="A field to copy to the output. Repeatable."),
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY", help="A prediction to write, in place of all. Repeatable."),
    ] = None,
    settings: options.ReadingSettings = None,
) -> None:
    """Write a row of predictions for each row of DATA, in order."""
    from estimators.cli.prediction_files import write_predictions
    from estimators.cli.saved import SavedModel
    from estimators.data import paths

    if output and output.exists() and any(map(output.samefile, paths.find(data))):
        raise ConfigError(f"{output} is part of the input. Write the predictions to another file.")
    saved = SavedModel(model_dir)
    dataset = saved.dataset(data, settings or [], batch_size=_BATCH_SIZE, skip_missing_labels=False)
    keys = [tuple(key.split("/")) if key.count("/") == 1 else key for key in only or ()]
    write_predictions(saved.model.predict(dataset, keys or None, False, keep=keep), output)
