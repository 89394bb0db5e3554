"""Shrink large images, where a network that looked at every pixel would be the limit."""

from __future__ import annotations

from dataclasses import replace

from outpace.planner.choose import choose
from outpace.planner.env_probe import EnvProbe
from outpace.planner.measurements import Acting, Device, EnvMeasurements, Job, Learning, Machine
from outpace_worker.errors import Fault, UsageError

_LEAST_SIDE = 60
_LEAST_PIXELS = 128 * 128  # An image with no more is never shrunk.
LEAST_GAIN = 2.0


def full_size(job: Job) -> tuple[int, int] | None:
    """The height and width that the env draws, if all its images share them."""
    sizes = {replace(field, resize=()).stored_shape[:2] for field in job.network.spec.images}
    return sizes.pop() if len(sizes) == 1 else None


def smaller_sizes(job: Job) -> list[tuple[int, int]]:
    """By whole factors, which are the quickest to compute, and the smallest first."""
    settings, size = job.settings, full_size(job)
    is_settled = "image_size" in settings.set_keys or settings.deterministic or job.is_atari
    if is_settled or settings.plan != "auto" or job.network.encoder is not None:
        return []
    if size is None or size[0] * size[1] <= _LEAST_PIXELS:
        return []
    factors = range(min(size) // _LEAST_SIDE, 1, -1)
    return [(size[0] // factor, size[1] // factor) for factor in factors]


def harmless_size(instances: EnvProbe, job: Job) -> tuple[int, int] | None:
    """The smallest of those at which sampled frames lose little."""
    sizes = smaller_sizes(job)
    for _ in range(2 if sizes else 0):  # Simulators often fail once as they start.
        if not isinstance(size := instances.ask("first_harmless_size", sizes), Fault):
            return size and (size[0], size[1])
    return None


def resized(job: Job, size: tuple[int, int]) -> Job:
    spec = job.network.spec
    fields = tuple(replace(f, resize=size) if f.axes else f for f in spec.observations)
    network = replace(job.network, spec=replace(spec, observations=fields))
    return replace(job.with_settings(image_size=size), network=network)


def gain(full: Job, small: Job, env: EnvMeasurements, machine: Machine) -> float:
    """From facts about the small images: a CNN's work is taken to grow with their pixels."""
    (height, width), (less_high, less_wide) = (
        job.network.spec.images[0].stored_shape[:2] for job in (full, small)
    )
    times = height * width / (less_high * less_wide)
    slower = replace(machine, devices=tuple(_slower(device, times) for device in machine.devices))
    try:
        full_rate = choose(full, env, slower).ranked[0].prediction.rate
        return choose(small, env, machine).ranked[0].prediction.rate / full_rate
    except UsageError:  # They would not even fit.
        return times


def _slower(device: Device, times: float) -> Device:
    def acting(quick: Acting) -> Acting:
        return Acting(quick.fixed, quick.each * times)

    def learning(quick: Learning) -> Learning:
        return Learning(quick.gradient_step * times, quick.each * times)

    return replace(
        device,
        acting=acting(device.acting),
        acting_alone=acting(device.acting_alone),
        learning=learning(device.learning),
        learning_alone=learning(device.learning_alone),
    )
