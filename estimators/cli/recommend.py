"""`estimators recommend`."""

from pathlib import Path
from typing import Annotated

import typer

from estimators.cli.commands import ReadingSettings
from estimators.errors import ConfigError
from estimators.files import same_file


def recommend(
    model: Annotated[
        Path, typer.Argument(metavar="MODEL", help="A model folder, checkpoint or export.")
    ],
    data: Annotated[
        list[str], typer.Argument(metavar="EVENTS...", help="A log, or a table of users.")
    ],
    top: Annotated[int, typer.Option(metavar="K", min=1, help="The items in each list.")] = 10,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help="A .csv, .tsv or .parquet file to write."
        ),
    ] = None,
    exclude_seen: Annotated[
        bool | None,
        typer.Option(
            "--exclude-seen/--keep-seen",
            help="Whether to leave out what a user has met. Left out, the model says.",
        ),
    ] = None,
    items: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="For two towers, further items with their features."),
    ] = None,
    settings: ReadingSettings = None,
) -> None:
    """Write the best items for each user of EVENTS, with their ranks and scores."""
    import numpy as np

    from estimators.cli.prediction_files import write_predictions
    from estimators.cli.saved import SavedModel
    from estimators.data import paths
    from estimators.retrieval.log import spans
    from estimators.retrieval.models import Recommending, recommender_of

    inputs = paths.find([*data, items] if items else data)
    if output and output.exists() and any(same_file(output, file) for file in inputs):
        raise ConfigError(f"{output} is part of the input. Write the lists to another file.")
    saved = SavedModel(model)
    if not isinstance(saved.model, Recommending):
        raise ConfigError(
            f"{model} does not recommend. Make a model that does with `estimators init EVENTS "
            "--user KEY --item KEY`, or use `estimators predict`."
        )
    recommender = recommender_of(saved.model, items)
    keys = recommender.log.keys
    if clash := {keys.user, keys.item} & {"rank", "score"}:
        raise ConfigError(f"Two columns of the output would be named {min(clash)!r}.")
    blocks = recommender.recommend(saved.dataset(data, settings or []), top, exclude_seen)
    batches = (
        {
            keys.user: own.users.repeat(own.items.lengths),
            keys.item: own.items.values,
            "rank": spans(np.ones(len(own.users), np.int64), own.items.lengths).values,
            "score": own.scores.values,
        }
        for own in blocks
    )
    write_predictions(batches, output)
