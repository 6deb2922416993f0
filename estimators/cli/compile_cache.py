"""Keeps compiled steps on disk, so that a second run starts sooner."""

import os
import sys

_MAX_BYTES = 512 << 20


def use_compile_cache() -> None:
    """Sets JAX's defaults, through the environment, so it must come before JAX is imported."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = os.path.join(_user_cache(), "jax-estimators", "compiled")
        try:
            os.makedirs(folder, mode=0o700, exist_ok=True)
        except OSError:
            return
        if not os.access(folder, os.W_OK):
            return
        os.environ["JAX_COMPILATION_CACHE_DIR"] = folder
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(_MAX_BYTES))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


def _user_cache() -> str:
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return os.environ.get("XDG_CACHE_HOME") or os.path.expanduser(usual)
