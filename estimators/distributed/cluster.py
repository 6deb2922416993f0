"""Joins this process to the others of a run, through `jax.distributed`."""

import contextlib
import logging
import math
import os
import re
from collections.abc import Sequence

import jax

from estimators import jax_internals
from estimators.distributed import hosts, watchdog
from estimators.errors import ConfigError, check_count

_GRACE_SECONDS = 10
_ADDRESS = re.compile(r"(?P<host>\[[^\]]+\]|[^:/\s]+):(?P<port>\d{1,5})")
_LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|\[::1\]")


def join_cluster(
    coordinator: str | None = None,
    processes: int | None = None,
    process_id: int | None = None,
    *,
    timeout_secs: float | None = None,
    join_timeout_secs: int = 300,
    local_device_ids: Sequence[int] | None = None,
) -> None:
    """Makes this process one of several that train one model. Call it before anything else.

    Give the first three arguments, or none: then JAX finds them in the environment of Slurm,
    Open MPI, Kubernetes or a TPU pod.

    Args:
        coordinator: `HOST:PORT`, at which process 0 listens.
        processes: How many there are.
        process_id: This one's number, from 0.
        timeout_secs: How long a process may be silent before the others exit. Left out, it is
            the environment's `ESTIMATORS_CLUSTER_TIMEOUT`, or 60.
        join_timeout_secs: How long to wait for all to start.
        local_device_ids: Which of this machine's GPUs to use, if processes share it.
    """
    where = _settings(coordinator, processes, process_id)
    timeout_secs = _timeout(timeout_secs)
    check_count("join_timeout_secs", join_timeout_secs)
    if jax.distributed.is_initialized():
        raise ConfigError("This process has joined a cluster already. Join once.")
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    # That service would swallow SIGTERM, on which training saves and ends.
    jax.config.update("jax_enable_preemption_service", False)
    late = (
        f"The cluster did not come together in {join_timeout_secs} seconds. Check that every "
        "process was started, with its own id and the same coordinator, and can reach that."
    )
    try:
        # At its own time limits JAX aborts, so ours come first.
        with watchdog.deadline(join_timeout_secs, late):
            jax.distributed.initialize(
                **where,
                local_device_ids=local_device_ids,
                initialization_timeout=join_timeout_secs + _GRACE_SECONDS,
                heartbeat_timeout_seconds=math.ceil(2 * timeout_secs) + _GRACE_SECONDS,
            )
    except (ValueError, RuntimeError) as error:
        raise ConfigError(
            f"Cannot join the cluster: {error} Join before any other use of JAX. Outside Slurm, "
            "Open MPI, Kubernetes and TPU pods, give the coordinator, the number of processes and "
            "this one's id."
        ) from error
    if coordinator and _LOOPBACK.fullmatch(host := coordinator.rpartition(":")[0]):
        # Otherwise a run on loopback would be open to the network.
        jax_internals.bind_gloo_to(host.strip("[]"))
    if hosts.count() > 1:
        watchdog.start(
            jax_internals.coordinator_client(), hosts.index(), hosts.count(), timeout_secs
        )
    if hosts.index():
        logging.getLogger("estimators").setLevel(logging.WARNING)


def _settings(coordinator: str | None, processes: int | None, process_id: int | None) -> dict:
    given = {"coordinator": coordinator, "processes": processes, "process_id": process_id}
    lacking = [f"`{name}`" for name, value in given.items() if value is None]
    if len(lacking) == len(given):
        return {}
    if lacking:
        raise ConfigError(
            f"Joining a cluster by address needs {' and '.join(lacking)} too. To take them from "
            "the cluster's environment, give none of the three."
        )
    address = _ADDRESS.fullmatch(str(coordinator))
    if not address or not 0 < int(address["port"]) < 2**16:
        raise ConfigError(f"`coordinator` must be `HOST:PORT`, not {coordinator!r}.")
    check_count("processes", processes)
    check_count("process_id", process_id, 0)
    if process_id not in range(processes or 0):
        raise ConfigError(
            f"`process_id` counts from 0, so it must be below {processes}, not {process_id}."
        )
    return {
        "coordinator_address": coordinator,
        "coordinator_bind_address": coordinator,
        "num_processes": processes,
        "process_id": process_id,
        "cluster_detection_method": "deactivate",
    }


def _timeout(given: float | None) -> float:
    value = os.environ.get("ESTIMATORS_CLUSTER_TIMEOUT", 60) if given is None else given
    with contextlib.suppress(TypeError, ValueError):
        if 0 < float(value) < math.inf:
            return float(value)
    name = "ESTIMATORS_CLUSTER_TIMEOUT" if given is None else "timeout_secs"
    raise ConfigError(f"`{name}` must be a positive number of seconds, not {value!r}.")
