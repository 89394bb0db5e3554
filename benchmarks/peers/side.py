"""The setup that one side's process receives, and the envs that it trains on."""

import json
import sys
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.spaces import Box

from benchmarks.peers.stopwatch import Stopwatch
from benchmarks.peers.tasks import TASKS, Task
from benchmarks.workloads import WORKLOADS
from benchmarks.workloads.first_person import FIRST_PERSON


@dataclass(frozen=True)
class TrialSetup:
    side: str
    row: str
    seed: int
    changes: dict  # Overrides for the task's settings.
    folder: str
    cartpole_file: str  # From the newest Gymnasium, since an older CartPole is twice as fast.

    @classmethod
    def from_argv(cls) -> "TrialSetup":
        return cls(**json.loads(sys.argv[1]))

    @property
    def task(self) -> Task:
        task = TASKS[self.row]
        return replace(task, **task.overrides.get(self.side, {}) | self.changes)

    def plain_env(self) -> gymnasium.Env:
        name = self.task.workload
        if name == "cartpole":
            env = gymnasium.wrappers.TimeLimit(_cartpole_class(self.cartpole_file)(), 500)
        elif name in FIRST_PERSON:
            env = FIRST_PERSON[name]()
        else:
            env = WORKLOADS[name].make() if name in WORKLOADS else gymnasium.make(name)
        # PufferLib spends a step on each reset, and learns from it.
        return Stopwatch(env, self.folder, counts_resets=self.side == "pufferlib")

    def prepared_env(self) -> gymnasium.Env:
        """Return the env with the scaling that a peer's user would add by hand."""
        env, scale = self.plain_env(), self.task.reward_scale
        if scale != 1:
            env = gymnasium.wrappers.TransformReward(env, lambda reward: scale * reward)
        if isinstance(env.action_space, Box) and (env.action_space.low != -1).any():
            env = gymnasium.wrappers.RescaleAction(env, np.float32(-1), np.float32(1))
        return ImageOnly(env) if self.task.workload == "camera" else env


class ImageOnly(gymnasium.ObservationWrapper):
    """Drops the state vector, since not every peer takes an image and a vector together."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self.observation_space = env.observation_space["camera"]

    def observation(self, observation):
        return observation["camera"]


@cache
def _cartpole_class(file: str) -> type:
    """Load CartPole from `file`, without the vector env that an older Gymnasium cannot define."""
    source = Path(file).read_text().split("class CartPoleVectorEnv")[0]
    lines = [line for line in source.splitlines() if "import AutoresetMode" not in line]
    exec("\n".join(lines), names := {"__name__": "cartpole"})
    return names["CartPoleEnv"]
