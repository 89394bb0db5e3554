"""`outpace tune`: check the options, open or create the study, search, and save the result."""

from __future__ import annotations

import itertools
import json
import logging
import os
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import Any

from outpace.config import defaults, files, stored, values
from outpace.config.files import PathLike
from outpace.config.schema import Config, Settings, refuse_what_would_be_ignored
from outpace.planner.inspection import InspectedEnv
from outpace.run.folder import LOCK, RunFolder
from outpace.tools.tune.parallel import assign_cores
from outpace.tools.tune.pool import TrialPool
from outpace.tools.tune.report import StudyReport
from outpace.tools.tune.schedule import Schedule
from outpace.tools.tune.search import Search
from outpace.tools.tune.space import Space, read_dimensions, without_the_searched
from outpace.tools.tune.study import Study, import_optuna, is_study
from outpace.tools.tune.trials import NOT_COMPARABLE, Objective
from outpace.training.learner_setup import inherit
from outpace.training.session import prepare_settings
from outpace.training.user_settings import Pairs
from outpace.utils.files import PARTIAL, replace_file
from outpace.utils.format import counted, duration
from outpace.utils.machine import usable_cores
from outpace_worker.errors import OutpaceError, UsageError

# How many full-length trials fit in the budget. Most trials with a target end much sooner.
_TRIALS, _TRIALS_WITH_A_TARGET, _MIN_TRIALS = 25, 8, 4
_MAY_CHANGE_ON_RESUME = ("python", "ray")

log = logging.getLogger("outpace")


@dataclass(frozen=True)
class Options:
    """The options that `train` does not have, as they were typed."""

    space: Pairs | None
    only: bool
    trial_time: str | None
    jobs: str | None


def tune(
    user_settings: dict[str, Any], out: PathLike | None, options: Options, began: float
) -> StudyReport:
    user_settings, budget = _settings_and_budget(user_settings)
    trial_seconds, jobs = _trial_seconds_and_jobs(options, budget)
    settings = prepare_settings(inherit(user_settings)[1])[0]
    dimensions = read_dimensions(files.pairs(options.space, "--space"))
    if options.only and not dimensions:
        raise UsageError("--only searches the settings that --space names. Name at least one.")
    searched = dict.fromkeys(dimensions, True)
    refuse_what_would_be_ignored(settings.updated(**searched))
    import_optuna()
    folder = RunFolder.new_for(user_settings["env"], "-tuning") if out is None else RunFolder(out)
    _refuse_if_occupied(folder)

    asked = {key: value for key, value in user_settings.items() if key not in _MAY_CHANGE_ON_RESUME}
    asked |= {"--space": {key: str(d) for key, d in dimensions.items()}, "--only": options.only}
    trials = _TRIALS if user_settings.get("until_return") is None else _TRIALS_WITH_A_TARGET
    terms = {
        "asked": json.loads(json.dumps(asked, default=str)),
        "seed": settings.seed,
        "trial_seconds": trial_seconds or float(f"{budget / trials:.2g}"),
    }
    with ExitStack() as stack:
        pool = stack.enter_context(closing(TrialPool()))
        inspected = pool.inspect_env(settings)
        if inspected.spec.policies or (inspected.spec.has_two_sides and settings.self_play):
            raise UsageError(NOT_COMPARABLE)
        # Trials must not differ in their algorithm, so the planner does not choose it.
        user_settings["algo"] = defaults.algos_for(settings.updated(**searched), inspected.spec)[0]
        settings = settings.updated(algo=user_settings["algo"])
        first_config = _resolve(settings, inspected)
        default_config = _resolve(without_the_searched(settings, first_config), inspected)
        stack.enter_context(folder.locked())
        study = Study(folder.following(folder.study), terms)
        _require_same_terms(folder, study.terms, terms, trial_seconds)

        objective = Objective(user_settings.get("until_return"), study.terms["trial_seconds"])
        if objective.target is None:
            user_settings["time"] = objective.trial_seconds
        has_images = bool(inspected.spec.images)
        space = Space(
            user_settings, first_config, default_config, dimensions, options.only, has_images
        )
        tries_defaults = space.defaults()[0] != space.first()[0]
        schedule = Schedule(study.trials, objective, budget, tries_defaults)
        cores_for = partial(assign_cores, jobs, inspected, settings)
        return _search_and_save(Search(folder, study, space, schedule, pool, cores_for, began))


