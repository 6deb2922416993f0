"""Chooses the devices and the `Tables` for a run, and tells the user about them."""

import contextlib
import functools
import glob
import logging
import os
import warnings
from collections.abc import Callable, Iterator

import jax

from estimators.distributed import hosts
from estimators.errors import ConfigError
from estimators.tables.base import Tables
from estimators.tables.cpu.tables import HostTables
from estimators.tables.sharded import ShardedTables
from estimators.tables.stacked import StackedTables

_logger = logging.getLogger(__name__)
_NVIDIA_DEVICE_FILES = "/dev/nvidia[0-9]*"

_on_mesh = functools.cache(ShardedTables)
"""Models on the same devices share what has been compiled to create, read and load tables."""


def choose(devices: int | str, min_sharded_rows: int, routing: str) -> Tables:
    """Returns the tables for `RunConfig`'s settings."""
    present = sorted(jax.devices(), key=lambda device: device.process_index)
    count = len(present) if devices == "all" or (devices == 1 < hosts.count()) else int(devices)
    if hosts.count() > 1 and count != len(present):
        raise ConfigError(
            f"`devices` is {count}, but a cluster trains on all of its {len(present)} devices. "
            "Set it to 'all', or leave it out.",
            argument="devices",
        )
    if count > len(present):
        raise ConfigError(
            f"`devices` is {count}, but JAX finds {len(present)}. Lower it, or set it to 'all'.",
            argument="devices",
        )
    if count > 1:
        return _on_mesh(tuple(present[:count]), min_sharded_rows)
    on_host = jax.default_backend() == "cpu" if routing == "auto" else routing == "host"
    return HostTables() if on_host else StackedTables()


def announce(tables: Tables) -> None:
    """Logs where training runs, and warns of a GPU that it could use and does not."""
    _logger.info("Training on %s, with ids routed on the %s.", _name(tables), tables.routing)
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    chosen = hidden or "JAX_PLATFORMS" in os.environ
    if jax.default_backend() == "cpu" and not chosen and glob.glob(_NVIDIA_DEVICE_FILES):
        warnings.warn(
            "This machine has an NVIDIA GPU, but JAX cannot see it, so training runs on the CPU. "
            'Install the `cuda` extra, as with `pip install ".[cuda]"`, and check the driver with '
            "`nvidia-smi`. To use the CPU without this warning, set JAX_PLATFORMS=cpu.",
            stacklevel=2,
        )


@contextlib.contextmanager
def explaining_memory(tables: Tables, describe: Callable[[], str]) -> Iterator[None]:
    """Turns a device's lack of memory into an error with the tables' size and the ways out."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # JAX raises it as either.
        is_full = "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error)
        if isinstance(error, ConfigError) or not is_full:
            raise
        limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
        room = f", and JAX may use {limit / 1e9:,.1f} GB of each device" if limit else ""
        raise ConfigError(
            f"The model ran out of memory on {_name(tables)}. {describe()}{room}. Give the largest "
            "tables fewer buckets or a smaller `dimension`, use an optimizer with smaller slots "
            "such as `rowwise_adagrad`, lower `batch_size`, or split the tables over more devices "
            'with `RunConfig(devices="all")`. On a GPU, XLA_PYTHON_CLIENT_MEM_FRACTION=0.95 lets '
            "JAX use more of the memory, and JAX_PLATFORMS=cpu keeps the model in the host's."
        ) from error


def _name(tables: Tables) -> str:
    first, count = tables.devices[0], len(tables.devices)
    kind = "CPU" if first.platform == "cpu" else first.device_kind
    return f"the {kind}" if count == 1 else f"{count} {kind} devices"
