"""Work out the settings of a resumed session from the run's stored ones and the user's new ones."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from outpace.config import stored
from outpace.config.merge import LIMITS, has_limit, overlay, without_overridden
from outpace.config.plan import allowed_kinds
from outpace.config.schema import Settings
from outpace.run.budget import Budget
from outpace.run.progress import Progress
from outpace_worker.errors import UsageError

# The settings that may differ between the sessions of one run.
_CHANGEABLE = (
    *LIMITS,
    *("plan", "device", "backend", "envs", "max_copies", "native_vector", "workers", "python"),
    *("overlap", "env_threads", "step_timeout", "recycle_episodes", "recycle_memory"),
    *("act_device", "mixed_precision", "callback", "checkpoint_every", "keep_checkpoints"),
    *("eval_every", "eval_episodes", "video_every", "watch_share", "replay_size", "ray"),
    "check_copies",
)
# The saved weights or counters depend on these, or they matter only when a run begins.
_FIXED = (
    *stored.MODEL_KEYS,
    *("seed", "seeds", "init_from", "initial_std", "demos", "curriculum", "self_play"),
    *("action_masks", "max_agents", "hindsight"),
)


def for_resume(saved: dict[str, Any], new: dict[str, Any], progress: Progress) -> dict[str, Any]:
    """Return the settings for `outpace resume`, whose `time` is for this session only."""
    _refuse_fixed(saved, new)
    settings = overlay(_carried_over(saved, new, progress), new)
    if policies := saved.get("policy_settings"):
        given = new.get("policy_settings") or {}
        for name, own in given.items():
            _refuse_fixed(saved | policies.get(name, {}), own)
        kept = without_overridden(policies, new.keys() - set(_FIXED))
        settings["policy_settings"] = overlay_policies(kept, given)
    if settings.get("steps"):
        settings["time"] = new.get("time")
    elif new.get("time"):
        settings["time"] = round(settings["time"] + progress.seconds, 3)
    asks_for_more = "steps" in new or "time" in new
    if asks_for_more and Budget.of(Settings.of(saved), progress).has_return(progress):
        settings["until_return"] = new.get("until_return")  # The old target would stop it at once.
    return settings


def for_rerun(saved: dict[str, Any], new: dict[str, Any], progress: Progress) -> dict[str, Any]:
    """Return the settings for `outpace train --resume`. Any new limit replaces all saved limits."""
    if has_limit(new):
        new = dict.fromkeys(LIMITS) | new
    new = {key: x for key, x in new.items() if key != "policy_settings"}  # The saved have more.
    return _carried_over(saved, new, progress) | new


def require_same_run(path: Path, saved: dict[str, Any], new: dict[str, Any]) -> None:
    """Raise an error if the new settings describe a different experiment."""
    for key, value in new.items():
        if key not in _CHANGEABLE and not stored.agrees(key, value, saved):
            raise UsageError(
                f"{path} holds a run with {key}={saved.get(key)!r}, not {value!r}. "
                "Use the same settings, change them with `outpace resume RUN --set`, or "
                "--init-from it into another --out."
            )


def without_planned(saved: dict[str, Any], planned: dict[str, Any]) -> dict[str, Any]:
    """Remove what the planner chose for the last machine, unless the user has edited it since."""
    return {key: value for key, value in saved.items() if (key, value) not in planned.items()}


def overlay_policies(saved: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Merge two values of `policy_settings`, one setting at a time."""
    return given | {name: own | given.get(name, {}) for name, own in saved.items()}


def _refuse_fixed(saved: dict[str, Any], new: dict[str, Any]) -> None:
    for key, value in new.items():
        if key in _FIXED and not stored.agrees(key, value, saved):
            raise UsageError(
                f"{key} cannot change within a run, and this one has {saved.get(key)!r}. "
                "Train a new run, with --init-from if the network stays the same."
            )


def _carried_over(saved: dict[str, Any], new: dict[str, Any], progress: Progress) -> dict[str, Any]:
    """Return the saved settings that the user chose and that do not conflict with the new ones."""
    planned = {key: progress.plan[key] for key in progress.plan.get("planned", ())}
    moves_to_ray = new.get("ray") and not saved.get("ray")
    return {
        key: value
        for key, value in without_planned(saved, planned).items()
        if not (moves_to_ray and key in ("plan", "workers"))
        and not (key in _CHANGEABLE and _has_conflict({key: value} | new))
    }


def _has_conflict(settings: dict[str, Any]) -> bool:
    try:
        allowed_kinds(Settings.of(settings).without("env"))
    except UsageError:
        return True
    counts = [settings[key] for key in ("workers", "envs", "max_copies") if settings.get(key)]
    is_on_gpu = settings.get("device", "auto") not in ("auto", "cpu")
    return counts != sorted(counts) or (is_on_gpu and settings.get("backend") == "compiled")
