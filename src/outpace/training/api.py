"""`train` and `resume`: find the run's folder and settings, and start a session if needed."""

from __future__ import annotations

import logging
from dataclasses import replace
from time import perf_counter
from typing import Any, TypeVar, overload

from outpace.config.files import PathLike
from outpace.config.merge import LIMITS
from outpace.config.schema import Settings
from outpace.run.budget import Budget
from outpace.run.checkpoints import Checkpoint
from outpace.run.folder import RunFolder
from outpace.run.progress import Progress
from outpace.run.summary import Run
from outpace.training import resume_settings
from outpace.training.seed_processes import SeedProcesses
from outpace.training.seeds import Group, open_group, settings_for
from outpace.training.session import SessionOptions, run_session
from outpace.training.user_settings import Pairs, merge_settings
from outpace.utils import logs
from outpace.utils.files import replace_file
from outpace_worker.errors import UsageError

Result = TypeVar("Result", bound=Run | Group)

log = logging.getLogger("outpace")


@overload
def train(env: Any = None, *, seeds: int | str, **settings: Any) -> Group: ...
@overload
def train(env: Any = None, **settings: Any) -> Run: ...
def train(
    env: Any = None,
    *,
    out: PathLike | None = None,
    resume: bool = False,
    config: PathLike | None = None,
    env_arg: Pairs | None = None,
    set: Pairs | None = None,
    quiet: bool = False,
    watch: bool = False,
    **settings: Any,
) -> Run | Group:
    """Train a policy and return the run's summary. With `seeds`, return a group of them.

    `env` is an id, a name such as "file.py:Name", a class, a function that makes an env, or an
    env. Every key of `outpace settings` is a keyword here, and overrides the `config` file.
    With `resume`, a run already in `out` is continued, or returned if it is done. `watch` serves
    a live page and prints its address. A signal saves the run and raises KeyboardInterrupt.
    """
    options = SessionOptions(perf_counter(), watch, is_in_script=True)
    with logs.showing(quiet):
        user_settings = merge_settings(config, set, env_arg, {"env": env, **settings})
        return _report(start(user_settings, out, resume, options))


def resume(
    run: PathLike,
    *,
    env_arg: Pairs | None = None,
    set: Pairs | None = None,
    quiet: bool = False,
    watch: bool = False,
    **settings: Any,
) -> Run:
    """Continue a run from its latest checkpoint, with any settings that should change.

    `steps` is the new total, and `time` is for this session. `env`, `env_arg`, `callback`,
    `encoder` and `expert` supply the objects that the run's config.yaml cannot name. `ray` moves
    the run to another cluster, or with "none" to this machine.
    """
    options = SessionOptions(perf_counter(), watch, is_in_script=True)
    with logs.showing(quiet):
        return _report(resume_run(run, merge_settings(None, set, env_arg, settings), options))


def start(
    user_settings: dict[str, Any], out: PathLike | None, resume: bool, options: SessionOptions
) -> Run | Group:
    """Start a new run. With `resume`, continue the run in `out` if there is one."""
    if resume and out is None:
        raise UsageError("--resume needs --out, to know which run to continue.")
    if user_settings.get("seeds"):
        return _train_seeds(user_settings, out, resume, options)
    folder = RunFolder.new_for(user_settings.get("env")) if out is None else RunFolder(out)
    return _start_one(folder, user_settings, resume, options)


def _train_seeds(
    user_settings: dict[str, Any], out: PathLike | None, resume: bool, options: SessionOptions
) -> Group:
    group = open_group(user_settings, out, resume)
    _require_env(settings_for(group, 0, user_settings))
    if not options.is_in_script:
        return SeedProcesses(group, user_settings, options.watch).run()
    runs: list[Run] = []
    for index in range(user_settings["seeds"]):  # In this process, where the script's objects are.
        settings = settings_for(group, index, user_settings)
        runs.append(_start_one(group.seed(index), settings, True, options))
        if runs[-1].stopped_by == "signal":
            return Group(group.path, runs, is_interrupted=True)
        options = options._replace(began=perf_counter())
    return Group(group.path, runs)


