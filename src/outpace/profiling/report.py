"""A profile: as data, as JSON, on one screen and as a page."""

from __future__ import annotations

import json
import shlex
from dataclasses import asdict, dataclass
from typing import Any

from outpace.diagnosis import page
from outpace.diagnosis.findings import Finding
from outpace.diagnosis.screen import screen
from outpace.machine import usable_cores
from outpace.profiling.accounts import Account, entry_of
from outpace.profiling.facts import facts_of
from outpace.profiling.judging import PHASES, STARTUP
from outpace.profiling.roles import Cast
from outpace.profiling.rules import findings_of
from outpace.profiling.running import Outcome
from outpace.profiling.timeline import stalls_of, timeline_of
from outpace.words import counted, duration, rate
from outpace_worker.profiling import libraries

FORMAT = 1
DOING = {
    "env": "stepping envs",
    "reset": "resetting envs",
    "render": "rendering",
    "inference": "choosing actions",
    "learning": "learning",
    "ipc": "waiting on workers",
    "other": "other code",
    STARTUP: "imports and set-up",
}
_KEPT_SPOTS, _SHOWN_SPOTS, _LEAST_SHOWN = 10, 3, 0.005
_BAR = 30
_NO_PYTHON = (
    "No Python process was seen. The command must start Python 3.7 or newer, on this machine, "
    "without -I, -E or -S, and leave PYTHONPATH set."
)
_NO_ENV = "No env was seen: nothing with step() and reset() was stepped. These are the hot spots."


@dataclass(frozen=True)
class Profile:
    """Times are seconds, and shares are of `seconds`."""

    command: str
    exit_status: int
    stopped_by: str
    steps: int
    seconds: float
    steps_per_second: float
    startup_seconds: float
    import_seconds: float
    bottleneck: str
    shares: dict[str, float]
    waiting: dict[str, float]
    findings: list[Finding]
    hot_spots: list[dict[str, Any]]
    inference: dict[str, Any] | None
    workers: dict[str, Any] | None
    usage: dict[str, Any]
    libraries: list[str]
    stalls: dict[str, Any]
    timeline: list[dict[str, Any]]

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, **asdict(self)}, indent=2) + "\n"

    def to_html(self) -> str:
        return page.render("profiling/report.html", report=self, doing=DOING)

    def __str__(self) -> str:
        lines = ["", f"Outpace profile: {self.command}", self.summary, self.bottleneck, ""]
        for phase, share in sorted(self.shares.items(), key=lambda item: -item[1]):
            if share >= _LEAST_SHOWN and self.steps:
                waits = round(_BAR * self.waiting[phase])
                bar = "#" * (round(_BAR * share) - waits) + "-" * waits
                how = f"{self.waiting[phase] / share:.0%} waiting"
                lines.append(f"{share:>6.0%}  {phase:<10} {bar:<{_BAR}}  {how}")
        for spot in self.hot_spots[: _SHOWN_SPOTS if self.steps else _KEPT_SPOTS]:
            where = f"{spot['function']}  {spot['file']}:{spot['line']}"
            lines.append(
                f"{spot['share']:>6.0%}  {'of it all, in other: ' * bool(self.steps)}{where}"
            )
        verdict = "Nothing to fix was found." if self.steps else ""
        return screen([*lines, "", *self.notes], self.findings, verdict)

    @property
    def summary(self) -> str:
        start = f"{duration(self.startup_seconds)} of start-up"
        start += f", {duration(self.import_seconds)} of it imports" * (self.import_seconds > 0)
        pace = f"{counted(self.steps, 'step')} in {duration(self.seconds)}: "
        pace = (
            f"{pace}{rate(self.steps_per_second)} steps/s"
            if self.steps
            else f"It ran for {duration(self.seconds)}"
        )
        failed = self.exit_status and self.stopped_by == "exit"
        ending = f" The script failed, with status {self.exit_status}." if failed else ""
        return f"{pace}, besides {start}.{ending}"

    @property
    def notes(self) -> list[str]:
        usage, stalls = self.usage, self.stalls
        gpu = (
            f"the {usage['gpu']} {usage['gpu_busy'] or 0:.0%}"
            if usage["gpu"]
            else "no GPU was seen"
        )
        notes = [
            f"{usage['busy_cores']:.1f} of {counted(usage['cores'], 'core')} were busy; {gpu}."
        ]
        if self.inference:
            device = f", on {self.inference['device']}" * bool(self.inference["device"])
            notes.append(f"Inference runs on batches of {self.inference['batch']}{device}.")
        if self.workers:
            parts = [
                f"{share:.0%} {'waiting on the trainer' if phase == 'ipc' else DOING[phase]}"
                for phase, share in sorted(self.workers["shares"].items(), key=lambda s: -s[1])
                if share >= _LEAST_SHOWN
            ]
            notes.append(f"{counted(self.workers['count'], 'worker')}: {', '.join(parts)}.")
        if stalls["longest"]:
            worst = stalls["longest"][0]
            notes.append(
                f"{counted(stalls['count'], 'stall')} took {duration(stalls['seconds'])}. The "
                f"longest was {duration(worst['seconds'])} of {DOING[worst['phase']]}, "
                f"{duration(max(worst['start'], 0))} in."
            )
        return notes


