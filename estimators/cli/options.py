"""The options that several commands take."""

import logging
from typing import Annotated

import typer

from estimators.cli.native_output import divert_native_output

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
ReadingSettings = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="How to read DATA, such as skip_rows=0. Repeatable."
    ),
]
Distributed = Annotated[
    bool, typer.Option("--distributed", help="Join the processes that a scheduler has started.")
]
Coordinator = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="Where process 0 of several listens.")
]
Processes = Annotated[int | None, typer.Option(metavar="N", min=1, help="How many there are.")]
ProcessId = Annotated[
    int | None, typer.Option(metavar="I", min=0, help="Which of them this is, from 0.")
]


def join_cluster(
    distributed: bool, coordinator: str | None, processes: int | None, process_id: int | None
) -> bool:
    """Joins the other processes, if there are any. Returns whether this is the one that prints."""
    if not distributed and (coordinator, processes, process_id) == (None, None, None):
        return True
    import jax

    from estimators.distributed import cluster

    divert_native_output()
    cluster.join_cluster(coordinator=coordinator, processes=processes, process_id=process_id)
    if jax.process_index():
        logging.getLogger("estimators").setLevel(logging.ERROR)
    return jax.process_index() == 0
