"""`estimators evaluate`."""

from pathlib import Path
from typing import Annotated

import typer

from estimators.cli import console, options
from estimators.errors import CheckpointError, ConfigError


def command(
    model_dir: Annotated[
        Path, typer.Argument(metavar="MODEL_DIR", help="A model folder, or a checkpoint in it.")
    ],
    data: Annotated[
        list[str] | None,
        typer.Argument(metavar="[DATA]...", help="Left out, the config's evaluation rows."),
    ] = None,
    slice_by: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY", help="Also give the metrics for each value. Repeatable."),
    ] = None,
    group_by: Annotated[
        str | None, typer.Option(metavar="KEY", help="Also take AUC within each value.")
    ] = None,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Write a page of charts.")
    ] = None,
    settings: options.ReadingSettings = None,
    as_json: options.Json = False,
    distributed: options.Distributed = False,
    coordinator: options.Coordinator = None,
    processes: options.Processes = None,
    process_id: options.ProcessId = None,
) -> None:
    """Print a saved model's metrics."""
    prints = options.join_cluster(distributed, coordinator, processes, process_id)
    if report and (distributed or coordinator):
        raise ConfigError("--report is written by one process. Run it without the others.")

    from estimators.cli.saved import SavedModel
    from estimators.export import is_export

    if is_export(model_dir):
        raise CheckpointError(f"{model_dir} is an export, which only predicts. Use its model_dir.")
    saved = SavedModel(model_dir, all_devices=bool(distributed or coordinator))
    dataset = saved.dataset(data, settings or []) if data else saved.eval_dataset(settings or [])
    if dataset.label is None:
        raise ConfigError("The model was not trained from a file. Pass `--set label=KEY`.")
    metrics = {}
    if report:
        from estimators.report import write_report

        metrics = write_report(saved.model, dataset, report, slice_by=slice_by or [])
    if group_by or not report:
        metrics = saved.model.evaluate(dataset, slice_by=slice_by, group_by=group_by)
    if prints:
        console.print_metrics(metrics, as_json=as_json)