def profile_of(command: list[str], outcome: Outcome, cast: Cast) -> Profile:
    recording, trainer = outcome.recording, cast.trainer
    usage = outcome.monitor.between(cast.begin, cast.end, usable_cores())
    used = _libraries_of(cast, recording.imported)
    facts = facts_of(cast, usage, used)
    time, seconds, shares = facts.time, facts.seconds or 1e-9, facts.time.shares()
    starting = trainer.account.of(STARTUP)
    if cast.steps:
        starting += (
            entry_of(trainer.judge(s), *times) for s, times in trainer.track.before.items()
        )
    slowest = max(shares, key=shares.__getitem__)
    forward = (time.of("inference") or facts.crew.time.of("inference")).forward
    workers = Account(entry for role in cast.workers for entry in role.account)
    return Profile(
        command=shlex.join(command),
        exit_status=0 if outcome.stopped_by == "duration" else outcome.status,
        stopped_by=outcome.stopped_by,
        steps=cast.steps,
        seconds=facts.seconds,
        steps_per_second=cast.steps / seconds,
        startup_seconds=cast.begin + trainer.account.of(STARTUP).seconds,
        import_seconds=starting.of(activity=libraries.IMPORTING).seconds,
        bottleneck=(
            f"Most of the time, {shares[slowest]:.0%}, goes on {DOING[slowest]}."
            if shares[slowest] > 0.5 and cast.steps
            else f"The largest share, {shares[slowest]:.0%}, goes on {DOING[slowest]}."
            if cast.steps
            else _NO_ENV
            if recording.tracks
            else _NO_PYTHON
        ),
        shares=shares,
        waiting={p: max(0.0, time.of(p).seconds - time.of(p).cpu) / seconds for p in PHASES},
        findings=findings_of(facts),
        hot_spots=_hot_spots(time.of("other") if cast.steps else time, seconds),
        inference={"batch": forward.batch, "device": forward.device or None} if forward else None,
        workers={"count": round(facts.crew.count) or len(cast.workers), "shares": workers.shares()}
        if cast.workers
        else None,
        usage={key: getattr(usage, key) for key in ("cores", "busy_cores", "gpu", "gpu_busy")},
        libraries=sorted(used),
        stalls=stalls_of(cast),
        timeline=timeline_of(cast, outcome.monitor.readings),
    )


def _libraries_of(cast: Cast, imported: set[str]) -> frozenset[str]:
    """Those whose code ran in the loop. A compiled client shows only by being imported."""
    stacks = [sight.stack for role in (cast.trainer, *cast.workers) for sight in role.tally]
    stacks += [stack for role in cast.everyone for stack in role.track.callers]
    modules = {site[0] for stack in stacks for site in stack}
    seen = [each for module in modules for each in libraries.covering(module)]
    compiled = [each for each in libraries.LIBRARIES if each.steps and each.modules in imported]
    return frozenset(library.name for library in seen + compiled if library.name)


def _hot_spots(time: Account, seconds: float) -> list[dict[str, Any]]:
    """Functions, each with its hottest line. A script's top level is taken line by line."""
    functions = time.by(lambda e: e.site and e.site[: 4 if e.site[2] == "<module>" else 3])
    return [
        {"function": site[2], "file": site[1], "line": site[3], "share": part.seconds / seconds}
        for _, part in functions[:_KEPT_SPOTS]
        if part.seconds > _LEAST_SHOWN * seconds and (site := part.commonest(lambda e: e.site))
    ]
