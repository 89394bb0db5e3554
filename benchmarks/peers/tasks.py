"""The tasks that every side runs. The peers import this module, so it must not need Outpace."""

import os
from dataclasses import dataclass, field

from benchmarks.trials import TARGET_SETTINGS
from benchmarks.workloads import WORKLOADS


@dataclass(frozen=True)
class Task:
    """With a goal, times are compared: Outpace uses its defaults and the peers these settings.

    Without a goal, steps/s are compared at equal work: every side uses these settings.
    """

    workload: str
    seconds: float  # The time limit with a goal, and the minimum time without one.
    envs: int
    rollout_steps: int
    minibatch: int
    epochs: int
    learning_rate: float
    hidden: tuple[int, ...] = (64, 64)
    gamma: float = 0.99
    gae_lambda: float = 0.95
    entropy: float = 0.0
    goal: float | None = None
    has_images: bool = False  # If so, the network is the Nature CNN.
    is_slow_env: bool = False  # If so, each env instance gets a process.
    reward_scale: float = 1.0
    normalizes: bool = False  # If so, SB3 and SBX standardise observations and rewards.
    threads: int = 1  # For a peer's PyTorch.
    seeds: int = 3
    peers: tuple[str, ...] = ()  # If there are none, every peer runs.
    overrides: dict[str, dict] = field(default_factory=dict)  # Better settings for single peers.


_TARGET = {key: value for key, value in TARGET_SETTINGS.items() if key != "lr_schedule"}
_SMALL_BATCHES = {"envs": 16, "rollout_steps": 512, "minibatch": 256, "epochs": 4}
_LOWER_RATE = {"learning_rate": 1e-3, "gamma": 0.99, "gae_lambda": 0.95}
_PIXELS = {"rollout_steps": 256, "minibatch": 64, "epochs": 4, "learning_rate": 2.5e-4}
_PIXELS |= {"has_images": True, "threads": os.cpu_count()}
# The two peers that have been soonest from pixels.
_PIXEL_RACE = _PIXELS | {"envs": 8, "entropy": 0.01, "peers": ("sb3", "sample_factory")}
# Sample Factory and PufferLib need a Gymnasium that has only earlier versions of these envs.
_PHYSICS_RACE = {"envs": 32, "rollout_steps": 2048, "learning_rate": 2e-3, "normalizes": True}
_PHYSICS_RACE |= {"seeds": 5, "peers": ("sb3", "sbx")}

TASKS = {
    "target-1": Task("target", 4, envs=1, **_TARGET),
    "target-16": Task("target", 5, envs=16, threads=os.cpu_count(), **_TARGET),
    "cartpole": Task(
        "cartpole", 30, envs=32, rollout_steps=1024, minibatch=512, epochs=4, learning_rate=4e-3,
        gamma=0.98, gae_lambda=0.8, goal=WORKLOADS["cartpole"].goal, seeds=5,
        overrides={
            "sample_factory": _LOWER_RATE | {"reward_scale": 0.1},
            "rllib": {"reward_scale": 0.1},
        },
    ),
    "bandit": Task(
        "bandit", 15, **_SMALL_BATCHES, learning_rate=4e-3, reward_scale=1e-3,
        goal=WORKLOADS["bandit"].goal,
    ),
    "arena": Task("arena", 60, **_PIXEL_RACE, seeds=10, goal=WORKLOADS["arena"].goal),
    # Walking over and shooting once gives about 80, and random play about -170.
    "doom-basic": Task("doom-basic", 90, **_PIXEL_RACE, seeds=10, reward_scale=0.01, goal=70),
    # Random play kills one or two monsters before it dies, which costs 1.
    "doom-center": Task("doom-center", 300, **_PIXEL_RACE, goal=5),
    "hallway": Task("hallway", 300, **_PIXEL_RACE, goal=0.9),
    "camera": Task("camera", 8, envs=1, **_PIXELS, is_slow_env=True),
    "straggler": Task("straggler", 8, **_SMALL_BATCHES, learning_rate=1e-3, is_slow_env=True),
    # Nothing learns here: one env steps in another process, through each side's vector env.
    "rgbd": Task(
        "rgbd", 2, envs=1, rollout_steps=64, minibatch=0, epochs=0, learning_rate=0, seeds=10,
        peers=("sb3", "pufferlib", "rllib"),  # SBX uses SB3's, and Sample Factory has none.
    ),
    # The settings of RL Baselines3 Zoo, which has more of them in `with_sb3.py`.
    "cheetah": Task(
        "HalfCheetah-v5", 2400, envs=1, rollout_steps=512, minibatch=64, epochs=20,
        learning_rate=2.0633e-5, hidden=(256, 256), gamma=0.98, gae_lambda=0.92,
        entropy=0.000401762, normalizes=True, goal=2000, seeds=1, peers=("sb3",),
    ),
    "lander": Task(
        "LunarLander-v3", 60, **_PHYSICS_RACE, minibatch=256, epochs=4, gamma=0.999,
        gae_lambda=0.98, entropy=0.01, goal=200,
    ),
    "hopper": Task(
        "Hopper-v5", 120, **_PHYSICS_RACE, minibatch=512, epochs=10, gamma=0.995, goal=2000,
    ),
}  # fmt: skip
