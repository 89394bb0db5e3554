"""Detect outliers, so that one extreme number cannot spoil a run's normalisation for good.

Size alone does not mark a glitch: a goal may really be worth 1,000 steps' rewards. So a value is an
outlier if it is far beyond the largest size that keeps recurring.
"""

from __future__ import annotations

import logging
import math
from dataclasses import replace

import numpy as np

from outpace.data.normalize import InlierRange, Moments, Normalizer, sampled_images, spread_out
from outpace.data.rollout import Rollout
from outpace.utils.jit import Array, kernel
from outpace_worker.spec import NUMBERS, Spec, spans

_PREFIX = "outliers."  # It begins the names of these arrays in a learner's state.

# Sizes are counted in buckets, each four times as wide as the last. Smaller ones are ignored.
_SIZES = 4.0 ** np.arange(-15, 34)
_BUCKETS = len(_SIZES) - 1
_ROWS_COUNTED = 256  # Of each rollout.
_OBSERVATION_FACTOR = 8.0  # An outlier is at least this many times the usual size.
_OBSERVATION_SHARE = 0.01  # What is rarer than this is over 10 standard deviations away.
_REWARD_FACTOR = 32.0
_MEDIAN_FACTOR = 16.0  # No outlier is within this many times the first rewards' median size.
_REWARD_SHARE = 1e-4  # Of all steps.
# A large value that repeats exactly is a sentinel such as "no reading". It does not set the scale.
_MIN_SENTINEL = 100.0
_COUNT_WHEN_REAL = 1000  # Large values that came more often than this were real.
_REPORTED_DEVIATIONS = 100.0  # A value closer to the mean is only a heavy tail.
_FINAL_REWARD_FACTOR = 1000.0  # A goal or a crash is often worth this much more than any step.

log = logging.getLogger("outpace")


