"""Build the report from a finished script."""

from __future__ import annotations

import shlex
from typing import Any

from outpace.tools.profile.breakdown import PHASES, STARTUP, Breakdown
from outpace.tools.profile.report import MIN_SHOWN_SHARE, PHASE_LABELS, Profile
from outpace.tools.profile.roles import RunThreads, ThreadProfile
from outpace.tools.profile.rules import apply_rules
from outpace.tools.profile.running import FinishedScript
from outpace.tools.profile.stacks import WRAPPER
from outpace.tools.profile.stats import RunStats, compute_stats
from outpace.tools.profile.timeline import build_timeline, find_stalls
from outpace_worker.profiler import libraries

_MAX_HOT_SPOTS = 10
_USAGE_KEYS = "cores", "busy_cores", "other_cores", "others", "gpu", "gpu_busy"
_NO_PYTHON = (
    "No Python process was seen. The command must start Python 3.7 or newer, on this machine, "
    "without -I, -E or -S, and leave PYTHONPATH set."
)
_NO_ENV = "No env was seen: nothing with step() and reset() was stepped. These are the hot spots."


def build_profile(script: FinishedScript, run: RunThreads) -> Profile:
    usage = script.monitor.between(run.start, run.end)
    stats = compute_stats(run, usage, _libraries_used(run, script.recording.imported))
    time, seconds = stats.time, stats.seconds or 1e-9
    forward = (time.of("inference") or stats.workers.time.of("inference")).forward
    why_no_steps = _NO_ENV if script.recording.threads else _NO_PYTHON
    return Profile(
        command=shlex.join(script.command),
        exit_status=0 if script.stopped_by == "duration" else script.status,
        stopped_by=script.stopped_by,
        steps=run.steps,
        seconds=stats.seconds,
        steps_per_second=run.steps / seconds,
        startup_seconds=run.start + run.trainer.time.of(STARTUP).seconds,
        import_seconds=_import_seconds(run.trainer),
        bottleneck=_describe_bottleneck(time.shares()) if run.steps else why_no_steps,
        shares=time.shares(),
        waiting={phase: max(0.0, time.of(phase).waited) / seconds for phase in PHASES},
        findings=apply_rules(stats),
        hot_spots=_hot_spots(_other_code_and_own_env(stats) if run.steps else time, seconds),
        inference={"batch": forward.batch, "device": forward.device or None} if forward else None,
        workers=_describe_workers(run, stats),
        usage={key: getattr(usage, key) for key in _USAGE_KEYS},
        libraries=sorted(stats.libraries),
        stalls=find_stalls(run),
        timeline=build_timeline(run, script.monitor),
    )


def _describe_bottleneck(shares: dict[str, float]) -> str:
    phase = max(shares, key=lambda phase: shares[phase])
    most = "Most of the time" if shares[phase] > 0.5 else "The largest share"
    return f"{most}, {shares[phase]:.0%}, goes on {PHASE_LABELS[phase]}."


def _import_seconds(thread: ThreadProfile) -> float:
    return sum(
        thread.classifier.breakdown(samples).of(activity=libraries.IMPORTING).seconds
        for samples in (thread.record.before, thread.record.during)
    )


def _describe_workers(run: RunThreads, stats: RunStats) -> dict[str, Any] | None:
    time = Breakdown(entry for thread in run.workers for entry in thread.time)
    count = round(stats.workers.count) or len(run.workers)
    return {"count": count, "shares": time.shares()} if count else None


def _libraries_used(run: RunThreads, imported: set[str]) -> frozenset[str]:
    """Return the libraries seen in the loop. A compiled one has no frames, so an import counts."""
    stacks = [state.stack for thread in (run.trainer, *run.workers) for state in thread.samples]
    stacks += [stack for thread in run.all for stack in thread.record.step_stacks]
    modules = {frame.module for stack in stacks for frame in stack}
    seen = [each for module in modules for each in libraries.libraries_of(module)]
    compiled = [each for each in libraries.LIBRARIES if each.steps and each.modules in imported]
    return frozenset(library.name for library in seen + compiled if library.name)


def _other_code_and_own_env(stats: RunStats) -> Breakdown:
    own_env = stats.training.of("env").at(lambda frame: frame.is_user_code and frame != WRAPPER)
    return Breakdown(stats.time.of("other") + own_env)


def _hot_spots(time: Breakdown, seconds: float) -> list[dict[str, Any]]:
    """Return the hottest functions, each with its hottest line."""
    functions = time.group_by(lambda entry: entry.function and (entry.function, entry.under))
    return [
        {
            "function": location.function,
            "file": location.file,
            "line": location.line,
            "under": under or None,
            "share": part.seconds / seconds,
        }
        for (_, under), part in functions[:_MAX_HOT_SPOTS]
        if part.seconds > MIN_SHOWN_SHARE * seconds
        and (location := part.most_common(lambda entry: entry.location))
    ]
