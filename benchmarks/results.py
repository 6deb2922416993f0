"""Turns the rounds of `compare` into tables."""

import os
import platform
import re
import statistics
from pathlib import Path

import jax

from benchmarks.spec import BUCKETS, DIMENSION, WORDS

_FLOORS = ["ours: floor", "ours: floor with input gradient"]
_TORCH = ["pytorch: EmbeddingBag", "pytorch: FBGEMM"]
_COMPARISONS = {
    "ours: step": [*_FLOORS, "ours: plain dense", *_TORCH],
    "ours: step, bfloat16": ["ours: step"],
    "ours: device step": ["ours: floor", "pytorch: EmbeddingBag"],
    "ours: device step, bfloat16": ["ours: device step"],
    "ours: device step, deterministic": ["ours: device step"],
    "ours: csv": [*_FLOORS, "tf_estimator: csv", *_TORCH],
    "ours: parquet": _FLOORS,
    "ours: csv, later epoch": [*_FLOORS, "tf_estimator: cached"],
    **{
        f"ours: {case}": [f"tf_estimator: {case}"]
        for case in ("tfrecord", "wide and deep", "bags", "start", "predict file", "predict row")
    },
    "ours: step, 10x buckets": ["ours: step"],
    "ours: step, Adam, 10x buckets": ["ours: step, Adam"],
    "ours: step, 10x columns": ["ours: step"],
}


def _values(rounds, run, figure):
    return [own[run][figure] for own in rounds if figure in (own.get(run) or {})]


def _spread(values, form):
    if not values:
        return ""
    if len(values) == 1:
        return f"{values[0]:{form}}"
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def _median(values, form):
    return f"{statistics.median(values):{form}}" if values else ""


def _ratio(results, run, other):
    """Prefers the other's speed as it was measured in the run's own process."""
    ours, theirs = results.get(run) or {}, results.get(other)
    if other in ours.get("beside", {}):
        return ours["speed"] / ours["beside"][other]
    if not (ours and theirs):
        return None
    return (
        ours["speed"] / theirs["speed"] if "speed" in ours else theirs["seconds"] / ours["seconds"]
    )


def hardware():
    info = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    name = re.search(r"model name\s*: (.*)", info)
    vectors = next((f for f in ("avx512f", "avx2") if f" {f} " in info), "")
    processor = f"{name[1] if name else platform.processor()} {vectors}".strip()
    device = jax.devices()[0].device_kind
    return f"{os.cpu_count()} cores of {processor}; JAX {jax.__version__} on {device}"


def report(rounds, size):
    """Returns Markdown: each run's medians and range, then ratios taken within each round."""
    tables = 2 * len(WORDS) * BUCKETS * DIMENSION * 4 / 1e6
    lines = [
        f"{hardware()}. Batch {size:,}, rounds: {len(rounds)}. Tables and slots: {tables:.0f} MB.",
        "",
        "| Run | Examples a second | Seconds | Compile seconds | Peak MB | Held-out loss |",
        "|---|---|---|---|---|---|",
    ]
    for run in rounds[0]:
        speeds = _values(rounds, run, "speed")
        cells = [
            _spread(speeds, ",.0f"),
            "" if speeds else _spread(_values(rounds, run, "seconds"), ".3g"),
            _median(_values(rounds, run, "compile_seconds"), ".1f"),
            _median(_values(rounds, run, "peak_mb"), ",.0f"),
            _median(_values(rounds, run, "loss"), ".4f"),
        ]
        lines.append(f"| {run} | {' | '.join(cells)} |")
    lines += ["", "| Run | Beside | Times as fast |", "|---|---|---|"]
    for run, others in _COMPARISONS.items():
        for other in others:
            ratios = [ratio for own in rounds if (ratio := _ratio(own, run, other))]
            lines += [f"| {run} | {other} | {_spread(ratios, '#.3g')} |"] if ratios else []
    return "\n".join(lines)
