"""The profiler's report, and its text, JSON and HTML forms."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from typing import Any

from outpace.tools.profile.breakdown import STARTUP
from outpace.tools.report import other_programs, page
from outpace.tools.report.findings import Finding
from outpace.tools.report.terminal import format_hot_spot, format_report
from outpace.utils.format import counted, duration, rate

FORMAT = 1
PHASE_LABELS = {
    "env": "stepping envs",
    "reset": "resetting envs",
    "render": "rendering",
    "inference": "choosing actions",
    "learning": "learning",
    "ipc": "waiting on workers",
    "other": "other code",
    STARTUP: "imports and set-up",
}
MIN_SHOWN_SHARE = 0.005
_SHOWN_HOT_SPOTS, _BAR_WIDTH = 3, 30


@dataclass(frozen=True)
class Profile:
    """Times are in seconds, and shares are fractions of `seconds`. See docs/profile.md."""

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
        return page.render("tools/profile/report.html", report=self, labels=PHASE_LABELS)

    def __str__(self) -> str:
        lines = ["", f"Outpace profile: {self.command}", self.summary, self.bottleneck, ""]
        for phase, share in sorted(self.shares.items(), key=lambda item: -item[1]):
            if share >= MIN_SHOWN_SHARE and self.steps:
                waits = round(_BAR_WIDTH * self.waiting[phase])
                bar = "#" * (round(_BAR_WIDTH * share) - waits) + "-" * waits
                waiting = f"{self.waiting[phase] / share:.0%} waiting"
                lines.append(f"{share:>6.0%}  {phase:<10} {bar:<{_BAR_WIDTH}}  {waiting}")
        lines += self._hot_spot_lines()
        if_no_findings = "Nothing to fix was found." if self.steps else ""
        return format_report([*lines, "", *self.notes], self.findings, if_no_findings)

    def _hot_spot_lines(self) -> list[str]:
        lines = (
            ["", "The hottest functions in your env and in other code:"]
            if self.steps and self.hot_spots
            else []
        )
        for spot in self.hot_spots[: _SHOWN_HOT_SPOTS if self.steps else None]:
            under = f"  under {spot['under']}" if spot["under"] else ""
            lines.append(f"{spot['share']:>6.0%}  {format_hot_spot(spot)}{under}")
        return lines

    @property
    def summary(self) -> str:
        text = f"The script ran for {duration(self.seconds)}"
        if self.steps:
            text = f"{counted(self.steps, 'step')} in {duration(self.seconds)}: "
            text += f"{rate(self.steps_per_second)} steps/s"
        text += f", plus {duration(self.startup_seconds)} of start-up"
        text += f", {duration(self.import_seconds)} of it imports." if self.import_seconds else "."
        if self.exit_status and self.stopped_by == "exit":
            text += f" The script failed, with status {self.exit_status}."
        return text

    @property
    def notes(self) -> list[str]:
        usage, stalls, gpu = self.usage, self.stalls, "No GPU was seen"
        if usage["gpu"]:
            gpu = f"The {usage['gpu']} was {usage['gpu_busy'] or 0:.0%} busy"
        notes = [f"Busy cores: {usage['busy_cores']:.1f} of {usage['cores']}. {gpu}."]
        if usage["others"]:
            notes.append(
                f"Cores taken by other programs: {other_programs.listed(usage['others'])}."
            )
        if self.inference:
            device = f", on {self.inference['device']}" if self.inference["device"] else ""
            notes.append(f"Inference runs on batches of {self.inference['batch']}{device}.")
        if self.workers:
            labels = PHASE_LABELS | {"ipc": "waiting on the trainer"}
            parts = [
                f"{share:.0%} {labels[phase]}"
                for phase, share in sorted(self.workers["shares"].items(), key=lambda s: -s[1])
                if share >= MIN_SHOWN_SHARE
            ]
            notes.append(f"{counted(self.workers['count'], 'worker')}: {', '.join(parts)}.")
        if stalls["longest"]:
            longest = stalls["longest"][0]
            notes.append(
                f"{counted(stalls['count'], 'stall')} took {duration(stalls['seconds'])}. The "
                f"longest was {duration(longest['seconds'])} of {PHASE_LABELS[longest['phase']]}, "
                f"{duration(max(longest['start'], 0))} into the run."
            )
        return notes
