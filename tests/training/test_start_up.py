"""What a new process makes of the cache of compiled kernels."""

import json
import os
import subprocess
import sys

PROGRAM = """
import json, sys
import estimators as es
from estimators import feature_column as fc

words = fc.embedding_column(fc.categorical_column_with_hash_bucket("word", 9), 4)
data = es.Dataset(sys.argv[1], "y")
loss = es.DNNRegressor([4], [words, fc.numeric_column("x")]).train(data).evaluate(data)["loss"]
print(json.dumps([loss, "numba.np.linalg" in sys.modules]))
"""


def test_compiled_kernels_load_without_numbas_compiler(tmp_path):
    (tmp_path / "rows.csv").write_text("word,x,y\na,0.5,1\nb,1.5,0\n")
    command = [sys.executable, "-c", PROGRAM, tmp_path / "rows.csv"]

    (first, _), (second, compiler) = (json.loads(subprocess.check_output(command)) for _ in "12")

    assert second == first
    assert not compiler


def keys_read(folder, **environment):
    (folder / "rows.csv").write_text("a,b\n1,2\n")
    command = [
        sys.executable,
        "-c",
        "import estimators as es; print(es.Dataset('rows.csv').keys())",
    ]
    options = {"env": os.environ | environment, "capture_output": True, "text": True}
    done = subprocess.run(command, cwd=folder, check=False, **options)
    assert done.stdout == "['a', 'b']\n", done.stderr
    return done.stderr


def test_a_damaged_cache_is_mended(tmp_path):
    keys_read(tmp_path, NUMBA_CACHE_DIR=str(tmp_path))
    indexes = list(tmp_path.rglob("*.nbi"))
    for index in indexes:
        index.write_bytes(b"")

    keys_read(tmp_path, NUMBA_CACHE_DIR=str(tmp_path))

    assert indexes
    assert all(index.stat().st_size for index in indexes)


def test_with_no_folder_for_a_cache_there_is_one_warning(tmp_path):
    only_by_setting = {"NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator"}

    warned = keys_read(tmp_path, NUMBA_CACHE_DIR="", **only_by_setting)

    assert warned.count("Set NUMBA_CACHE_DIR") == 1
