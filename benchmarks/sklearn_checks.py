"""All of scikit-learn's estimator checks, on `Classifier` and `Regressor`.

    python -m benchmarks.sklearn_checks [CHECK ...] [--small]

Every fit compiles a model, so they take minutes, and the tests run only some of them. The status is
1 if a check fails.
"""

import argparse
import collections
import time
import traceback
import unittest
import warnings

from sklearn.utils.estimator_checks import estimator_checks_generator

from estimators.sklearn import Classifier, Regressor

SMALL = {"hidden_units": [16], "settings": {"model.members": 2, "train.max_steps": 100}}


def outcome_of(check, estimator) -> str:
    try:
        with warnings.catch_warnings(action="ignore"):
            check(estimator)
    except unittest.SkipTest:
        return "skipped"
    except Exception:
        traceback.print_exc()
        return "failed"
    return "passed"


def main() -> bool:
    parser = argparse.ArgumentParser()
    parser.add_argument("checks", nargs="*", help="Runs only those with these names.")
    parser.add_argument("--small", action="store_true", help="Trains less than the default does.")
    given = parser.parse_args()
    arguments = SMALL if given.small else {}
    counts = collections.Counter()
    for model in (Classifier(**arguments), Regressor(**arguments)):
        for estimator, check in estimator_checks_generator(model):
            name = check.func.__name__
            if given.checks and name not in given.checks:
                continue
            start = time.process_time()
            outcome = outcome_of(check, estimator)
            counts[outcome] += 1
            seconds = time.process_time() - start
            print(f"{type(model).__name__} {name} {outcome} in {seconds:.1f} s", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.items()))
    return counts["passed"] > 0 and not counts["failed"]


if __name__ == "__main__":
    raise SystemExit(not main())
