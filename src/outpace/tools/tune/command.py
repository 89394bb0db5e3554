"""`tune`: check what was asked for, open or make the study, search, and write the winner down."""

from __future__ import annotations

import itertools
import json
import logging
import os
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

from outpace.config import defaults, files, stored, values
from outpace.config.files import PathLike
from outpace.config.schema import Config, Settings
from outpace.planner.scout import InspectedEnv
from outpace.run.folder import LOCK, RunFolder
from outpace.tools.tune.pool import Lanes, room_for
from outpace.tools.tune.report import StudyReport
from outpace.tools.tune.schedule import Schedule
from outpace.tools.tune.search import Search
from outpace.tools.tune.space import Space, read_dimensions, without_the_searched
from outpace.tools.tune.study import Study, import_optuna, is_ours
from outpace.tools.tune.trials import Aim, Outcome
from outpace.training.learner_setup import inherit
from outpace.training.session import prepared
from outpace.training.settings import Pairs
from outpace.utils.files import PARTIAL, replace_file
from outpace.utils.format import counted, duration
from outpace.utils.machine import usable_cores
from outpace_worker.errors import OutpaceError, UsageError

# Trials of full length in a budget. Those with a target mostly end far sooner.
_TRIALS, _TRIALS_WITH_A_TARGET, _FEWEST_TRIALS = 25, 8, 4
_OF_THE_MACHINE = ("python", "ray")  # They may change from one session to the next.

log = logging.getLogger("outpace")


@dataclass(frozen=True)
class Options:
    """Those that `train` lacks, as they were typed."""

    space: Pairs | None
    only: bool
    trial_time: str | None
    jobs: str | None


def tune(
    given: dict[str, Any], out: PathLike | None, options: Options, began: float
) -> StudyReport:
    given, budget = _checked(given)
    trial_seconds = _parsed("--trial-time", values.duration, options.trial_time)
    if trial_seconds and trial_seconds * _FEWEST_TRIALS > budget:
        raise UsageError(
            f"--time {duration(budget)} is too short for {_FEWEST_TRIALS} trials of "
            f"{duration(trial_seconds)}. Raise --time, or lower --trial-time."
        )
    jobs = _parsed("--jobs", values.count(), options.jobs)
    if jobs and jobs > usable_cores():
        raise UsageError(
            f"Each trial needs a core of its own. Give --jobs {usable_cores()} or less."
        )
    launching = prepared(inherit(given)[1] if given.get("init_from") else given)[0]
    own = read_dimensions(files.pairs(options.space, "--space"), launching.algo)
    if options.only and not own:
        raise UsageError("--only searches the settings that --space names. Name at least one.")
    import_optuna()
    folder = RunFolder.new_for(given["env"], "-tuning") if out is None else RunFolder(out)
    _refuse_if_occupied(folder)

    asked = {key: value for key, value in given.items() if key not in _OF_THE_MACHINE}
    asked |= {"--space": {key: str(each) for key, each in own.items()}, "--only": options.only}
    usual_count = _TRIALS if given.get("until_return") is None else _TRIALS_WITH_A_TARGET
    terms = {
        "asked": json.loads(json.dumps(asked, default=str)),
        "seed": launching.seed,
        "trial_seconds": trial_seconds or float(f"{budget / usual_count:.2g}"),
    }
    with ExitStack() as stack:
        lanes = stack.enter_context(closing(Lanes()))
        inspected = lanes.scout(launching)
        first = _resolved(launching, inspected)
        usual = _resolved(without_the_searched(launching, first), inspected)
        stack.enter_context(folder.locked())
        study = stack.enter_context(closing(Study(folder.following(folder.study), terms)))
        _require_the_same(folder, study.terms, terms, trial_seconds)

        aim = Aim(given.get("until_return"), study.terms["trial_seconds"])
        given |= {"time": aim.trial_seconds} if aim.target is None else {}
        space = Space(given, first, usual, own, options.only)
        wants_defaults = space.defaults()[0] != space.first()[0]
        schedule = Schedule(study.trials, aim, budget, wants_defaults)

        def count_lanes(outcome: Outcome) -> int:
            count, why = (jobs, "of --jobs") if jobs else room_for(outcome, inspected, launching)
            how = f"{count} at a time, on cores of their own" if count > 1 else "one at a time"
            log.info("Trials run %s%s.", how, f", since {why}" * (count == 1 and not jobs))
            return count

        search = Search(folder, study, space, schedule, lanes, count_lanes, began)
        log.info("%s", _opening(folder, space, schedule, search.seconds))
        stopped_by = search.run()
        if schedule.first is None:
            if stopped_by == "signal":
                raise KeyboardInterrupt
            raise OutpaceError(
                f"The first trial did not end within {duration(budget)}. Raise --time."
            )
        report = StudyReport.of(folder.path, schedule, search.seconds, stopped_by, len(lanes))
        chosen = space.whole(report.settings)
        chosen.pop("time", None)  # A trial's, which is no length for a run.
        _write_config(folder, study, stored.text_of(chosen))
        replace_file(folder.summary, report.to_json() + "\n")
        return report


