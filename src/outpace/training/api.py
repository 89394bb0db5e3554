"""`train` and `resume`: work out what was asked for, and whether there is anything left to do."""

from __future__ import annotations

import logging
from dataclasses import replace
from time import perf_counter
from typing import Any

from outpace.config import stored
from outpace.config.files import PathLike
from outpace.config.plan import allowed_kinds
from outpace.config.schema import Settings
from outpace.run.budget import Budget
from outpace.run.checkpoints import Checkpoint
from outpace.run.folder import RunFolder
from outpace.run.progress import Progress
from outpace.run.summary import Run
from outpace.training.session import SessionOptions, run_session
from outpace.training.settings import LIMITS, Pairs, merge_settings, overlaid
from outpace.utils import logs
from outpace.utils.files import replace_file
from outpace_worker.errors import UsageError

# What may differ between sessions without making it another run.
_CHANGEABLE = (
    *LIMITS,
    *("plan", "device", "backend", "envs", "max_copies", "native_vector", "workers", "python"),
    *("overlap", "env_threads", "step_timeout", "recycle_episodes", "recycle_memory"),
    *("act_device", "mixed_precision", "callback", "checkpoint_every", "keep_checkpoints"),
    *("eval_every", "eval_episodes", "video_every", "watch_share", "replay_size", "ray"),
    "check_copies",
)

log = logging.getLogger("outpace")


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
) -> Run:
    """Train a policy, and return how it went.

    `env` is an id, a name such as "file.py:Name", a class, a function that makes an env, or an
    env. Every key of `outpace settings` is a keyword here, and wins over the `config` file.
    With `resume`, a run already in `out` is continued, or returned if it is done. After a signal
    the run is saved and KeyboardInterrupt is raised. `watch` serves a live page, and prints where.
    """
    launch = SessionOptions(perf_counter(), watch, is_in_a_script=True)
    with logs.showing(quiet):
        given = merge_settings(config, set, env_arg, {"env": env, **settings})
        return _closed(start(given, out, resume, launch))


def resume(
    run: PathLike,
    *,
    steps: int | str | None = None,
    time: float | str | None = None,
    env: Any = None,
    env_arg: Pairs | None = None,
    callback: Any = None,
    encoder: Any = None,
    ray: str | None = None,
    quiet: bool = False,
    watch: bool = False,
) -> Run:
    """Go on from a run's last whole checkpoint.

    `steps` is the new total, and `time` is for this session. `env`, `env_arg`, `callback` and
    `encoder` stand in for what the run's config.yaml cannot name. `ray` moves the run to another
    cluster, or with "none" to this machine.
    """
    launch = SessionOptions(perf_counter(), watch, is_in_a_script=True)
    with logs.showing(quiet):
        given = {"steps": steps, "time": time, "env": env, "callback": callback, "encoder": encoder}
        return _closed(
            resume_run(run, merge_settings(None, None, env_arg, given | {"ray": ray}), launch)
        )


def start(given: dict[str, Any], out: PathLike | None, resume: bool, launch: SessionOptions) -> Run:
    if resume and out is None:
        raise UsageError("--resume needs --out, to know which run to go on with.")
    folder = RunFolder.new_for(given.get("env")) if out is None else RunFolder(out)
    if resume and folder.holds_a_run():
        return _start_again(folder, given, launch)
    if given.get("env") is None:
        raise UsageError("Say which env to train on: a Gymnasium id, or file.py:Name.")
    folder.refuse_if_occupied()
    return run_session(folder, given, None, launch, new=True)


def resume_run(run: PathLike, given: dict[str, Any], launch: SessionOptions) -> Run:
    folder = RunFolder(run)
    saved = folder.whole_settings()
    with folder.locked(), folder.naming_its_directory():
        checkpoint, progress = _last_saved(folder)
        settings = overlaid(_compatible(_unplanned(saved, progress), given), given)
        if settings.get("steps"):
            settings["time"] = given.get("time")
        elif given.get("time"):
            settings["time"] += progress.seconds
        asks_for_more = "steps" in given or "time" in given
        if asks_for_more and Budget.of(Settings.of(saved), progress).has_return(progress):
            settings["until_return"] = None
        if reason := Budget.of(Settings.of(settings), progress).spent(progress):
            return _already_done(folder, checkpoint, reason)
        return run_session(folder, settings, checkpoint, launch, new=False)


