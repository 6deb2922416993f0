"""`estimators train` in two real processes, over gloo on loopback."""

import json
import subprocess
import sys

import pytest

from tests.scaling import launch

CONFIG = """
model_dir: model
data: {train: rows.csv, label: y, batch_size: 4}
columns:
  id: {type: identity, num_buckets: 9}
model: {type: LinearRegressor}
run: {min_sharded_rows: 2}
"""


def test_standard_output_has_one_json_object_and_only_process_0_logs(tmp_path):
    (tmp_path / "model.yaml").write_text(CONFIG)
    (tmp_path / "rows.csv").write_text("id,y\n" + "".join(f"{i},{i}\n" for i in range(8)))
    command = [sys.executable, "-m", "estimators", "train", "model.yaml", "--json"]
    command += ["--coordinator", launch.free_address(), "--processes", "2", "--process-id"]
    processes = []
    for me in "01":
        with (tmp_path / f"{me}.out").open("w") as out, (tmp_path / f"{me}.log").open("w") as log:
            options = {"cwd": tmp_path, "env": launch.environment(1), "stdout": out, "stderr": log}
            processes.append(subprocess.Popen([*command, me], **options))

    statuses = launch.finish(processes)

    outputs, logs = (
        [(tmp_path / f"{me}.{end}").read_text() for me in "01"] for end in ("out", "log")
    )
    assert statuses == [0, 0], logs
    assert json.loads(outputs[0])["label/mean"] == pytest.approx(3.5)
    assert outputs[1] == ""
    assert [line for line in logs[1].splitlines() if not line.startswith("[Gloo]")] == []
