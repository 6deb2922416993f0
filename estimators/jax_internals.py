"""The private interfaces of JAX that the library uses, and what it does if they change.

This module does not import JAX until it is called.
"""

import contextlib
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from estimators.errors import ConfigError


def runtime_has_started() -> bool:
    """Whether JAX has started the threads that run computations. In doubt, it has."""
    if "jax" not in sys.modules:
        return False
    bridge = sys.modules.get("jax._src.xla_bridge")
    return getattr(bridge, "backends_are_initialized", lambda: True)()


@contextlib.contextmanager
def thread_local_option(name: str, value: Any) -> Iterator[None]:
    """Sets one of JAX's options within the block, for this thread alone."""
    import jax

    with contextlib.ExitStack() as stack:
        try:
            option: Any = jax.config._value_holders[name]
            stack.enter_context(option(value))
        except (AttributeError, KeyError, TypeError):
            warn_of_change("JAX", f"`{name}` is set for all threads while the model is exported")
            stack.callback(jax.config.update, name, getattr(jax.config, name))
            jax.config.update(name, value)
        yield


def coordinator_client() -> Any:
    """Returns the connection to a cluster's coordinator, without which a cluster cannot save."""
    try:
        from jax._src.distributed import global_state

        return global_state.client
    except (ImportError, AttributeError) as error:
        raise ConfigError(
            "This version of JAX has changed an interface that jax-estimators needs to run in "
            "several processes. Upgrade jax-estimators, or install an earlier JAX."
        ) from error


def bind_gloo_to(host: str) -> None:
    """Has the CPU's collectives listen at one address, and not at the machine's name."""
    try:
        from jax._src.distributed import global_state
        from jax._src.xla_bridge import make_cpu_client, register_backend_factory
        from jaxlib._jax import make_gloo_tcp_collectives
    except ImportError:
        warn_of_change("JAX", f"the processes listen at the machine's name, and not only at {host}")
        return

    def make_client() -> object:
        return make_cpu_client(make_gloo_tcp_collectives(global_state.client, hostname=host))

    register_backend_factory("cpu", make_client, priority=0, fail_quietly=False)


def warn_of_change(library: str, consequence: str) -> None:
    """Warns that a private interface of JAX or Numba has changed, and says what follows."""
    warnings.warn(
        f"This version of {library} has changed an interface that jax-estimators uses, so "
        f"{consequence}. A newer jax-estimators may know it.",
        stacklevel=2,
    )
