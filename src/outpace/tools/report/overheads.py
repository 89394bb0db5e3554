"""Rules about avoidable time inside an env. The doctor and the profiler both apply them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from outpace.tools.report.findings import MEASURED, UPPER_BOUND, Finding
from outpace.utils.format import duration

_MIN_SHARE = 0.15
_FRAME_RATES = (10, 15, 20, 24, 25, 30, 50, 60, 120)
_MIN_LEFT = 1e-3


class Step(NamedTuple):
    """The measurements of one step of one env, including any rendering."""

    seconds: float
    cpu: float
    median: float
    waits: bool
    has_images: bool
    rendering: tuple[float, str]  # The share of the step, and the file and line.
    sleeping: tuple[float, str]
    sleeps_for_a_frame_rate: bool


class Overhead(NamedTuple):
    cause: str
    evidence: str
    fix: str
    left: float  # The share of the step, or of the reset, that remains after the fix.
    is_waiting: bool = False  # The saved time used no CPU.
    basis: str = MEASURED

    def finding(self, speedup: float) -> Finding:
        return Finding(self.cause, self.evidence, self.fix, speedup, basis=self.basis)


def in_a_step(step: Step) -> Iterator[Overhead]:
    (rendering, rendered_at), (sleeping, slept_at) = step.rendering, step.sleeping
    if rendering > _MIN_SHARE:
        fix = (
            "Call render() and hold a frame rate only when someone watches, and never train with "
            'render_mode="human".'
        )
        if step.has_images:
            fix += " If the image is the observation, draw it smaller or with less detail."
        yield Overhead(
            "Rendering is in the training loop",
            f"{rendering:.0%} of a step ({duration(rendering * step.seconds)}) is spent rendering, "
            f"from {rendered_at}.",
            fix,
            max(1 - rendering, _MIN_LEFT),
            basis=UPPER_BOUND if step.has_images else MEASURED,  # It may draw the observation.
        )
    elif sleeping > _MIN_SHARE:
        yield Overhead(
            "The env is locked to real time" if step.sleeps_for_a_frame_rate else "The env sleeps",
            f"{sleeping:.0%} of a step ({duration(sleeping * step.seconds)}) is spent sleeping, at "
            f"{slept_at}.",
            "Remove the sleep or the frame cap while training. If the env waits for a simulator, "
            "make the simulator advance one tick for each step.",
            max(1 - sleeping, step.cpu / step.seconds, _MIN_LEFT),
            is_waiting=True,
            basis=MEASURED if step.sleeps_for_a_frame_rate else UPPER_BOUND,
        )
    elif step.waits and (frame_rate := _frame_rate(step)):
        yield Overhead(
            "The simulator seems locked to real time",
            f"Steps come at a steady {frame_rate} per second while this process waits.",
            "Switch off the simulator's frame cap or vertical sync. Use synchronous mode with a "
            "fixed time step, or a higher time scale.",
            max(step.cpu / step.seconds, _MIN_LEFT),
            is_waiting=True,
            basis=UPPER_BOUND,
        )


def in_resets(
    reset: float, step: float, share: float, episode_steps: float | None
) -> Iterator[Overhead]:
    """`reset` and `step` are seconds per call. `share` is the resets' part of the env's time."""
    if share > _MIN_SHARE and reset > 5 * step:
        length = f" An episode is {episode_steps:,.0f} steps." if episode_steps else ""
        yield Overhead(
            "Resets are slow",
            f"A reset takes {duration(reset)}, and resets are {share:.0%} of the env's time."
            + length,
            "Load the world once, and in reset() only move objects back. Or make episodes longer.",
            step / reset,
        )


def _frame_rate(step: Step) -> int | None:
    """Return the common frame rate that the steps keep to, if they are steady."""
    if step.seconds > 1.15 * step.median:
        return None
    return next((fps for fps in _FRAME_RATES if 0.97 < fps * step.median < 1.1), None)
