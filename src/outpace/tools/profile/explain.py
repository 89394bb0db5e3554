"""From all that was recorded to the report."""

from __future__ import annotations

import shlex
from typing import Any

from outpace.tools.profile.attribution import Account, entry_of
from outpace.tools.profile.classify import PHASES, STARTUP
from outpace.tools.profile.facts import Facts, facts_of
from outpace.tools.profile.report import DOING, LEAST_SHOWN, Profile
from outpace.tools.profile.roles import Cast, Role
from outpace.tools.profile.rules import findings_of
from outpace.tools.profile.running import Outcome
from outpace.tools.profile.timeline import stalls_of, timeline_of
from outpace.utils.machine import usable_cores
from outpace_worker.profiler import libraries

_HOT_SPOTS = 10
_NO_PYTHON = (
    "No Python process was seen. The command must start Python 3.7 or newer, on this machine, "
    "without -I, -E or -S, and leave PYTHONPATH set."
)
_NO_ENV = "No env was seen: nothing with step() and reset() was stepped. These are the hot spots."


def profile_of(command: list[str], outcome: Outcome, cast: Cast) -> Profile:
    usage = outcome.monitor.between(cast.begin, cast.end, usable_cores())
    facts = facts_of(cast, usage, _libraries_of(cast, outcome.recording.imported))
    time, seconds = facts.time, facts.seconds or 1e-9
    forward = (time.of("inference") or facts.crew.time.of("inference")).forward
    nothing_seen = _NO_ENV if outcome.recording.tracks else _NO_PYTHON
    return Profile(
        command=shlex.join(command),
        exit_status=0 if outcome.stopped_by == "duration" else outcome.status,
        stopped_by=outcome.stopped_by,
        steps=cast.steps,
        seconds=facts.seconds,
        steps_per_second=cast.steps / seconds,
        startup_seconds=cast.begin + cast.trainer.account.of(STARTUP).seconds,
        import_seconds=_importing(cast.trainer),
        bottleneck=_bottleneck(time.shares()) if cast.steps else nothing_seen,
        shares=time.shares(),
        waiting={p: max(0.0, time.of(p).seconds - time.of(p).cpu) / seconds for p in PHASES},
        findings=findings_of(facts),
        hot_spots=_hot_spots(time.of("other") if cast.steps else time, seconds),
        inference={"batch": forward.batch, "device": forward.device or None} if forward else None,
        workers=_workers(cast, facts),
        usage={key: getattr(usage, key) for key in ("cores", "busy_cores", "gpu", "gpu_busy")},
        libraries=sorted(facts.libraries),
        stalls=stalls_of(cast),
        timeline=timeline_of(cast, outcome.monitor.readings),
    )


def _bottleneck(shares: dict[str, float]) -> str:
    phase = max(shares, key=shares.__getitem__)
    most = "Most of the time" if shares[phase] > 0.5 else "The largest share"
    return f"{most}, {shares[phase]:.0%}, goes on {DOING[phase]}."


def _importing(role: Role) -> float:
    samples = [*role.track.before.items(), *role.track.during.items()]
    time = Account(entry_of(role.judge(sight), *times) for sight, times in samples)
    return time.of(activity=libraries.IMPORTING).seconds


def _workers(cast: Cast, facts: Facts) -> dict[str, Any] | None:
    time = Account(entry for role in cast.workers for entry in role.account)
    count = round(facts.crew.count) or len(cast.workers)
    return {"count": count, "shares": time.shares()} if count else None


def _libraries_of(cast: Cast, imported: set[str]) -> frozenset[str]:
    """Those whose code ran in the loop. A compiled client shows only by being imported."""
    stacks = [sight.stack for role in (cast.trainer, *cast.workers) for sight in role.tally]
    stacks += [stack for role in cast.everyone for stack in role.track.callers]
    modules = {site[0] for stack in stacks for site in stack}
    seen = [each for module in modules for each in libraries.covering(module)]
    compiled = [each for each in libraries.LIBRARIES if each.steps and each.modules in imported]
    return frozenset(library.name for library in seen + compiled if library.name)


def _hot_spots(time: Account, seconds: float) -> list[dict[str, Any]]:
    """Functions, each with its hottest line."""
    functions = time.by(lambda entry: entry.function and (entry.function, entry.under))
    return [
        {
            "function": site[2],
            "file": site[1],
            "line": site[3],
            "under": under or None,
            "share": part.seconds / seconds,
        }
        for (_, under), part in functions[:_HOT_SPOTS]
        if part.seconds > LEAST_SHOWN * seconds and (site := part.commonest(lambda e: e.site))
    ]
