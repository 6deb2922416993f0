"""`estimators train`."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from estimators.cli import console, options

_logger = logging.getLogger(__name__)


def command(
    config: Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML file.")],
    model_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Replaces the config's model_dir.")
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="KEY=VALUE", help="A setting, such as data.epochs=2. Repeatable."
        ),
    ] = None,
    as_json: options.Json = False,
    distributed: options.Distributed = False,
    coordinator: options.Coordinator = None,
    processes: options.Processes = None,
    process_id: options.ProcessId = None,
) -> None:
    """Train or resume the model of a config, and print its metrics."""
    prints = options.join_cluster(distributed, coordinator, processes, process_id)

    from estimators.cli.progress import watching
    from estimators.config.experiment import from_config

    experiment = from_config(config, settings or (), model_dir)
    if experiment.estimator.model_dir is None:
        _logger.warning("The model will not be saved. Set `model_dir`, or pass --model-dir.")
    with watching() as hooks:
        metrics = experiment.run(hooks if prints else ())
    if experiment.eval_data is None and experiment.validation_data is None:
        _logger.warning("These metrics are on the training rows. Set `data.eval` to hold some out.")
    if prints:
        console.print_metrics(metrics, as_json=as_json)
