import importlib.util
import os
from pathlib import Path

import jax
import pytest

# Tests, and the processes that they start, spend their time compiling and hardly any running.
QUICK_COMPILES = "--xla_backend_optimization_level=0"
# These save another third, but JAX 0.12 and TensorFlow abort on a flag that they do not know.
if jax.__version_info__ < (0, 11) and not importlib.util.find_spec("tensorflow"):
    QUICK_COMPILES += " --xla_cpu_use_fusion_emitters=false"
    QUICK_COMPILES += " --xla_cpu_parallel_codegen_split_count=1"
os.environ.setdefault("XLA_FLAGS", QUICK_COMPILES)
# A GPU would otherwise round the inputs of its products, which the expected values do not.
if importlib.util.find_spec("jax_plugins"):
    jax.config.update("jax_default_matmul_precision", "highest")
# `[batch]` against `[batch, 1]` ruins a loss without a word, so tests make it raise.
jax.config.update("jax_numpy_rank_promotion", "raise")
# Many tests compile the same small programs.
jax.config.update("jax_compilation_cache_dir", str(Path(__file__).parents[1] / ".jax_cache"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"


@pytest.fixture(scope="session")
def shared_data():
    """The folder of public data sets beside the checkout."""
    if not SHARED_DATA.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{SHARED_DATA} is absent")
    return SHARED_DATA
