"""Saves a few steps and adds two versions, as a process that tests can watch, pause and kill."""

import sys

import numpy as np

from estimators.checkpoint import Store, write_checkpoint


def arrays(step):
    return {"table": np.full((50, 4), step, np.float32), "global_step": np.array(step)}


def train(url):
    with Store(url, keep=1).writing() as store:
        for step in (1, 2, 2):
            store.save(step, arrays(step), {})
            store.keep_as(step, "best")


def fill(folder):
    write_checkpoint(folder / "weights", arrays(7), {})
    (folder / "export.json").write_text("{}")


def export(url):
    from estimators.export.versions import add_version

    add_version(url, fill)
    add_version(url, fill)


if __name__ == "__main__":
    {"train": train, "export": export}[sys.argv[1]](sys.argv[2])
