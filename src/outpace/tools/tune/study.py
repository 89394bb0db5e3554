"""A study in SQLite, through Optuna: its trials so far, and where to look next."""

from __future__ import annotations

import math
import os
import sqlite3
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

from outpace.tools.tune.space import Dimension, Ladder
from outpace.tools.tune.trials import CUT, Aim, Outcome, Trial
from outpace.utils.files import PARTIAL
from outpace_worker.errors import UsageError

FORMAT = 1
_RANDOM_TRIALS = 4  # Few, since the search begins from settings that someone has thought about.


class Study:
    """Trials that repeat another's settings are kept apart, where the sampler does not see them."""

    def __init__(self, file: os.PathLike[str], terms: dict[str, Any]) -> None:
        """`terms` are stored if it is new. Trials that a crash left running count as cut."""
        self._optuna = optuna = import_optuna()
        path = Path(file)
        if not path.exists():
            self._create(path, terms)
        try:
            self._storage = self._storage_at(file)
            self._search, self._repeats = (
                optuna.load_study(study_name=name, storage=self._storage)
                for name in ("search", "repeats")
            )
            self._notes = self._search.user_attrs
        except Exception as error:
            problem = str(error).strip().splitlines()[0]
            raise UsageError(f"Cannot read {path}: {problem} Choose another --out.") from None
        if self._notes["format"] != FORMAT:
            raise UsageError(f"{path} has format {self._notes['format']}. Upgrade Outpace.")
        self.terms: dict[str, Any] = self._notes["terms"]
        self._running: dict[int, Any] = {}
        self.trials = sorted(self._stored(), key=lambda trial: trial.number)

    def noted(self, key: str) -> Any:
        return self._notes.get(key)

    def note(self, key: str, value: Any) -> None:
        self._notes[key] = value
        self._search.set_user_attr(key, value)

    def search(
        self,
        dimensions: dict[str, Dimension],
        trial_at: Callable[[dict[str, float]], Trial],
        place: dict[str, float] | None = None,
    ) -> Trial:
        """Begin a trial at this place, or at a promising one."""
        # A seed for each draw, or a resumed study would try its first places again.
        seed = (self.terms["seed"] + len(self.trials)) % 2**32
        self._search.sampler = self._optuna.samplers.TPESampler(
            n_startup_trials=_RANDOM_TRIALS, seed=seed, multivariate=True, constant_liar=True
        )
        if place is not None:
            self._search.enqueue_trial(place)
        theirs = self._search.ask({key: self._spread(each) for key, each in dimensions.items()})
        return self._begin(theirs, trial_at(theirs.params))

    def repeat(self, trial: Trial) -> Trial:
        return self._begin(self._repeats.ask(), trial)

    def end(self, trial: Trial, outcome: Outcome, aim: Aim) -> None:
        trial.outcome, theirs = outcome, self._running.pop(trial.number)
        theirs.set_user_attr("outcome", asdict(outcome))
        score, states = aim.score(outcome), self._optuna.trial.TrialState
        if not math.isfinite(score):
            theirs.study.tell(theirs, state=states.FAIL)
        elif aim.is_whole(outcome):
            theirs.study.tell(theirs, score)
        else:
            theirs.report(score, 0)  # The sampler ranks pruned trials by this.
            theirs.study.tell(theirs, state=states.PRUNED)

    def close(self) -> None:
        self._storage.remove_session()
        self._storage.engine.dispose()

    def _begin(self, theirs: Any, trial: Trial) -> Trial:
        theirs.set_user_attr("trial", asdict(trial))
        self._running[trial.number] = theirs
        self.trials.append(trial)
        return trial

    def _stored(self) -> list[Trial]:
        trials, states = [], self._optuna.trial.TrialState
        for theirs in (*self._search.trials, *self._repeats.trials):
            if not theirs.state.is_finished():
                self._storage.set_trial_state_values(theirs._trial_id, states.FAIL)
            if "trial" in theirs.user_attrs:
                outcome = Outcome(**theirs.user_attrs.get("outcome", {"stopped_by": CUT}))
                trials.append(Trial(**theirs.user_attrs["trial"] | {"outcome": outcome}))
        return trials

    def _create(self, path: Path, terms: dict[str, Any]) -> None:
        """Under another name, so that a kill leaves no half of one."""
        for leftover in path.parent.glob(f"{path.name}{PARTIAL}*"):
            leftover.unlink()
        partial = path.with_name(path.name + PARTIAL)
        self._storage = self._storage_at(partial)
        for name in ("repeats", "search"):
            study = self._optuna.create_study(
                storage=self._storage, study_name=name, direction="maximize"
            )
        study.set_user_attr("format", FORMAT)
        study.set_user_attr("terms", terms)
        self.close()
        partial.replace(path)

    def _storage_at(self, path: os.PathLike[str]) -> Any:
        # A connection of our own, since a URL cannot hold every path, and a new one each time,
        # since the folder may be moved.
        connect = {"creator": lambda: sqlite3.connect(path, timeout=30), "pool_recycle": 0}
        return self._optuna.storages.RDBStorage("sqlite:///study", connect)

    def _spread(self, dimension: Dimension) -> Any:
        kinds = self._optuna.distributions
        if isinstance(dimension, Ladder):
            return kinds.IntDistribution(0, len(dimension.rungs) - 1)
        kind = kinds.IntDistribution if dimension.is_whole else kinds.FloatDistribution
        return kind(dimension.low, dimension.high, log=dimension.is_by_ratios)


def is_ours(path: Path) -> bool:
    """Asked without Optuna, which would add its tables to a database of the user's."""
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
        raise UsageError("`outpace tune` needs Optuna. Run: pip install optuna") from None
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    return optuna
