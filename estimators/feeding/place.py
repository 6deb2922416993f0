"""A run's place in its data, as the JSON that a checkpoint keeps.

It has the `position` in the whole data, and in a cluster each process's own under `shares`.
"""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from estimators.data import Position
from estimators.distributed import hosts

Place = dict[str, Any]


def alone(position: Position | None) -> Place:
    return {"position": position and vars(position)}


def in_cluster(positions: Sequence[Position], gave_rows: Sequence[Any]) -> Place:
    epoch = min(own.epoch for own, gave in zip(positions, gave_rows, strict=True) if gave)
    row = sum(position.row for position in positions if position.epoch == epoch)
    return {"position": {"epoch": epoch, "row": row}, "shares": list(map(vars, positions))}


def adapted(place: Place) -> Place:
    """Returns a saved place for the present number of processes, whose shares may be others."""
    before, position = len(place.get("shares", [None])), Position(**place["position"])
    if before == hosts.count():
        return dict(place)
    if position.row:
        warnings.warn(
            f"The number of processes was {before} and is now {hosts.count()}, so their shares of "
            f"the data differ. Epoch {position.epoch + 1} starts again, and the rows that it had "
            "given are trained on twice.",
            stacklevel=6,
        )
    kept = {key: value for key, value in place.items() if key != "shares"}
    return kept | {"position": {"epoch": position.epoch}}


def starts(place: Mapping[str, Any]) -> list[Position]:
    """Returns where each process goes on."""
    each = place.get("shares") or [place.get("position", {})] * hosts.count()
    return [Position(**position) for position in each]
