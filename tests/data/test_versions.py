"""Reading works without pandas, and when Numba's private interfaces change."""

import os
import subprocess
import sys

import pytest

READ = """
import logging
logging.basicConfig(level="INFO")
from estimators.data import Dataset
open("rows.csv", "w").write("a,b\\n1,2\\n")
print(Dataset("rows.csv").keys())
"""


def run(program, folder, **environment):
    done = subprocess.run(
        [sys.executable, "-c", program],
        cwd=folder,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return done


def test_only_the_first_run_says_that_it_is_compiling(tmp_path):
    first, second = (run(READ, tmp_path, NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(2))

    assert first.stderr.count("INFO:estimators.data.compiled:Compiling kernels") == 1
    assert second.stderr == ""


CHANGES = {
    "a method of the cache": """
from numba.core.caching import Cache
load = Cache._load_overload
del Cache._load_overload
Cache.load_overload = lambda self, *arguments: arguments[1].refresh() or load(self, *arguments)
""",
    "the options of the compiler": """
import numba.core.cpu, sys, types
known = vars(numba.core.cpu)
sys.modules["numba.core.cpu"] = moved = types.ModuleType("numba.core.cpu")
vars(moved).update({name: known[name] for name in known if name != "CPUTargetOptions"})
""",
    "how a cache is attached": """
from numba.core.dispatcher import Dispatcher
del Dispatcher.enable_caching
""",
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_in_numba_costs_one_warning(tmp_path, change):
    done = run(CHANGES[change] + READ, tmp_path, NUMBA_CACHE_DIR=str(tmp_path))

    assert done.stdout == "['a', 'b']\n"
    assert done.stderr.count("This version of Numba has changed") == 1


def test_numbers_are_read_without_pandas(tmp_path):
    program = """
import sys
class NoPandas:
    def find_spec(self, name, *_):
        if name == "pandas":
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, NoPandas())
from estimators.data import Dataset, Field, buffers
data = Dataset({"x": [1.5, -999], "y": [1, 20]}, "y", na_values=[-999], label_threshold=3)
fields = [Field("x", "float"), Field("y", "integer", label=True)]
print([buffers.numbers(next(data.blocks(fields)).columns[field]).tolist() for field in fields])
"""

    assert run(program, tmp_path).stdout == "[[1.5, nan], [0, 1]]\n"