class Outliers:
    """Updates a normaliser from each rollout, with outliers left out, and limits rewards."""

    def __init__(self, spec: Spec, reward_clip: float | None) -> None:
        self.reward_limit = self._reward_clip = reward_clip or math.inf
        widths = {"vector": spec.vector_size} | {
            f"image{i}": field.stored_shape[2]
            for i, field in enumerate(spec.images)
            if field.stored_dtype != "uint8"
        }
        self._observations = {name: _Deviations(width) for name, width in widths.items()}
        self._reward_counts = np.zeros((1, _BUCKETS))
        self._steps, self._largest_reward = 0, 0.0  # The largest that the returns' scale has seen.
        self._least_limit = 0.0
        self._is_number = np.zeros(spec.vector_size, bool)
        for field, span in zip(spec.vectors, spans(spec.vectors), strict=True):
            self._is_number[span] = field.kind == NUMBERS
        self._reported: set[str] = set()
        self._ranges: dict[str, InlierRange] = {}  # As of the last rollout.

    def update(self, normalizer: Normalizer, rollout: Rollout, rows: Array) -> Normalizer:
        trajectories, rewards = rollout["trajectory"][rows], rollout["reward"][rows]
        # A glitch often hits every env instance, for example when each meets the same bug at start.
        recurring = 2 * int(trajectories.max()) + 10
        if self._limit_rewards(rewards, trajectories, recurring):
            moments = normalizer.moments | {"returns": Moments.unknown(1)}
            normalizer = replace(normalizer, moments=moments)
        self._report_rewards(rewards, rollout["terminated"][rows])
        if not normalizer.enabled:
            return normalizer
        ranges = self._ranges
        for name, deviations in self._observations.items():
            if name == "vector":
                samples = rollout.observations.vector[spread_out(rows, _ROWS_COUNTED)]
            else:
                images = rollout.observations.images[int(name.removeprefix("image"))]
                pixels = images[sampled_images(rows)].reshape(-1, images.shape[-1])
                # An odd stride, so that it does not stay in a few columns.
                samples = pixels[:: 1 + 2 * (len(pixels) // 100_000)].astype(np.float64)
            ranges[name] = deviations.inlier_range(samples, recurring, normalizer.moments[name])
        normalizer = normalizer.with_observations(rollout, rows, ranges)
        self._report_observations(normalizer, rollout, rows, ranges["vector"])
        return normalizer

    def without_outliers(self, vectors: Array) -> Array:
        """Observation vectors of the last rollout, with each outlier replaced by the center."""
        center, radius, _ = self._ranges.get("vector", (0.0, np.inf, None))
        return np.where(np.abs(vectors - center) <= radius, vectors, center)

    def state(self) -> dict[str, Array]:
        arrays = {
            f"{name}.{part}": array.copy()
            for name, deviations in self._observations.items()
            for part, array in vars(deviations).items()
        }
        arrays["reward_counts"] = self._reward_counts.copy()
        arrays["totals"] = np.array([self._steps, self._largest_reward, self._least_limit])
        return {_PREFIX + name: array for name, array in arrays.items()}

    def restore(self, normalizer: Normalizer, state: dict[str, Array] | None) -> None:
        """Restore the counts. If none were saved, trust the scales that the policy was trained on.

        With no state at all the task may be a new one, with other rewards.
        """
        if state and f"{_PREFIX}totals" in state:
            for name, deviations in self._observations.items():
                for part, array in vars(deviations).items():
                    array[...] = state[f"{_PREFIX}{name}.{part}"]
            self._reward_counts[...] = state[f"{_PREFIX}reward_counts"]
            steps, self._largest_reward, self._least_limit = state[f"{_PREFIX}totals"].tolist()
            self._steps = int(steps)
            return
        for name, deviations in self._observations.items():
            if normalizer.moments[name].count:
                deviations.trust(normalizer.moments[name])
        if state and normalizer.moments["returns"].count:
            mean, std = normalizer.return_scale
            self._reward_counts[0, _bucket(abs(mean) + std)] += _COUNT_WHEN_REAL

    def _limit_rewards(self, rewards: Array, trajectories: Array, recurring: int) -> bool:
        """Set `reward_limit`. True if an earlier reward now proves to have been an outlier."""
        sizes = np.minimum(np.abs(rewards), self._reward_clip)
        # A size counts once per trajectory, so that a burst of glitches is not a recurrence.
        is_seen, is_nonzero = np.zeros((trajectories.max() + 1, _BUCKETS), bool), sizes >= _SIZES[0]
        is_seen[trajectories[is_nonzero], _bucket(sizes[is_nonzero])] = True
        self._reward_counts += is_seen.sum(axis=0)
        if not self._steps:  # With few trajectories, the first counts say little about the sizes.
            self._least_limit = _MEDIAN_FACTOR * float(np.median(sizes))
        self._steps += len(rewards)
        needed = float(max(recurring, _REWARD_SHARE * self._steps))
        usual = _usual_sizes(self._reward_counts, needed, 0.0)
        limit = max(_REWARD_FACTOR * float(usual[0, 0]), self._least_limit)
        peak = float(sizes.max())
        self.reward_limit = min(limit, self._reward_clip)
        must_reset = self._largest_reward > 4 * limit  # Allow a drop of one bucket.
        self._largest_reward = max(0.0 if must_reset else self._largest_reward, min(peak, limit))
        return must_reset

    def _report_rewards(self, rewards: Array, terminated: Array) -> None:
        sizes = np.minimum(np.abs(rewards), self._reward_clip)
        sizes[terminated] /= _FINAL_REWARD_FACTOR
        if sizes.max() > self.reward_limit:
            self._report(
                "reward",
                f"A reward was {rewards[sizes.argmax()]:g}, far beyond all others. "
                "Such rewards are clipped for the critic, unless they keep recurring.",
            )

    def _report_observations(
        self, normalizer: Normalizer, rollout: Rollout, rows: Array, usual: InlierRange
    ) -> None:
        moments, fields = normalizer.moments["vector"], rollout.spec.vectors
        radius = np.maximum(usual.radius, _REPORTED_DEVIATIONS * moments.std)
        radius[~self._is_number] = np.inf
        row, column = _first_beyond(rollout.observations.vector, rows, usual.center, radius)
        for field, span in zip(fields, spans(fields), strict=True):
            if span.start <= column < span.stop:
                self._report(
                    field.name(),
                    f"{field.element_name(column - span.start)} was "
                    f"{rollout.observations.vector[row, column]:g}, where "
                    f"{moments.mean[column]:.3g} +/- {moments.std[column]:.3g} is usual. "
                    "Such outliers are left out of the running statistics.",
                )

    def _report(self, topic: str, message: str) -> None:
        if topic not in self._reported:
            self._reported.add(topic)
            log.warning(message)


class _Deviations:
    """For each element or channel, a histogram of its distances from the center."""

    def __init__(self, width: int) -> None:
        # These attributes' names are keys in checkpoints.
        self.counts = np.zeros((width, _BUCKETS))
        self.last = np.zeros((width, _BUCKETS))  # The last value that each bucket counted.
        self.center = np.zeros(width)
        self.rollouts = np.zeros(1, np.int64)

    def inlier_range(self, samples: Array, recurring: int, moments: Moments) -> InlierRange:
        self.rollouts += 1
        if int(self.rollouts[0]).bit_count() == 1:  # Ever more rarely, so that drift is counted.
            self.center[:] = _median_of_distinct(samples[:: 1 + len(samples) // _ROWS_COUNTED])
        _count(samples, self.center, self.counts, self.last)
        size, beyond = _usual_sizes(self.counts, float(recurring), _OBSERVATION_SHARE)
        radius = _OBSERVATION_FACTOR * size
        # An element's first change cannot be judged, and may turn out to have been a glitch.
        std = np.sqrt(self._by_channel(moments.variance))
        must_reset = (std > radius) & (beyond < _COUNT_WHEN_REAL) & (moments.count > 0)
        return InlierRange(self.center.copy(), radius, must_reset)

    def trust(self, moments: Moments) -> None:
        std = np.sqrt(self._by_channel(moments.variance))
        varied = np.flatnonzero(std >= _SIZES[0])
        self.counts[varied, _bucket(std[varied])] += _COUNT_WHEN_REAL

    def _by_channel(self, values: Array) -> Array:
        width = len(self.center)
        return values if len(values) == width else values.reshape(-1, width).mean(axis=0)


def _bucket(sizes: Array | float) -> Array:
    return np.asarray(np.searchsorted(_SIZES[1:-1], sizes, side="right"))


def _median_of_distinct(samples: Array) -> Array:
    """Each column's median, with a sentinel counted once. A tie goes to the value nearer zero."""
    ordered = np.sort(samples, axis=0)
    rank = np.cumsum(np.diff(ordered, axis=0, prepend=-np.inf) > 0, axis=0)
    low, high = (
        np.take_along_axis(ordered, (rank >= middle).argmax(axis=0)[None], axis=0)[0]
        for middle in ((rank[-1] + 1) // 2, rank[-1] // 2 + 1)
    )
    return np.asarray(np.where(np.abs(low) <= np.abs(high), low, high))


@kernel
def _count(samples: Array, center: Array, counts: Array, last: Array) -> None:
    for i in range(len(samples)):
        for j in range(len(center)):
            size = abs(samples[i, j] - center[j])
            if size >= _SIZES[0]:
                bucket = min((math.frexp(size / _SIZES[0])[1] - 1) // 2, _BUCKETS - 1)
                if size < _MIN_SENTINEL or abs(samples[i, j]) + 1 != last[j, bucket]:
                    counts[j, bucket] += 1
                    last[j, bucket] = abs(samples[i, j]) + 1  # Never 0, which means none yet.


@kernel
def _usual_sizes(counts: Array, recurring: float, share: float) -> Array:
    """For each row of counts, the largest size that recurs, and how many values were larger."""
    found = np.zeros((2, len(counts)), np.float64)
    for j in range(len(counts)):
        total = 0.0
        for bucket in range(_BUCKETS):
            total += counts[j, bucket]
        needed = min(max(recurring, share * total), total // 2 + 1)  # At most the median.
        found[0, j] = np.inf
        for bucket in range(_BUCKETS - 1, -1, -1):
            if found[1, j] + counts[j, bucket] >= needed:
                found[0, j] = _SIZES[bucket + 1]
                break
            found[1, j] += counts[j, bucket]
    return found


@kernel
def _first_beyond(vectors: Array, rows: Array, center: Array, radius: Array) -> tuple[int, int]:
    for row in rows:
        for j in range(len(center)):
            if abs(vectors[row, j] - center[j]) > radius[j]:
                return row, j
    return -1, -1