def _require_env(user_settings: dict[str, Any]) -> None:
    if user_settings.get("env") is None:
        raise UsageError("Say which env to train on: a Gymnasium id, or file.py:Name.")


def _start_one(
    folder: RunFolder, user_settings: dict[str, Any], resume: bool, options: SessionOptions
) -> Run:
    if resume and folder.holds_a_run():
        return _rerun(folder, user_settings, options)
    _require_env(user_settings)
    folder.refuse_if_occupied()
    return run_session(folder, user_settings, None, options, new=True)


def resume_run(run: PathLike, user_settings: dict[str, Any], options: SessionOptions) -> Run:
    folder = RunFolder(run)
    saved = folder.runnable_settings()
    with folder.locked(), folder.hinting_at_directory():
        checkpoint, progress = _latest_checkpoint(folder)
        settings = resume_settings.for_resume(saved, user_settings, progress)
        if reason := Budget.of(Settings.of(settings), progress).spent(progress):
            if unused := [key for key in user_settings if key not in LIMITS]:
                log.warning("No step is left, so these were not saved: %s.", ", ".join(unused))
            return _already_done(folder, checkpoint, reason)
        return run_session(folder, settings, checkpoint, options, new=False)


def resume_after_crash(run: PathLike, planned: dict[str, Any], options: SessionOptions) -> Run:
    """Continue the session that crashed. `planned` holds the settings that its planner chose."""
    restart = options.restart
    assert restart is not None
    folder = RunFolder(run)
    settings = resume_settings.without_planned(folder.settings(), planned)
    with folder.locked():
        checkpoint = folder.checkpoints.latest()
        progress = checkpoint.progress if checkpoint else Progress()
        budget = replace(Budget.of(Settings.of(settings), progress), seconds=restart.seconds)
        if reason := restart.stopped_by or budget.spent(progress):
            return _summarize(folder, checkpoint, reason)
        return run_session(folder, settings, checkpoint, options, new=False)


def _rerun(folder: RunFolder, user_settings: dict[str, Any], options: SessionOptions) -> Run:
    """Continue a run whose `train` command is run again, as when a cluster requeues a job."""
    saved = folder.runnable_settings()
    resume_settings.require_same_run(folder.path, saved, user_settings)
    with folder.locked(), folder.hinting_at_directory():
        checkpoint, progress = _latest_checkpoint(folder)
        settings = resume_settings.for_rerun(saved, user_settings, progress)
        reason = Budget.of(Settings.of(settings), progress).spent(progress)
        same_limits = all(settings.get(limit) == saved.get(limit) for limit in LIMITS)
        if reason or (progress.stopped_by == "callback" and same_limits):
            return _already_done(folder, checkpoint, reason or "callback")
        return run_session(folder, settings, checkpoint, options, new=False)


def _latest_checkpoint(folder: RunFolder) -> tuple[Checkpoint | None, Progress]:
    checkpoint = folder.checkpoints.latest()
    if checkpoint is None:
        log.warning("%s has no checkpoint, so training starts again from step 0.", folder.path)
    return checkpoint, checkpoint.progress if checkpoint else Progress()


def _already_done(folder: RunFolder, checkpoint: Checkpoint | None, reason: str) -> Run:
    more = "more --time" if reason == "time" else "a larger --steps"
    log.info("This run is already done. To train it further, give %s.", more)
    return _summarize(folder, checkpoint, reason)


def _summarize(folder: RunFolder, checkpoint: Checkpoint | None, stopped_by: str) -> Run:
    """Return the summary of a run that needs no more training."""
    progress = checkpoint.progress if checkpoint else Progress()
    progress.stopped_by = stopped_by
    sample = checkpoint.sample if checkpoint else False
    run = Run._of(
        folder.path, folder.settings()["algo"], progress, folder.checkpoints.best(), sample
    )
    if not folder.summary.exists():  # The run was killed just after its last checkpoint.
        replace_file(folder.summary, run.to_json() + "\n")
    return run


def _report(run: Result) -> Result:
    """Print the summary. After a signal, raise KeyboardInterrupt so that the script stops too."""
    log.info("%s", run)
    if run.stopped_by == "signal":
        raise KeyboardInterrupt(f"Saved in {run.path}")
    return run
