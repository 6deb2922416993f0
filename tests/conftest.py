import fnmatch
import importlib.util
import os
from pathlib import Path

import jax
import pytest

# Tests, and the processes that they start, spend their time compiling and hardly any running.
FAST_COMPILES = "--xla_backend_optimization_level=0"
# These save another third, but JAX 0.12 and TensorFlow abort on a flag that they do not know.
if jax.__version_info__ < (0, 11) and not importlib.util.find_spec("tensorflow"):
    FAST_COMPILES += " --xla_cpu_use_fusion_emitters=false"
    FAST_COMPILES += " --xla_cpu_parallel_codegen_split_count=1"
# A GPU would otherwise round the inputs of its products, which the expected values do not.
if importlib.util.find_spec("jax_plugins"):
    jax.config.update("jax_default_matmul_precision", "highest")
# `[batch]` against `[batch, 1]` ruins a loss without a word, so tests make it raise.
jax.config.update("jax_numpy_rank_promotion", "raise")
# Many tests compile the same small programs.
jax.config.update("jax_compilation_cache_dir", str(Path(__file__).parents[1] / ".jax_cache"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"
QUICK_TESTS = Path(__file__).with_name("quick.txt")


def pytest_configure(config):
    # The quick tests run the code that XLA gives to users.
    if config.option.markexpr != "quick":
        os.environ.setdefault("XLA_FLAGS", FAST_COMPILES)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(session, config, items):
    """Marks the quick tests, before `-m` selects by marks."""
    lines = QUICK_TESTS.read_text().splitlines()
    patterns = [line for line in lines if line and not line.startswith("#")]
    has_all_tests = config.args_source == config.ArgsSource.TESTPATHS and not session.testsfailed
    for pattern in patterns:
        glob = pattern.replace("[", "[[]") + "*"
        matches = [item for item in items if fnmatch.fnmatchcase(item.nodeid, glob)]
        if has_all_tests and not matches:
            raise pytest.UsageError(f"{pattern!r} in {QUICK_TESTS} matches no test. Update it.")
        for item in matches:
            item.add_marker("quick")


@pytest.fixture(scope="session")
def shared_data():
    """The folder of public data sets beside the checkout."""
    if not SHARED_DATA.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{SHARED_DATA} is absent")
    return SHARED_DATA
