"""The doctor's report, and its text and JSON forms."""

from __future__ import annotations

import json
import math
from dataclasses import asdict, dataclass, field
from typing import Any

from outpace.planner.choose import Candidate, Decision
from outpace.planner.explain import LIMITS, best_of_each_kind, measured
from outpace.planner.measurements import EnvMeasurements, Machine
from outpace.tools.doctor.checks import Diagnostics
from outpace.tools.report.findings import Finding
from outpace.tools.report.terminal import format_hot_spot, format_report
from outpace.training.banner import engine, place
from outpace.utils.format import counted, duration, rate, size

FORMAT = 1
_MAX_CANDIDATES = 6
_SHOWN_FUNCTIONS = 3
_EXAMPLE_STEPS = 100_000


@dataclass(frozen=True)
class Report:
    """Times are in seconds. If the env could not be stepped, only `env` and `findings` are set."""

    env: str
    findings: list[Finding]
    plan: dict[str, Any] | None = None
    predicted_steps_per_second: float | None = None
    ceiling_steps_per_second: float | None = None
    bottleneck: str = "The env could not be measured."
    algo: str | None = None
    predicted_seconds: float | None = None  # For the budget. None if only a return ends the run.
    outlook: str = ""  # Those two, in words.
    shares: dict[str, float] = field(default_factory=dict)
    candidates: list[dict[str, Any]] = field(default_factory=list)
    devices: list[dict[str, Any]] = field(default_factory=list)
    hot_spots: list[dict[str, Any]] = field(default_factory=list)
    measured: dict[str, Any] = field(default_factory=dict)

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, **asdict(self)}, indent=2)

    def __str__(self) -> str:
        return format_report(self._overview(), self.findings, "Nothing to fix was found.")

    def _overview(self) -> list[str]:
        if self.plan is None:
            return [f"{self.env}: {self.bottleneck}"]
        lines = [f"{self.env}: {self.measured['summary']}.", self.bottleneck, self.outlook, ""]
        lines.append(
            f"{rate(self.ceiling_steps_per_second or 0):>9} steps/s  the ceiling, with no agent"
        )
        for rank, candidate in enumerate(self.candidates):
            predicted = rate(candidate["predicted_steps_per_second"])
            chosen = " (chosen)" if rank == 0 else ""
            lines.append(f"{predicted:>9} steps/s  {candidate['label']}{chosen}")
        times = [
            f"{device['name']} acts in {duration(device['acting_seconds'])} and takes a gradient "
            f"step in {duration(device['gradient_step_seconds'])}"
            for device in self.devices
        ]
        lines += ["", "; ".join(times) + ("." if len(times) > 1 else "; no GPU was measured.")]
        for spot in self.hot_spots[:_SHOWN_FUNCTIONS]:
            lines.append(f"{spot['share']:>5.0%} of the env's time  {format_hot_spot(spot)}")
        return lines


def build_report(
    name: str,
    findings: list[Finding],
    decision: Decision,
    env: EnvMeasurements,
    machine: Machine,
    diagnostics: Diagnostics,
    algorithm_reason: str,
) -> Report:
    chosen = decision.chosen
    seconds, budget = _budget(chosen)
    algorithm = algorithm_reason or f"{chosen.config.algorithm.title}."
    prediction, render_seconds = chosen.prediction, diagnostics.render_seconds
    render = f"; render() takes {duration(render_seconds)}" if render_seconds else ""
    return Report(
        env=name,
        findings=findings,
        plan=asdict(chosen.plan) | {"settings": decision.changes},
        predicted_steps_per_second=prediction.rate,
        ceiling_steps_per_second=prediction.ceiling,
        bottleneck=(
            f"The limit is {LIMITS[prediction.limit]}: training would run at about "
            f"{rate(prediction.rate)} steps/s, {prediction.rate / prediction.ceiling:.0%} of what "
            f"{counted(chosen.plan.envs, 'env instance')} could give on "
            f"{counted(machine.cores, 'core')}."
        ),
        algo=chosen.config.algo,
        predicted_seconds=seconds,
        outlook=f"It would train with {algorithm} {budget}",
        shares={phase: seconds * prediction.rate for phase, seconds in prediction.phases.items()},
        candidates=[_describe_candidate(candidate) for candidate in _candidates_to_show(decision)],
        devices=[
            {
                "name": device.name,
                "model": device.model,
                "backend": device.backend,
                "acting_seconds": device.acting_alone.seconds(1),
                "gradient_step_seconds": device.learning.gradient_step,
            }
            for device in machine.devices
        ],
        hot_spots=[] if env.waits else diagnostics.profile.get("functions", []),
        measured={
            "summary": f"{measured(env)}; {size(env.process_bytes)} per process{render}",
            "step_seconds": env.step,
            "step_cpu_seconds": env.step_cpu,
            "step_tail_seconds": env.step_tail,
            "step_samples": env.step_samples,
            "reset_seconds": env.reset,
            "reset_tail_seconds": env.reset_tail,
            "render_seconds": render_seconds,
            "episode_steps": env.episode_steps,
            "step_bytes": env.step_bytes,
            "process_bytes": env.process_bytes,
            "cores": machine.cores,
            "free_bytes": machine.free_bytes,
            "round_trip_seconds": machine.round_trip,
        },
    )


def _budget(chosen: Candidate) -> tuple[float | None, str]:
    """How long the run would take, and that in words."""
    config, per_second = chosen.config, chosen.prediction.rate
    if config.time and per_second * config.time < (config.steps or math.inf):
        taken = rate(per_second * config.time)
        return config.time, f"In {duration(config.time)} it would take about {taken} steps."
    steps = config.steps or _EXAMPLE_STEPS
    words = f"{steps:,} steps would take about {duration(steps / per_second)}."
    return (steps / per_second if config.steps else None), words


def _candidates_to_show(decision: Decision) -> list[Candidate]:
    """Return the chosen plan, the best of each other kind, and the best on other devices."""
    by_devices: dict[tuple[str, str], Candidate] = {}
    for candidate in decision.ranked:
        by_devices.setdefault((candidate.plan.device, candidate.plan.act_device), candidate)
    others = {c.plan: c for c in (*best_of_each_kind(decision), *by_devices.values())}
    del others[decision.chosen.plan]
    ranked = sorted(others.values(), key=lambda candidate: -candidate.prediction.rate)
    return [decision.chosen, *ranked][:_MAX_CANDIDATES]


def _describe_candidate(candidate: Candidate) -> dict[str, Any]:
    plan = candidate.plan
    return asdict(plan) | {
        "label": f"{plan.kind}: {place(plan)}, {engine(plan)}",
        "predicted_steps_per_second": candidate.prediction.rate,
    }
