"""Runs trials until a budget is spent, in a study that survives the process."""

import contextlib
import dataclasses
import hashlib
import logging
import math
import random
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import optuna
from optuna.trial import FrozenTrial, TrialState

from estimators.errors import ConfigError, DataError, EstimatorsError
from estimators.metrics.names import metric_value
from estimators.training.hooks import Hook
from estimators.training.run import Run
from estimators.tuning.space import Space, overrides
from estimators.tuning.trials import Trials

_logger = logging.getLogger(__name__)
_STUDY_VERSION = 1
# A budget of minutes allows few trials, so the sampler must start to learn from them early.
_RANDOM_TRIALS = 4
# A trial changes so many of the best trial's settings. If it changed all, one would spoil the rest.
_VARIED = 3
_ATTEMPTS = 30
# No trial is pruned before it has had this share of the first trial's evaluations.
_GRACE = 1 / 3


@dataclasses.dataclass(frozen=True)
class Outcome:
    """Where a search stands.

    Attributes:
        first: The score of the config as it stands.
        best: The best score, which the `overrides` gave.
        trials: How many trials have ended.
    """

    first: float
    best: float
    overrides: list[str]
    trials: int


def search(
    trials: Trials,
    space: Space,
    study_path: Path,
    seconds: float,
    most_trials: float,
    show: Callable[[str], None],
) -> Iterator[Outcome]:
    """Yields the outcome so far, at the start of a resumed search and after each trial.

    The budget is a total, so the trials that the study already holds count towards it. The first
    trial is the config as it stands, and always runs to its end. `show` gets a line of progress.
    """
    with _opened(study_path, trials, space) as study:
        if ended := _ended(study):
            _logger.info("Going on after the %d trials in %s.", len(ended), study_path)
            yield _outcome(study)
        while True:
            left = seconds - sum(trial.user_attrs["seconds"] for trial in ended)
            if ended and (left <= 0 or len(ended) >= most_trials):
                return
            if not (trial := _propose(study, space)):
                _logger.info("The space seems to hold nothing more to try.")
                return
            _run_trial(trial, trials, left, show)
            ended = _ended(study)
            _logger.info("%s", _describe(study, trials.metric, seconds))
            yield _outcome(study)


@contextlib.contextmanager
def _opened(path: Path, trials: Trials, space: Space) -> Iterator[optuna.Study]:
    """Gives the file's study for this config, data, metric and space, or else a new one in it."""
    start = trials.start
    facts = [start.root.plain(), start.train_data.fingerprint(), trials.metric, space]
    name = f"v{_STUDY_VERSION}-{hashlib.sha256(repr(facts).encode()).hexdigest()[:16]}"
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(f"{path}.lock", timeout=0))
        except filelock.Timeout:
            raise ConfigError(f"Another search is using {path}. Pass another `--study`.") from None
        study = optuna.create_study(
            storage=_storage(path),
            study_name=name,
            direction="maximize" if trials.higher_is_better else "minimize",
            pruner=optuna.pruners.MedianPruner(n_startup_trials=1),
            load_if_exists=True,
        )
        for _ in study.get_trials(states=[TrialState.WAITING]):
            study.ask()
        for killed in study.get_trials(states=[TrialState.RUNNING]):
            study.tell(killed.number, state=TrialState.FAIL)
        yield study


def _storage(path: Path) -> optuna.storages.BaseStorage:
    import sqlalchemy

    url = sqlalchemy.URL.create("sqlite", database=str(path))
    try:
        return optuna.storages.RDBStorage(url.render_as_string())
    except sqlalchemy.exc.DatabaseError as error:
        raise ConfigError(
            f"{path} cannot be opened as a study: {error.orig}. Pass another `--study`."
        ) from None


def _ended(study: optuna.Study) -> list[FrozenTrial]:
    """Returns the trials that were not interrupted."""
    finished = [trial for trial in study.trials if trial.state.is_finished()]
    return [trial for trial in finished if "seconds" in trial.user_attrs]