def _write_config(folder: RunFolder, study: Study, text: str) -> None:
    """One that the user has edited since it was written is kept."""
    old = folder.config.read_bytes() if folder.config.exists() else b""
    if old and old.decode(errors="replace") not in (text, study.noted("config")):
        names = (folder.path / f"config.old-{number}.yaml" for number in itertools.count(1))
        kept = folder.config.rename(next(name for name in names if not name.exists()))
        log.warning("The study's earlier config.yaml is now %s", kept)
    replace_file(folder.config, text)
    study.note("config", text)


def _checked(given: dict[str, Any]) -> tuple[dict[str, Any], float]:
    """The settings of every trial, with code named from any directory, and the budget."""
    if given.get("env") is None:
        raise UsageError("Say which env to tune for: a Gymnasium id, or file.py:Name.")
    if not given.get("time"):
        raise UsageError("Say how long the whole search may take, as in --time 10m.")
    given = stored.with_absolute_names(given)
    return {key: value for key, value in given.items() if key != "time"}, given["time"]


def _parsed(option: str, parse: values.Parse, text: str | None) -> Any:
    return None if text is None else values.checked(option, parse, text)


def _resolved(settings: Settings, inspected: InspectedEnv) -> Config:
    fixed_count = None if settings.ray else inspected.fixed_count
    return defaults.resolve(settings, inspected.spec, fixed_count, inspected.is_atari)


def _refuse_if_occupied(folder: RunFolder) -> None:
    if folder.path.exists() and not (folder.holds_a_study() and is_ours(folder.study)):
        leftovers = (LOCK, folder.study.name + PARTIAL)  # Of a study killed as it began.
        names = os.listdir(folder.path) if folder.path.is_dir() else [folder.path.name]
        if not all(name.startswith(leftovers) for name in names):
            raise UsageError(
                f"{folder.path} is not empty, and holds no study that `outpace tune` can read. "
                "Choose another --out."
            )


def _require_the_same(
    folder: RunFolder, saved: Mapping[str, Any], terms: Mapping[str, Any], trial_time: float | None
) -> None:
    theirs, ours = dict(saved["asked"]), dict(terms["asked"])
    if trial_time:
        theirs["--trial-time"], ours["--trial-time"] = saved["trial_seconds"], trial_time
    for key in theirs | ours:
        is_code = key in stored.CODE_KEYS and key in ours
        if not (
            stored.agrees(key, ours[key], theirs) if is_code else ours.get(key) == theirs.get(key)
        ):
            raise UsageError(
                f"{folder.path} holds a study with {key}={theirs.get(key)!r}, not "
                f"{ours.get(key)!r}. Use the same settings, or another --out."
            )


def _opening(folder: RunFolder, space: Space, schedule: Schedule, seconds: float) -> str:
    aim, each = schedule.aim, duration(schedule.aim.trial_seconds)
    wanted = f"give the most return in {each}"
    if aim.target is not None:
        wanted = f"reach a return of {aim.target:g} soonest, within {each}"
    lines = [f"Searching for {duration(schedule.budget)}, for settings that {wanted}:"]
    lines += [f"  {key:<21}{dimension}" for key, dimension in space.dimensions.items()]
    if schedule.trials:
        lines.append(
            f"Going on after {counted(len(schedule.trials), 'trial')} and {duration(seconds)}."
        )
    return "\n".join([*lines, f"The study is in {folder.path}"])