def _search_and_save(search: Search) -> StudyReport:
    folder, schedule = search.folder, search.schedule
    log.info("%s", _banner(search))
    stopped_by = search.run()
    if schedule.first is None:
        if stopped_by == "signal":
            raise KeyboardInterrupt
        raise OutpaceError(
            f"The first trial did not end within {duration(schedule.budget)}. Raise --time."
        )
    jobs = len(search.pool.workers)
    report = StudyReport.of(folder.path, schedule, search.seconds, stopped_by, jobs)
    chosen = search.space.all_settings(report.settings)
    chosen.pop("time", None)  # That is a trial's time, which is too short for a real run.
    _write_config(folder, search.study, stored.text_of(chosen))
    replace_file(folder.summary, report.to_json() + "\n")
    return report


def _write_config(folder: RunFolder, study: Study, text: str) -> None:
    """Write config.yaml. If the user has edited the earlier one, keep that under another name."""
    old = folder.config.read_bytes() if folder.config.exists() else b""
    if old and old.decode(errors="replace") not in (text, study.get("config")):
        names = (folder.path / f"config.old-{number}.yaml" for number in itertools.count(1))
        kept = folder.config.rename(next(name for name in names if not name.exists()))
        log.warning("The study's earlier config.yaml is now %s", kept)
    replace_file(folder.config, text)
    study.set("config", text)


def _settings_and_budget(user_settings: dict[str, Any]) -> tuple[dict[str, Any], float]:
    """Return the settings that all trials share, and the seconds for the whole study."""
    if user_settings.get("env") is None:
        raise UsageError("Say which env to tune for: a Gymnasium id, or file.py:Name.")
    if not user_settings.get("time"):
        raise UsageError("Say how long the whole search may take, as in --time 10m.")
    shared = dict(stored.with_absolute_names(user_settings))
    budget = shared.pop("time")
    return shared, budget


def _trial_seconds_and_jobs(options: Options, budget: float) -> tuple[float | None, int | None]:
    trial_seconds = _parse("--trial-time", values.duration, options.trial_time)
    if trial_seconds and trial_seconds * _MIN_TRIALS > budget:
        raise UsageError(
            f"--time {duration(budget)} is too short for {_MIN_TRIALS} trials of "
            f"{duration(trial_seconds)}. Raise --time, or lower --trial-time."
        )
    jobs = _parse("--jobs", values.count(), options.jobs)
    if jobs and jobs > usable_cores():
        raise UsageError(
            f"Each trial needs a core of its own. Give --jobs {usable_cores()} or less."
        )
    return trial_seconds, jobs


def _parse(option: str, parse: values.Parse, text: str | None) -> Any:
    return None if text is None else values.checked(option, parse, text)


def _resolve(settings: Settings, inspected: InspectedEnv) -> Config:
    fixed_num_envs = None if settings.ray else inspected.fixed_num_envs
    return defaults.resolve(settings, inspected.spec, fixed_num_envs, inspected.is_atari)


def _refuse_if_occupied(folder: RunFolder) -> None:
    if folder.path.exists() and not (folder.holds_a_study() and is_study(folder.study)):
        leftovers = (LOCK, folder.study.name + PARTIAL)  # From a study killed at its start.
        names = os.listdir(folder.path) if folder.path.is_dir() else [folder.path.name]
        if not all(name.startswith(leftovers) for name in names):
            raise UsageError(
                f"{folder.path} is not empty, and holds no study that `outpace tune` can read. "
                "Choose another --out."
            )


def _require_same_terms(
    folder: RunFolder, saved: Mapping[str, Any], terms: Mapping[str, Any], trial_time: float | None
) -> None:
    old, new = dict(saved["asked"]), dict(terms["asked"])
    if trial_time:
        old["--trial-time"], new["--trial-time"] = saved["trial_seconds"], trial_time
    for key in old | new:
        if key in stored.CODE_KEYS and key in new:
            is_same = stored.agrees(key, new[key], old)
        else:
            is_same = new.get(key) == old.get(key)
        if not is_same:
            raise UsageError(
                f"{folder.path} holds a study with {key}={old.get(key)!r}, not "
                f"{new.get(key)!r}. Use the same settings, or another --out."
            )


def _banner(search: Search) -> str:
    objective, trials = search.schedule.objective, search.schedule.trials
    trial_time = duration(objective.trial_seconds)
    goal = f"give the most return in {trial_time}"
    if objective.target is not None:
        goal = f"reach a return of {objective.target:g} soonest, within {trial_time}"
    lines = [f"Searching for {duration(search.schedule.budget)}, for settings that {goal}:"]
    lines += [f"  {key:<21}{dimension}" for key, dimension in search.space.dimensions.items()]
    if trials:
        done = counted(len(trials), "trial")
        lines.append(f"Resuming after {done} and {duration(search.seconds)}.")
    return "\n".join([*lines, f"The study is in {search.folder.path}"])
