"""The novelty bonus: how far an observation is from the earlier ones of its episode.

Distances are in fixed random features, so nothing is trained (as in RE3, arXiv 2102.09430).
Counting only within an episode keeps the bonus alive where each episode has a new layout.
"""

from __future__ import annotations

import math

import numpy as np

from outpace.data.normalize import Normalizer
from outpace.data.rollout import Rollout
from outpace.utils.jit import Array, kernel

_FEATURES = 16
_MEMORY = 512  # The most steps of an episode to compare with.
_MAX_PIXELS = 32_768  # A larger image is sampled.
_SCALE_STEPS = 4096  # The bonus is scaled by its usual size in about this many steps.


class Novelty:
    def __init__(self) -> None:
        self._projections: dict[int, Array] = {}  # By the input's width.
        # For each trajectory: a ring of features, and how many its episode has written.
        self._memory = np.zeros((0, _FEATURES, _MEMORY), np.float32)
        self._counts = np.zeros(0, np.int64)
        self._mean = self._square = self._weight = 0.0

    def bonus(self, rollout: Rollout, normalizer: Normalizer) -> Array:
        """For each row, the novelty of the next observation. A new one gets about 1.

        It is never negative, or the policy would learn to end its episodes.
        """
        rows = rollout.steps()
        if (new := int(rollout["trajectory"].max()) + 1 - len(self._counts)) > 0:
            self._memory = np.pad(self._memory, ((0, new), (0, 0), (0, 0)))
            self._counts = np.pad(self._counts, (0, new))
        features = self._features(rollout, normalizer)
        distances = _distances(rollout.table, rows, features, self._memory, self._counts)
        bonus = np.zeros(rollout.size)
        bonus[rows] = self._scaled(distances)
        return bonus

    def _features(self, rollout: Rollout, normalizer: Normalizer) -> Array:
        features = self._projected(normalizer.inputs(rollout, 0, rollout.size))
        for index, images in enumerate(rollout.observations.images):
            scale = np.mean(normalizer.image_scale(index, by_pixel=True)[1], dtype=np.float32)
            pixels = images[: rollout.size].reshape(rollout.size, -1)
            # A prime stride, so that it does not stay in one channel or a few columns.
            stride = (
                1
                if pixels.shape[1] <= _MAX_PIXELS
                else 7 ** math.ceil(math.log(pixels.shape[1] / _MAX_PIXELS, 7))
            )
            features += scale * self._projected(pixels[:, ::stride].astype(np.float32))
        return features

    def _projected(self, inputs: Array) -> Array:
        width = inputs.shape[1]
        if width not in self._projections:
            normals = np.random.default_rng(width).standard_normal((width, _FEATURES), np.float32)
            self._projections[width] = normals / np.float32(math.sqrt(max(1, width)))
        return np.asarray(inputs @ self._projections[width])

    def _scaled(self, values: Array) -> Array:
        """A plain mean would count revisits, and so pay more when new states are rare."""
        self._weight = min(self._weight + len(values), max(_SCALE_STEPS, len(values)))
        self._mean += (values.mean() - self._mean) * len(values) / self._weight
        self._square += (np.mean(values**2) - self._square) * len(values) / self._weight
        return np.asarray(values * self._mean / (self._square + 1e-12))


@kernel
def _distances(table: Array, rows: Array, features: Array, memory: Array, counts: Array) -> Array:
    """For each step, the distance from its next observation to the nearest one before it."""
    nearest, squares = np.empty(len(rows), np.float64), np.empty(memory.shape[2], np.float32)
    for i, row in enumerate(rows):
        trajectory, successor = table[row]["trajectory"], table[row]["successor"]
        if table[row]["start"]:
            counts[trajectory] = 0
        ring = memory[trajectory]
        for j in range(len(ring)):
            ring[j, counts[trajectory] % ring.shape[1]] = features[row, j]
        counts[trajectory] += 1
        held = min(counts[trajectory], ring.shape[1])
        squares[:] = 0
        for j in range(len(ring)):
            feature = features[successor, j]
            for k in range(held):
                squares[k] += (ring[j, k] - feature) * (ring[j, k] - feature)
        nearest[i] = math.sqrt(squares[:held].min())
    return nearest
