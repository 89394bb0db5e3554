"""Shrink large images, where a network that looked at every pixel would be the limit."""

from __future__ import annotations

from dataclasses import replace

from outpace.planner.choose import choose
from outpace.planner.env_probe import EnvProbe
from outpace.planner.measurements import (
    Acting,
    Device,
    EnvMeasurements,
    Learning,
    Machine,
    PlanRequest,
)
from outpace_worker.errors import Fault, UsageError

_MIN_SIDE = 60
_MIN_PIXELS = 128 * 128  # An image with no more is never shrunk.
MIN_GAIN = 2.0


def full_size(job: PlanRequest) -> tuple[int, int] | None:
    """The height and width that the env draws, if all its images share them."""
    sizes = {replace(field, resize=()).stored_shape[:2] for field in job.network.spec.images}
    return sizes.pop() if len(sizes) == 1 else None


def smaller_sizes(job: PlanRequest) -> list[tuple[int, int]]:
    """By whole factors, which are the quickest to compute, and the smallest first."""
    settings, size = job.settings, full_size(job)
    is_fixed = "image_size" in settings.set_keys or settings.deterministic or job.is_atari
    if is_fixed or settings.plan != "auto" or job.network.encoder is not None:
        return []
    if size is None or size[0] * size[1] <= _MIN_PIXELS:
        return []
    factors = range(min(size) // _MIN_SIDE, 1, -1)
    return [(size[0] // factor, size[1] // factor) for factor in factors]


def safe_size(probe: EnvProbe, job: PlanRequest) -> tuple[int, int] | None:
    """The smallest of those at which sampled frames lose little."""
    sizes = smaller_sizes(job)
    size = probe.ask_with_retry("first_safe_size", sizes) if sizes else None
    return None if size is None or isinstance(size, Fault) else (size[0], size[1])


def resized(job: PlanRequest, size: tuple[int, int]) -> PlanRequest:
    spec = job.network.spec
    fields = tuple(replace(f, resize=size) if f.axes else f for f in spec.observations)
    network = replace(job.network, spec=replace(spec, observations=fields))
    return replace(job.with_settings(image_size=size), network=network)


def gain(full: PlanRequest, small: PlanRequest, env: EnvMeasurements, machine: Machine) -> float:
    """The speed-up from shrinking, assuming that a CNN's work grows with the pixels."""
    (height, width), (small_height, small_width) = (
        job.network.spec.images[0].stored_shape[:2] for job in (full, small)
    )
    factor = height * width / (small_height * small_width)
    slower = replace(machine, devices=tuple(_slower(device, factor) for device in machine.devices))
    try:
        full_rate = choose(full, env, slower).ranked[0].prediction.rate
        return choose(small, env, machine).ranked[0].prediction.rate / full_rate
    except UsageError:  # The full-size images would not fit in memory.
        return factor


def _slower(device: Device, factor: float) -> Device:
    def acting(small: Acting) -> Acting:
        return Acting(small.fixed, small.each * factor)

    def learning(small: Learning) -> Learning:
        return Learning(small.gradient_step * factor, small.each * factor)

    return replace(
        device,
        acting=acting(device.acting),
        acting_alone=acting(device.acting_alone),
        learning=learning(device.learning),
        learning_alone=learning(device.learning_alone),
    )