def after_a_crash(run: PathLike, planned: dict[str, Any], launch: SessionOptions) -> Run:
    """Go on with the session that crashed. `planned` is what the planner had chosen for it."""
    assert launch.restart is not None
    folder = RunFolder(run)
    settings = _unplanned(folder.settings(), Progress(plan=planned | {"planned": list(planned)}))
    with folder.locked():
        checkpoint = folder.checkpoints.latest()
        progress = checkpoint.progress if checkpoint else Progress()
        budget = replace(Budget.of(Settings.of(settings), progress), seconds=launch.restart.seconds)
        if reason := launch.restart.stopped_by or budget.spent(progress):
            return _finished(folder, checkpoint, reason)
        return run_session(folder, settings, checkpoint, launch, new=False)


def _start_again(folder: RunFolder, given: dict[str, Any], launch: SessionOptions) -> Run:
    """The same command, run once more: as a cluster does when it requeues a job."""
    saved = folder.whole_settings()
    for key, value in given.items():
        if key not in _CHANGEABLE and not stored.agrees(key, value, saved):
            raise UsageError(
                f"{folder.path} holds a run with {key}={saved.get(key)!r}, not {value!r}. "
                "Use the same settings, or --init-from it into another --out."
            )
    if any(given.get(limit) is not None for limit in LIMITS):
        given = dict.fromkeys(LIMITS) | given
    with folder.locked(), folder.naming_its_directory():
        checkpoint, progress = _last_saved(folder)
        settings = _compatible(_unplanned(saved, progress), given) | given
        reason = Budget.of(Settings.of(settings), progress).spent(progress)
        same_limits = all(settings.get(limit) == saved.get(limit) for limit in LIMITS)
        if reason or (progress.stopped_by == "callback" and same_limits):
            return _already_done(folder, checkpoint, reason or "callback")
        return run_session(folder, settings, checkpoint, launch, new=False)


def _last_saved(folder: RunFolder) -> tuple[Checkpoint | None, Progress]:
    checkpoint = folder.checkpoints.latest()
    if checkpoint is None:
        log.warning("%s has no checkpoint, so training starts again from step 0.", folder.path)
    return checkpoint, checkpoint.progress if checkpoint else Progress()


def _compatible(saved: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Without the last session's ways of running that this one's rule out."""
    moves_to_ray = given.get("ray") and not saved.get("ray")
    return {
        key: value
        for key, value in saved.items()
        if not (moves_to_ray and key in ("plan", "workers"))
        and not (key in _CHANGEABLE and _is_contradictory({key: value} | given))
    }


def _is_contradictory(settings: dict[str, Any]) -> bool:
    try:
        allowed_kinds(Settings.of(settings).without("env"))
    except UsageError:
        return True
    counts = [settings[key] for key in ("workers", "envs", "max_copies") if settings.get(key)]
    is_on_a_gpu = settings.get("device", "auto") not in ("auto", "cpu")
    return counts != sorted(counts) or (is_on_a_gpu and settings.get("backend") == "compiled")


def _unplanned(saved: dict[str, Any], progress: Progress) -> dict[str, Any]:
    """Without what the planner chose for the last machine, unless the user has changed it since."""
    planned = {key: progress.plan[key] for key in progress.plan.get("planned", ())}
    return {key: value for key, value in saved.items() if (key, value) not in planned.items()}


def _already_done(folder: RunFolder, checkpoint: Checkpoint | None, reason: str) -> Run:
    more = "more --time" if reason == "time" else "a larger --steps"
    log.info("This run is already done. To train it further, give %s.", more)
    return _finished(folder, checkpoint, reason)


def _finished(folder: RunFolder, checkpoint: Checkpoint | None, reason: str) -> Run:
    progress, sample = (
        (checkpoint.progress, checkpoint.sample) if checkpoint else (Progress(), False)
    )
    progress.stopped_by = reason
    run = Run._of(folder.path, progress, folder.checkpoints.best(), sample)
    if not folder.summary.exists():  # It was killed between its last checkpoint and this.
        replace_file(folder.summary, run.to_json() + "\n")
    return run


def _closed(run: Run) -> Run:
    log.info("%s", run)
    if run.stopped_by == "signal":
        raise KeyboardInterrupt(f"Saved in {run.path}")
    return run
