"""Running statistics of observations and returns, and how they turn raw values into inputs."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from outpace.data.rollout import ROW, Rollout
from outpace.utils.jit import Array, helper, kernel
from outpace_worker.spec import CATEGORY, FLOAT32_MAX, Field, Spec

# In standard deviations. Beyond this limit an input grows as a logarithm. An extreme reading then
# cannot swamp the network, and different readings still give different inputs.
INPUT_LIMIT = 10.0
_IMAGES_SAMPLED = 64  # From each rollout, for the statistics of images.
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
_MIN_CONTRAST = 0.04  # A share of the range. It limits how much a still image is magnified.
# For one element of the vector: subtract, multiply and compress, or make it one-hot of `choices`.
_TRANSFORM = np.dtype(
    [(name, np.float64) for name in ("shift", "scale", "limit", "tail", "choices")]
)
_NO_TABLE = np.zeros(0, ROW)


class InlierRange(NamedTuple):
    """For each element or channel, the values that the statistics accept."""

    center: Array  # The statistics use this in place of an outlier.
    radius: Array  # A value farther than this from the center is an outlier.
    reset: Array  # True where the statistics so far must be dropped.


@dataclass(frozen=True)
class Moments:
    count: float
    mean: Array
    variance: Array
    deviation: Array  # The mean distance from the mean.

    @classmethod
    def unknown(cls, size: int) -> Moments:
        return cls(0.0, np.zeros(size), np.ones(size), np.ones(size))

    @property
    def std(self) -> Array:
        return np.asarray(np.sqrt(self.variance) + 1e-8)

    @property
    def scale(self) -> Array:
        """One over the standard deviation, except in two cases.

        An element that has never varied gets zero, or any change would be a huge input. An element
        that rarely changes is scaled by the size of its changes, which is many standard deviations.
        """
        has_varied = np.sqrt(self.variance) > 1e-14 * np.abs(self.mean) + 1e-12
        typical_change = self.variance / (3 * self.deviation + 1e-300)
        return np.asarray(has_varied / np.maximum(self.std, typical_change))

    def including(self, samples: Array, rows: Array, inliers: InlierRange | None = None) -> Moments:
        width, total = samples.shape[1], self.count + len(rows)
        if inliers is None:
            inliers = InlierRange(np.zeros(width), np.full(width, np.inf), np.zeros(width, bool))
        elif len(inliers.center) != width:
            inliers = InlierRange(*(np.resize(each, width) for each in inliers))
        old = self.mean, self.variance, self.deviation
        return Moments(total, *_updated(*old, len(rows) / total, samples, rows, *inliers))


@dataclass(frozen=True)
class Normalizer:
    """Frozen statistics. With `enabled` off they never change, and values pass as they are."""

    spec: Spec
    enabled: bool
    moments: dict[str, Moments]  # "vector", "returns", and per pixel "image0", "image1", ...
    tail: float = 1.0  # Multiplies the logarithm beyond `INPUT_LIMIT`. Zero clips there.

    @classmethod
    def unknown(cls, spec: Spec, enabled: bool) -> Normalizer:
        sizes = {"vector": spec.vector_size, "returns": 1}
        if spec.policies:  # Each has its own statistics.
            return cls(spec, False, {"returns": Moments.unknown(1)})
        sizes |= {f"image{i}": math.prod(f.stored_shape) for i, f in enumerate(spec.images)}
        return cls(spec, enabled, {name: Moments.unknown(size) for name, size in sizes.items()})

    def for_a_new_task(self, resets_return_scale: bool) -> Normalizer:
        """The same statistics, but new returns soon outweigh the old, whose scale may differ.

        An off-policy learner's unit of returns can only grow, so it is reset.
        """
        returns = Moments.unknown(1) if resets_return_scale else self.moments["returns"]
        lighter = replace(returns, count=min(returns.count, 1.0))
        return replace(self, moments=self.moments | {"returns": lighter})

    def with_observations(
        self, rollout: Rollout, rows: Array, ranges: Mapping[str, InlierRange] | None = None
    ) -> Normalizer:
        """The statistics, updated with these rows' observations."""
        if not self.enabled:
            return self
        samples = {"vector": (rollout.observations.vector, rows)}
        for i, images in enumerate(rollout.observations.images):
            samples[f"image{i}"] = images.reshape(len(images), -1), sampled_images(rows)
        updated = {
            name: self.moments[name].including(*each, (ranges or {}).get(name))
            for name, each in samples.items()
        }
        return replace(self, moments=self.moments | updated)

    def with_vectors(self, vectors: Array) -> Normalizer:
        if not self.enabled:
            return self
        updated = self.moments["vector"].including(vectors, np.arange(len(vectors)))
        return replace(self, moments=self.moments | {"vector": updated})

    def with_return_unit_of_at_least(self, unit: float) -> Normalizer:
        """For off-policy critics, which scale returns but do not shift them. Always enabled."""
        if unit <= (self.return_scale[1] if self.moments["returns"].count else 0.0):
            return self
        returns = Moments(1.0, np.zeros(1), np.full(1, unit**2), np.full(1, unit))
        return replace(self, moments=self.moments | {"returns": returns})

    def with_returns(self, returns: Array, rows: Array) -> Normalizer:
        if not self.enabled:
            return self
        updated = self.moments["returns"].including(returns.reshape(-1, 1), rows)
        return replace(self, moments=self.moments | {"returns": updated})

    @cached_property
    def return_scale(self) -> tuple[float, float]:
        """The mean and the standard deviation of returns, in the env's reward units."""
        returns = self.moments["returns"]
        return float(returns.mean[0]), float(returns.std[0]) if returns.count else 1.0

    def scale_returns(self, returns: Array) -> Array:
        """From the env's reward units to the critic's."""
        mean, std = self.return_scale
        return (returns - mean) / std

    def unscale_values(self, values: Array) -> Array:
        """From the critic's units to the env's reward units."""
        mean, std = self.return_scale
        return mean + std * values.astype(np.float64)

    @cached_property
    def transforms(self) -> Array:
        """What `write_inputs` does with each element of the observation vector."""
        transforms = np.zeros(self.spec.vector_size, _TRANSFORM)
        transforms["scale"], transforms["limit"] = 1.0, np.inf
        moments, start = self.moments["vector"], 0
        for field in self.spec.vectors:
            span = slice(start, start := start + field.size)
            part = transforms[span]
            if field.kind == CATEGORY:
                part["shift"], part["choices"] = field.low, field.choices
            elif field.is_standardised and self.enabled:
                part["shift"], part["scale"] = moments.mean[span], moments.scale[span]
                part["limit"], part["tail"] = INPUT_LIMIT, self.tail
        return transforms

    def image_scale(self, index: int, by_pixel: bool) -> tuple[Array, Array]:
        """What to subtract from an image, and then multiply it by.

        `by_pixel` subtracts the mean image. Otherwise a static background would swamp a small
        moving object, and a CNN would need several times the steps to find it.
        """
        field, moments = self.spec.images[index], self.moments[f"image{index}"]
        is_bytes, brightest = field.stored_dtype == "uint8", _brightest(field)
        if not (self.enabled and moments.count) or (is_bytes and not by_pixel):
            return np.zeros(1), np.full(1, 1 / brightest)
        means = moments.mean.reshape(field.stored_shape)
        variance = moments.variance.reshape(field.stored_shape).mean(axis=(0, 1))
        if is_bytes:
            return means, 1 / np.maximum(np.sqrt(variance), _MIN_CONTRAST * brightest)
        deviation = moments.deviation.reshape(field.stored_shape).mean(axis=(0, 1))
        if not by_pixel:
            variance += means.var(axis=(0, 1))
            deviation += means.std(axis=(0, 1))
        channels = Moments(moments.count, means.mean(axis=(0, 1)), variance, deviation)
        return means if by_pixel else channels.mean, channels.scale

    def pixel_transform(self, index: int, by_pixel: bool) -> Array:
        """`image_scale` as two images. An input is the first, plus the second times the pixel."""
        shift, scale = self.image_scale(index, by_pixel)
        both = np.empty((2, *self.spec.images[index].stored_shape), np.float32)
        both[0], both[1] = -shift * scale, scale
        return both

    def inputs(self, rollout: Rollout, start: int, stop: int) -> Array:
        """The network's inputs for the observation vectors of these rows."""
        inputs = np.empty((stop - start, input_size(self.spec)), np.float32)
        vectors = rollout.observations.vector
        write_inputs(rollout.table, vectors, start, self.transforms, self.spec.frame_stack, inputs)
        return inputs

    def stacked_inputs(self, vectors: Array) -> Array:
        """The network's inputs for raw vectors of shape (samples, frames, elements)."""
        samples, stack, width = vectors.shape
        inputs = np.empty((samples * stack, input_size(self.spec) // stack), np.float32)
        write_inputs(_NO_TABLE, vectors.reshape(len(inputs), width), 0, self.transforms, 1, inputs)
        return inputs.reshape(samples, stack * inputs.shape[1])

    def to_tensors(self) -> dict[str, Array]:
        return {"tail": np.array([self.tail])} | {
            f"{name}.{part}": np.atleast_1d(getattr(moments, part))
            for name, moments in self.moments.items()
            for part in ("count", "mean", "variance", "deviation")
        }

    @classmethod
    def from_tensors(cls, spec: Spec, enabled: bool, tensors: dict[str, Array]) -> Normalizer:
        moments = {
            name: Moments(
                float(tensors[f"{name}.count"][0]),
                tensors[f"{name}.mean"],
                tensors[f"{name}.variance"],
                tensors[f"{name}.deviation"],
            )
            for name in cls.unknown(spec, enabled).moments
        }
        return cls(spec, enabled, moments, float(tensors["tail"][0]))


def sampled_images(rows: Array) -> Array:
    return spread_out(rows, _IMAGES_SAMPLED)


def spread_out(rows: Array, most: int) -> Array:
    """Some of the rows. A fixed stride might see only one env, or one phase of a gait."""
    count = math.ceil(len(rows) / (1 + len(rows) // most))
    if count == len(rows):
        return rows
    steps = np.arange(count)
    return np.asarray(rows[((steps + steps * _GOLDEN_RATIO % 1) * len(rows) / count).astype(int)])


def compressed(inputs: Any, tail: float) -> Any:
    """What `write_inputs` does beyond the limit, for a tensor."""
    within = inputs.clamp(-INPUT_LIMIT, INPUT_LIMIT)
    if not tail:
        return within
    beyond = (inputs - within).abs().clamp(max=FLOAT32_MAX)  # Scaling may have overflowed.
    return within + tail * (1 + beyond).log() * within / INPUT_LIMIT


def field_width(field: Field) -> int:
    return sum(field.choices) if field.kind == CATEGORY else field.size


def input_size(spec: Spec) -> int:
    return spec.frame_stack * sum(field_width(field) for field in spec.vectors)


def critic_only_inputs(spec: Spec) -> Array:
    """For each of the network's inputs, whether only the critic sees it."""
    flags = np.array([field.is_critic_only for field in spec.vectors], bool)
    return np.tile(flags.repeat(list(map(field_width, spec.vectors))), spec.frame_stack)


def _brightest(field: Field) -> float:
    return field.high[0] if 0 < field.high[0] < 1e30 else 1.0


@kernel
def write_inputs(
    table: Array, vectors: Array, start: int, transforms: Array, stack: int, inputs: Array
) -> None:
    """Fill `inputs` for the rows from `start` on, each with its frames, oldest first."""
    width = inputs.shape[1] // stack
    for i in range(len(inputs)):
        row = start + i
        for frame in range(stack - 1, -1, -1):
            column = frame * width
            for j in range(len(transforms)):
                transform = transforms[j]
                value = (vectors[row, j] - transform["shift"]) * transform["scale"]
                if transform["choices"] == 0:
                    if abs(value) > transform["limit"]:
                        beyond = transform["tail"] * math.log1p(abs(value) - transform["limit"])
                        value = math.copysign(transform["limit"] + beyond, value)
                    inputs[i, column] = value
                    column += 1
                else:
                    for choice in range(int(transform["choices"])):
                        inputs[i, column] = value == choice
                        column += 1
            row = table[row]["previous"] if frame else row


@kernel
def _updated(
    old_mean: Array,
    old_variance: Array,
    old_deviation: Array,
    share: float,
    samples: Array,
    rows: Array,
    center: Array,
    radius: Array,
    reset: Array,
) -> tuple[Array, Array, Array]:
    """The updated moments. `share` is these rows' share of all rows so far."""
    width = samples.shape[1]
    mean, shift = np.zeros(width, np.float64), np.zeros(width, np.float64)
    variance, deviation = np.zeros(width, np.float64), np.zeros(width, np.float64)
    # Sums are of distances from the first row, which keeps the detail of values far from zero.
    for j in range(width):
        mean[j] = _inlier(samples[rows[0], j], center[j], radius[j])
    for row in rows:
        for j in range(width):
            shift[j] += _inlier(samples[row, j], center[j], radius[j]) - mean[j]
    for j in range(width):
        mean[j] += shift[j] / len(rows)
        if share < 1 and not reset[j]:
            mean[j] = old_mean[j] + share * (mean[j] - old_mean[j])
    for row in rows:
        for j in range(width):
            distance = abs(_inlier(samples[row, j], center[j], radius[j]) - mean[j])
            variance[j] += distance * distance
            deviation[j] += distance
    for j in range(width):
        old, moved = 0.0 if reset[j] else 1 - share, abs(mean[j] - old_mean[j])
        variance[j] = old * (old_variance[j] + moved * moved) + (1 - old) * variance[j] / len(rows)
        deviation[j] = old * max(old_deviation[j], moved) + (1 - old) * deviation[j] / len(rows)
    return mean, variance, deviation


@helper
def _inlier(value: float, center: float, radius: float) -> float:
    return float(value) if abs(value - center) <= radius else center