def _propose(study: optuna.Study, space: Space) -> optuna.Trial | None:
    """Starts a trial with `overrides` that are new. Returns `None` if it finds no such."""
    distributions = {name: own.distribution for name, own in space.items()}
    tried = [trial.user_attrs["overrides"] for trial in _ended(study)]
    if not tried:
        present = {name: own.present for name, own in space.items() if own.present is not None}
        return _ask(study, space, present, {name: distributions[name] for name in present})
    for attempt in range(_ATTEMPTS):
        # Seeding by the count keeps a resumed search from drawing the same candidates again.
        seed = len(study.trials)
        varied = random.Random(seed).sample(list(space), min(_VARIED + attempt, len(space)))
        kept = {name: value for name, value in study.best_params.items() if name not in varied}
        # Among few choices, TPE would go on proposing the best.
        study.sampler = optuna.samplers.RandomSampler(seed)
        if not attempt:
            study.sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=seed)
        trial = _ask(study, space, kept, distributions)
        if trial.user_attrs["overrides"] not in tried:
            return trial
        study.tell(trial, state=TrialState.FAIL)
    return None


def _ask(
    study: optuna.Study, space: Space, fixed: dict[str, Any], distributions: dict[str, Any]
) -> optuna.Trial:
    study.enqueue_trial(fixed)
    trial = study.ask(distributions)
    trial.set_user_attr("overrides", overrides(space, trial.params))
    return trial


def _run_trial(
    trial: optuna.Trial, trials: Trials, seconds: float, show: Callable[[str], None]
) -> None:
    began = time.monotonic()
    ended = _ended(trial.study)
    grace = _GRACE * len(ended[0].intermediate_values) if ended else math.inf
    watcher = _Watcher(trial, trials.metric, show, grace, began + seconds if ended else math.inf)
    value = None
    try:
        with _quietly(warn=not ended):
            value = _finite(trials.score(trial.user_attrs["overrides"], watcher), trials.metric)
        state = TrialState.COMPLETE
    except optuna.TrialPruned as reason:
        trial.set_user_attr("reason", str(reason))
        state = TrialState.PRUNED
    except EstimatorsError as error:
        if not ended:
            raise
        trial.set_user_attr("reason", f"failed ({error})")
        state = TrialState.FAIL
    trial.set_user_attr("seconds", time.monotonic() - began)
    trial.study.tell(trial, value, state)


def _finite(value: float, metric: str) -> float:
    if not math.isfinite(value):
        raise DataError(f"`{metric}` is {value} on the validation rows. Choose another `--metric`.")
    return value


class _Watcher(Hook):
    """Ends a trial that lags behind the median of the finished ones, or runs out of time."""

    def __init__(
        self,
        trial: optuna.Trial,
        metric: str,
        show: Callable[[str], None],
        grace: float,
        deadline: float,
    ) -> None:
        self._trial = trial
        self._metric = metric
        self._show = show
        self._grace = grace
        self._deadline = deadline
        self._evaluations = 0

    def begin(self, run: Run) -> None:
        self._show("compiling")

    def after_step(self, run: Run) -> None:
        if time.monotonic() > self._deadline:
            raise optuna.TrialPruned("ran out of time")

    def after_evaluation(self, run: Run, metrics: Mapping[str, Any]) -> None:
        value = metric_value(metrics, self._metric)
        self._evaluations += 1
        self._trial.report(value, self._evaluations)
        self._show(f"step {run.step:,}, {self._metric} {value:.5g}")
        if self._evaluations > self._grace and self._trial.should_prune():
            raise optuna.TrialPruned(f"was pruned at step {run.step:,}")


@contextlib.contextmanager
def _quietly(*, warn: bool) -> Iterator[None]:
    """Hides the log of a trial's training. Its warnings would be the same in every trial."""
    logger = logging.getLogger("estimators")
    level = logger.level
    logger.setLevel(logging.WARNING if warn else logging.ERROR)
    try:
        with warnings.catch_warnings(action=None if warn else "ignore"):
            yield
    finally:
        logger.setLevel(level)


def _outcome(study: optuna.Study) -> Outcome:
    ended = _ended(study)
    best = study.best_trial
    return Outcome(ended[0].values[0], study.best_value, best.user_attrs["overrides"], len(ended))


def _describe(study: optuna.Study, metric: str, budget: float) -> str:
    ended = _ended(study)
    last = ended[-1].user_attrs
    result = last.get("reason") or f"gave {metric} {ended[-1].value:.5g}"
    spent = sum(trial.user_attrs["seconds"] for trial in ended) / 60
    clock = f"{spent:.1f} of {budget / 60:g}" if budget < math.inf else f"{spent:.1f}"
    return (
        f"Trial {len(ended)} {result}. The best is {study.best_value:.5g}, after {clock} minutes."
        f"\n  {' '.join(last['overrides']) or 'The config as it stands.'}"
    )
