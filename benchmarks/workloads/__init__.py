"""The seven workloads. Each is a plain Gymnasium env that knows nothing of Outpace."""

from collections.abc import Callable
from dataclasses import dataclass

import gymnasium

from benchmarks.workloads.arena import Arena
from benchmarks.workloads.bandit import Bandit
from benchmarks.workloads.camera import Camera
from benchmarks.workloads.rgbd import Rgbd
from benchmarks.workloads.straggler import Straggler
from benchmarks.workloads.target import Target


def cartpole() -> gymnasium.Env:
    """Gymnasium's ordinary Python env, with the wrappers that `make` adds."""
    return gymnasium.make("CartPole-v1")


@dataclass(frozen=True)
class Workload:
    make: Callable[[], gymnasium.Env]
    instances: int = 1
    # A mean return that takes real learning, so that a fast run that learns nothing fails.
    goal: float | None = None


WORKLOADS = {
    "camera": Workload(Camera, goal=60.0),
    "arena": Workload(Arena, goal=0.7),
    "bandit": Workload(Bandit, goal=950.0),
    "target": Workload(Target, goal=0.9),
    "rgbd": Workload(Rgbd),
    "cartpole": Workload(cartpole, goal=475.0),
    "straggler": Workload(Straggler, instances=16),
}
