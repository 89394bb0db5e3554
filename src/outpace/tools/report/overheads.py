"""Time that an env wastes. The doctor and the profiler each measure it, and turn it into a gain."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from outpace.tools.report.findings import Finding
from outpace.utils.format import duration

_WASTED_SHARE = 0.15
_FRAME_RATES = (10, 15, 20, 24, 25, 30, 50, 60, 120)
_LEAST_LEFT = 1e-3


class Step(NamedTuple):
    """One step of one env, with whatever is drawn for it."""

    seconds: float
    cpu: float
    median: float
    waits: bool
    has_images: bool
    rendering: tuple[float, str]  # A share of the step, and the line that spends it.
    sleeping: tuple[float, str]


class Waste(NamedTuple):
    cause: str
    evidence: str
    fix: str
    left: float  # The share of the step, or of the reset, that the fix leaves.
    is_waiting: bool = False

    def finding(self, speedup: float) -> Finding:
        return Finding(self.cause, self.evidence, self.fix, speedup)


def in_a_step(step: Step) -> Iterator[Waste]:
    (rendering, rendered_at), (sleeping, slept_at) = step.rendering, step.sleeping
    if rendering > _WASTED_SHARE:
        fix = (
            "Call render() and hold a frame rate only when someone watches, and never train with "
            'render_mode="human".'
        )
        if step.has_images:
            fix += " If the picture is the observation, draw it smaller or with less detail."
        yield Waste(
            "Rendering is in the training loop",
            f"{rendering:.0%} of a step ({duration(rendering * step.seconds)}) is spent rendering, "
            f"from {rendered_at}.",
            fix,
            max(1 - rendering, _LEAST_LEFT),
        )
    elif sleeping > _WASTED_SHARE:
        yield Waste(
            "The env is locked to real time",
            f"{sleeping:.0%} of a step ({duration(sleeping * step.seconds)}) is spent asleep, at "
            f"{slept_at}.",
            "Remove the sleep or the frame cap while training. If it waits for a simulator, let "
            "that advance one tick for each step.",
            max(1 - sleeping, step.cpu / step.seconds, _LEAST_LEFT),
            is_waiting=True,
        )
    elif step.waits and (frame_rate := _frame_rate(step)):
        yield Waste(
            "The simulator seems locked to real time",
            f"Steps come at a steady {frame_rate} a second while this process waits. The gain "
            "assumes that it would run twice as fast unlocked.",
            "Switch off its frame cap or vertical sync: synchronous mode with a fixed time step, "
            "or a higher time scale.",
            0.5,
            is_waiting=True,
        )


def in_resets(reset: float, step: float, share: float, episode: float | None) -> Iterator[Waste]:
    """`share` is that of resets in the env's time."""
    if share > _WASTED_SHARE and reset > 5 * step:
        length = f" An episode is {episode:,.0f} steps." if episode else ""
        yield Waste(
            "Resets are slow",
            f"One takes {duration(reset)}, which is {share:.0%} of the env's time.{length}",
            "Load the world once, and in reset() only move things back. Or make episodes longer.",
            step / reset,
        )


def _frame_rate(step: Step) -> int | None:
    if step.seconds > 1.15 * step.median:
        return None
    return next((fps for fps in _FRAME_RATES if 0.97 < fps * step.median < 1.1), None)
