"""One of two processes, which plays the scene that it is given."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import estimators as es
from estimators.distributed import hosts, watchdog
from tests.scaling.models import BATCH, logits_of, mixed, pair, state_of, table

TIMEOUT = 8
# Shares of 41 and 40 rows: each epoch ends with a step for which process 1 has nothing.
DATA = table(81)
SHUFFLED = es.Dataset(DATA, "y", batch_size=BATCH, epochs=3, shuffle=True)
IN_ORDER = es.Dataset(DATA, "y", batch_size=BATCH)
OWN_ROWS = [[(0, 8), (8, 16), (16, 32)], [(41, 49)]]


class At(es.Hook):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def after_step(self, run):
        if run.step == self.step:
            self.action(run)


class Count(es.Hook):
    def end(self, run):
        self.seen = [run.first_step, run.step, run.examples, run.epoch]


def failure(action):
    try:
        action()
    except (es.EstimatorsError, SystemExit) as error:
        return f"{type(error).__name__}: {error}"


def uninterrupted(folder, me):
    estimator = mixed(folder / "whole").train(SHUFFLED, [count := Count()])
    own = [pair(DATA, *rows) for rows in OWN_ROWS[me]]
    return {
        "count": count.seen,
        "end": state_of(estimator),
        "metrics": estimator.evaluate(IN_ORDER, slice_by="shop"),
        "logits": logits_of(estimator, IN_ORDER),
        "own logits": logits_of(estimator, own),
        "own ids": [found["id"] for found in estimator.predict(own, keep="id")],
    }


def from_own_batches(folder, me):
    own = [pair(DATA, *rows) for rows in OWN_ROWS[me]]
    estimator = mixed(folder / "own").train(own)
    found = {"end": state_of(estimator)}

    def saved():
        return Path(estimator.latest_checkpoint()).name

    batches = [pair(DATA, 0, 8)] * 9
    bad = [*batches[:2], ({**batches[0][0], "x": ["no number"] * 8}, batches[0][1])]
    found["bad input"] = [failure(lambda: estimator.train(bad if me else batches)), saved()]
    estimator.train(batches, [At(7, es.Run.request_stop)] if me else [])
    found["stopped"] = saved()
    hooks = [At(9, lambda run: os.kill(os.getpid(), signal.SIGTERM))] if me else []
    found["signal"] = [failure(lambda: estimator.train(batches, hooks)), saved()]
    found["other data"] = failure(lambda: estimator.train(IN_ORDER.replace(seed=me)))
    found["devices"] = failure(lambda: mixed(devices=2))
    # Only the clock of process 1 ever calls for an evaluation.
    timed = es.EvalSpec(batches[:1], start_delay_secs=0 if me else 1e6, throttle_secs=0)
    metrics, _ = es.train_and_evaluate(estimator, es.TrainSpec(batches[:2]), timed)
    huge = [({**batches[0][0], "x": [3e38, -3e38] * 4}, batches[0][1])] * 9
    found["nan"] = [failure(lambda: estimator.train(huge if me else batches)), saved()]
    return found | {"evaluated": metrics["global_step"]}


def die(run):
    run._manager.store.wait()
    os.kill(os.getpid(), signal.SIGKILL)


def leave_alone(me, scene):
    """One process goes, while the other waits in a call that needs it."""
    hosts.anywhere(False)
    if me == 0 and scene == "coordinator":
        os.kill(os.getpid(), signal.SIGKILL)
    if me == 1:
        with watchdog.needing_others():
            time.sleep(10 * TIMEOUT)


def main(folder, name, address, me, scene):
    es.join_cluster(address, 2, me, timeout_secs=TIMEOUT)
    if scene in ("coordinator", "early"):
        return leave_alone(me, scene)
    if scene == "first":
        found = {"whole": uninterrupted(folder, me), "own": from_own_batches(folder, me)}
        (folder / f"{name}.json").write_text(json.dumps(found))
    hooks = [At(10, die)] if (scene, me) == ("first", 1) else []
    estimator = mixed(folder / "killed", save_checkpoints_steps=4)
    estimator.train(SHUFFLED, [*hooks, count := Count()])
    found = {"count": count.seen, "end": state_of(estimator)}
    (folder / f"{name}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3], int(sys.argv[4]), sys.argv[5])
