"""The Optuna study: it stores the trials in SQLite, proposes settings and prunes trials."""

from __future__ import annotations

import math
import os
import sqlite3
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from outpace.tools.tune.space import Choices, Dimension
from outpace.tools.tune.trials import INTERRUPTED, SEARCH, Objective, Outcome, Trial, TrialProgress
from outpace.utils.files import PARTIAL, rename
from outpace_worker.errors import UsageError

FORMAT = 1
_RANDOM_TRIALS = 4  # Few, because the first trials already have reasonable settings.
_KEPT_PERCENT = 75.0  # The median would prune too many good trials, because returns are noisy.
_COMPLETE_TRIALS_BEFORE_PRUNING = 2
_WARM_UP_SHARE = 1 / 3
# The pruner's steps are points in training time, which may be under a second or many hours.
_FIRST_STEP_SECONDS, _STEP_RATIO = 0.1, 1.3


class Study:
    """Reruns go in a second Optuna study, `repeats`, so that the sampler does not see them."""

    def __init__(self, path: os.PathLike[str], terms: dict[str, Any]) -> None:
        """Open the study, or create it with `terms`, which say what is searched."""
        self._optuna = optuna = import_optuna()
        if not os.path.exists(path):
            _create(Path(path), terms)
        try:
            storage = _storage(path)
            self._search = optuna.load_study(study_name="search", storage=storage)
            self._repeats = optuna.load_study(study_name="repeats", storage=storage)
        except Exception as error:
            problem = str(error).strip().splitlines()[0]
            raise UsageError(f"Cannot read {path}: {problem} Choose another --out.") from None
        if self.get("format") != FORMAT:
            raise UsageError(f"{path} has format {self.get('format')}. Upgrade Outpace.")
        self.terms: dict[str, Any] = self.get("terms")
        stored = self._load_trials(self._search) + self._load_trials(self._repeats)
        self.trials = sorted(stored, key=lambda trial: trial.number)
        self._running: dict[int, Any] = {}  # Optuna's trials, by our trial numbers.
        self._last_steps: dict[int, int] = {}

    def get(self, key: str) -> Any:
        return self._search.user_attrs.get(key)

    def set(self, key: str, value: Any) -> None:
        self._search.set_user_attr(key, value)

    def ask(
        self,
        dimensions: dict[str, Dimension],
        make_trial: Callable[[dict[str, float]], Trial],
        params: dict[str, float] | None = None,
    ) -> Trial:
        """Begin a trial with these parameters, or with those that the sampler proposes."""
        # Each trial has its own seed, or a resumed study would propose its first trials again.
        seed = (self.terms["seed"] + len(self.trials)) % 2**32
        self._search.sampler = self._optuna.samplers.TPESampler(
            n_startup_trials=_RANDOM_TRIALS, seed=seed, multivariate=True, constant_liar=True
        )
        if params is not None:
            self._search.enqueue_trial(params)
        asked = self._search.ask({key: self._distribution(d) for key, d in dimensions.items()})
        return self._begin(make_trial(asked.params), asked)

    def rerun(self, trial: Trial) -> Trial:
        return self._begin(trial, self._repeats.ask())

    def should_prune(self, trial: Trial, progress: TrialProgress, expected_seconds: float) -> bool:
        """Record a trial's progress, and return whether the pruner wants to stop the trial."""
        step = _step_at(progress.seconds)
        is_new_step = step > self._last_steps.get(trial.number, 0)
        if trial.is_rerun or progress.mean_return is None or not is_new_step:
            return False
        self._last_steps[trial.number] = step
        self._running[trial.number].report(progress.mean_return, step)
        self._search.pruner = self._optuna.pruners.PercentilePruner(
            _KEPT_PERCENT,
            n_startup_trials=_COMPLETE_TRIALS_BEFORE_PRUNING,
            n_warmup_steps=_step_at(_WARM_UP_SHARE * expected_seconds),
        )
        return trial.role == SEARCH and bool(self._running[trial.number].should_prune())

    def end(self, trial: Trial, outcome: Outcome, objective: Objective) -> None:
        trial.outcome = outcome
        running, states = self._running.pop(trial.number), self._optuna.trial.TrialState
        running.set_user_attr("outcome", asdict(outcome))
        is_complete, value = objective.score(outcome)
        if is_complete:
            running.study.tell(running, value)
        elif math.isfinite(value) and not trial.was_interrupted:
            running.study.tell(running, state=states.PRUNED)
        else:
            running.study.tell(running, state=states.FAIL)

    def _begin(self, trial: Trial, optuna_trial: Any) -> Trial:
        optuna_trial.set_user_attr("trial", asdict(trial))
        self._running[trial.number] = optuna_trial
        self.trials.append(trial)
        return trial

    def _load_trials(self, study: Any) -> list[Trial]:
        """Read the stored trials. Those that a crash left running count as interrupted."""
        trials, states = [], self._optuna.trial.TrialState
        for stored in study.trials:
            if stored.state == states.RUNNING:
                study.tell(stored.number, state=states.FAIL)
            if "trial" in stored.user_attrs:
                trial = _from_stored(Trial, stored.user_attrs["trial"])
                outcome = stored.user_attrs.get("outcome", {"stopped_by": INTERRUPTED})
                trial.outcome = _from_stored(Outcome, outcome)
                trials.append(trial)
        return trials

    def _distribution(self, dimension: Dimension) -> Any:
        kinds = self._optuna.distributions
        if isinstance(dimension, Choices):
            return kinds.IntDistribution(0, len(dimension.values) - 1)
        kind = kinds.IntDistribution if dimension.is_integer else kinds.FloatDistribution
        return kind(dimension.low, dimension.high, log=dimension.is_log_scale)


def is_study(path: Path) -> bool:
    """Check the file without Optuna, which would add its tables to a database of the user's."""
    query = "SELECT 1 FROM study_user_attributes WHERE key = 'terms'"
    try:
        with closing(sqlite3.connect(path, timeout=30)) as database:
            return database.execute(query).fetchone() is not None
    except sqlite3.Error:
        return False


def import_optuna() -> Any:
    try:
        import optuna
    except ImportError:
        raise UsageError('`outpace tune` needs Optuna. Run: pip install "optuna<6"') from None
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    return optuna


def _create(path: Path, terms: dict[str, Any]) -> None:
    """Create the file under another name first, so that a kill cannot leave half a study."""
    partial = path.with_name(path.name + PARTIAL)
    for leftover in path.parent.glob(f"{partial.name}*"):
        leftover.unlink()
    optuna, storage = import_optuna(), _storage(partial)
    optuna.create_study(storage=storage, study_name="repeats", direction="maximize")
    search = optuna.create_study(storage=storage, study_name="search", direction="maximize")
    search.set_user_attr("format", FORMAT)
    search.set_user_attr("terms", terms)
    rename(partial, path)


def _storage(path: os.PathLike[str]) -> Any:
    from sqlalchemy.pool import NullPool

    # A URL cannot hold every path. Connections are not pooled, because the folder may be moved.
    engine = {"creator": lambda: sqlite3.connect(path, timeout=30), "poolclass": NullPool}
    return import_optuna().storages.RDBStorage("sqlite:///study", engine)


def _from_stored(kind: type[Any], stored: dict[str, Any]) -> Any:
    """Build a dataclass. Studies of the first release have more keys than it has fields."""
    return kind(**{f.name: stored[f.name] for f in fields(kind) if f.name in stored})


def _step_at(seconds: float) -> int:
    return math.ceil(math.log(max(1.0, seconds / _FIRST_STEP_SECONDS), _STEP_RATIO))
