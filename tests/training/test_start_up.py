"""A second process finds the kernels compiled."""

import json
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
