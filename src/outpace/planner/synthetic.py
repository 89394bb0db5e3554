"""Synthetic envs and weights, for timing and comparing a run's real policy and learner."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from outpace.collect.collector import Collector
from outpace.data.normalize import Normalizer
from outpace.data.rollout import rows_needed
from outpace.data.snapshot import Snapshot
from outpace.nn.policy import NetworkSpec, Policy
from outpace.utils.jit import Array
from outpace_worker.envs.actions import random_rows
from outpace_worker.envs.slots import READY, Slots
from outpace_worker.spec import Spec


class SyntheticPool:
    """A pool in which each trajectory repeats one random observation, and a step takes no time."""

    reset_seconds, restarts = 0.0, 0

    def __init__(self, spec: Spec, trajectories: int) -> None:
        rng = np.random.default_rng(0)
        self.spec, self.slots = spec, Slots(spec, trajectories)
        self.slots.current.vector[:] = random_rows(spec.vectors, trajectories, seed=0)
        for images in self.slots.current.images:
            noise = np.frombuffer(rng.bytes(images.size), np.uint8).reshape(images.shape)
            images[:] = noise if images.dtype == np.uint8 else noise / np.float32(255)
        self.slots.reward[:] = rng.normal(size=trajectories)
        self.slots.status[:] = READY
        self._ids = np.arange(trajectories, dtype=np.int64)

    def reset(self, seed: int) -> Array:
        return self._ids

    def send(self, ids: Array, actions: Array) -> None:
        pass

    def recv(self, deadline: float, at_most: float = math.inf) -> Array:
        return self._ids

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        return []


def synthetic_collector(spec: Spec, policy: Policy, trajectories: int, max_steps: int) -> Collector:
    capacity = rows_needed(max_steps + trajectories, trajectories, spec.frame_stack, endings=0)
    collector = Collector(SyntheticPool(spec, trajectories), policy, capacity)
    collector.reset(0)
    return collector


def perturbed_snapshot(
    weights: dict[str, Array], network: NetworkSpec, normalize: bool
) -> Snapshot:
    """Add noise to new weights. Their last layers are zero, which would block every gradient."""
    rng, weights = np.random.default_rng(0), dict(weights)
    for name, weight in weights.items():
        if weight.ndim == 2 and (name.startswith(("actor.", "critic.")) or not weight.any()):
            noise = rng.normal(0, 0.5 / math.sqrt(weight.shape[1]), weight.shape)
            weights[name] = weight + noise.astype(np.float32)
    return Snapshot(1, weights, Normalizer.unknown(network.spec, normalize))
