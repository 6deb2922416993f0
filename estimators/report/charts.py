"""The geometry of charts: from values to places in a picture. The template draws them."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

WIDTH, HEIGHT = 480, 320
LEFT, RIGHT, TOP, BOTTOM = 70, 462, 12, 274


class Series(NamedTuple):
    """Points and how to draw them. `bars` are centred on evenly spaced `x`."""

    style: Literal["line", "marked", "dots", "bars", "guide"]
    x: Any
    y: Any
    name: str = ""


@dataclasses.dataclass(frozen=True)
class Chart:
    """Series and ticks, in the picture's coordinates."""

    title: str
    note: str
    x_label: str
    y_label: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    series: list[Series]

    kind = "chart"


def chart(
    title: str,
    x_label: str,
    y_label: str,
    series: Sequence[Series],
    note: str = "",
    *,
    whole_x: bool = False,
) -> Chart:
    """Fits axes around the finite points of some series."""
    series = [_finite(own) for own in series]
    floor = [0.0] if any(own.style == "bars" for own in series) else []
    xs = ticks(np.concatenate([own.x for own in series]), whole=whole_x)
    ys = ticks(np.concatenate([floor, *(own.y for own in series)]))

    def across(values: Any) -> list[float]:
        return np.interp(values, xs[[0, -1]], [LEFT, RIGHT]).round(1).tolist()

    def up(values: Any) -> list[float]:
        return np.interp(values, ys[[0, -1]], [BOTTOM, TOP]).round(1).tolist()

    return Chart(
        title,
        note,
        x_label,
        y_label,
        list(zip(across(xs), _labels(xs), strict=True)),
        list(zip(up(ys), _labels(ys), strict=True)),
        [own._replace(x=across(own.x), y=up(own.y)) for own in series],
    )


def ticks(values: np.ndarray, *, whole: bool = False) -> np.ndarray:
    """Returns round, evenly spaced numbers that enclose the values.

    >>> ticks(np.array([3, 97])).tolist()
    [0.0, 20.0, 40.0, 60.0, 80.0, 100.0]
    """
    low, high = (float(values.min()), float(values.max())) if values.size else (0.0, 1.0)
    if high - low <= 1e-9 * abs(high):
        margin = abs(high) / 10 or 1
        low, high = low - margin, high + margin
    rough = max((high - low) / 6, whole)
    unit = 10.0 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    return np.arange(math.floor(low / step + 1e-6), math.ceil(high / step - 1e-6) + 1) * step


def _labels(values: np.ndarray) -> list[str]:
    largest = np.abs(values).max()
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if max(size, 1e4) <= largest < 1e3 * size:
            return [f"{value / size:.8g}{suffix}" if value else "0" for value in values]
    decimals = max(-math.floor(math.log10(values[1] - values[0]) + 1e-6), 0)
    plain = decimals <= 6 and largest < 1e13
    return [f"{value:.{decimals}f}" if plain else f"{value:.6g}" for value in values]


def _finite(series: Series) -> Series:
    x, y = np.asarray(series.x, float), np.asarray(series.y, float)
    shown = np.isfinite(x) & np.isfinite(y)
    return series._replace(x=x[shown], y=y[shown])
