"""The trials of `benchmarks.limits`. Each function measures one side, once.

In `update` and `matrix_multiply`, "steps" counts floating-point operations.
"""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import pairwise
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete
from threadpoolctl import threadpool_limits

from benchmarks import worker_trials
from benchmarks.harness import rate
from benchmarks.trials import TARGET_SETTINGS, figures, train
from benchmarks.worker_trials import timed
from benchmarks.workloads import WORKLOADS, Target

_SECONDS = {"camera": 12, "straggler": 8, "arena": 5, "rgbd": 5}


def matrix_multiply(seed: int, threads: int, seconds: float) -> dict:
    """Return the best float32 rate among NumPy, PyTorch and Outpace's kernel on cached data.

    A BLAS may not use the CPU's widest vectors, so on its own it would set the ceiling too low.
    """
    import torch

    torch.set_num_threads(threads)
    matrices, size, runs = np.random.default_rng(seed).random((3, 1024, 1024), np.float32), 1024, {}
    with threadpool_limits(threads):
        for name, multiply, (a, b, c) in (
            ("numpy", np.matmul, matrices),
            ("torch", torch.mm, torch.tensor(matrices)),
        ):
            runs[name] = timed(partial(multiply, a, b, out=c), seconds / 3, 2 * size**3)
    time.sleep(0.3)  # BLAS threads keep spinning for a while after a product.
    with ThreadPoolExecutor(threads) as pool:
        own = list(pool.map(_own_product(), [seconds / 3] * threads))
    runs["own"] = {"steps": sum(map(rate, own)), "seconds": 1.0}
    return max(runs.values(), key=rate) | {name: rate(run) for name, run in runs.items()}


def _own_product():
    import numba

    from outpace.nn.compiled.matmul import affine, aligned_zeros

    @numba.njit(nogil=True)
    def multiply(y, x, weights, bias):
        for _ in range(100):
            affine(y, x, weights, bias)

    def arrays():
        y, x, weights, bias = (aligned_zeros(rows, 128) for rows in (256, 256, 128, 1))
        return y, x, weights, bias[0]

    multiply(*arrays())  # Compile it before any thread is timed.
    return lambda seconds: timed(partial(multiply, *arrays()), seconds, 100 * 2 * 256 * 128**2)


def update(seed: int, threads: int, seconds: float) -> dict:
    """Time PPO's update on `target`: statistics, values, advantages, shuffling, loss and Adam.

    Only the operations of its matrix products count as work done.
    """
    learner, backend, rollout = _learner_with_a_rollout(seed, threads)
    forward, backward = np.transpose(
        [_operations_per_row(outputs) for outputs in (rollout.spec.action_size, 1)]
    )
    steps, epochs = len(rollout.steps()), TARGET_SETTINGS["epochs"]
    operations = epochs * steps * (forward + backward).sum() + rollout.size * forward[1]

    def learn() -> None:
        rollout["version"][:] = learner.snapshot().version  # No lag, as in a run with no overlap.
        learner.step(1e-3)  # A tiny rate, or the repeated rollout would soon be all clipped.

    with closing(backend), threadpool_limits(1, "blas"):
        return timed(learn, seconds, float(operations))


def _operations_per_row(outputs: int) -> tuple[int, int]:
    """Count a network's forward and backward operations. The inputs need no gradient."""
    sizes = *Target().observation_space.shape, *TARGET_SETTINGS["hidden"], outputs
    layers = [2 * n * m for n, m in pairwise(sizes)]
    return sum(layers), 2 * sum(layers) - layers[0]


def _learner_with_a_rollout(seed: int, threads: int):
    from outpace.algorithms import factory
    from outpace.collect.collector import Collector
    from outpace.collect.pool import InlinePool
    from outpace.config import defaults
    from outpace.config.plan import Plan
    from outpace.data.rollout import rows_needed
    from outpace.nn.policy import NetworkSpec
    from outpace.utils.threads import Cores
    from outpace_worker.envs.factory import EnvFactory, Preprocessing
    from outpace_worker.envs.resolve import EnvSource

    envs, steps, cores = 16, TARGET_SETTINGS["rollout_steps"], Cores(threads, threads)
    env_factory = EnvFactory(EnvSource(Target, {}), Preprocessing(), seed)
    settings = defaults.before_launch(TARGET_SETTINGS | {"env": Target, "seed": seed, "envs": envs})
    config = defaults.resolve(settings, env_factory.spec, None, False)
    network = NetworkSpec.of(env_factory.spec, config, None)
    plan = Plan("inline", envs, 0, "cpu", "compiled", False, "cpu", "compiled", 1, threads)
    backend = factory.make_backend(config, network, plan, cores)
    learner = factory.make_learner(config, network, backend, cores, None)
    policy = factory.make_policy(network, "compiled", "cpu", envs, seed)
    pool = InlinePool(env_factory.start(envs, try_native=False))
    collector = Collector(pool, policy, rows_needed(steps, envs, 1, endings=steps))
    collector.load(learner.snapshot())
    collector.reset(seed)
    learner.observe(rollout := collector.collect(steps))
    return learner, backend, rollout


def training(seed: int, workload: str) -> dict:
    """Train with the defaults, under the plan that the planner picks."""
    task = WORKLOADS[workload]
    instances = {"envs": task.instances} if task.instances > 1 else {}
    run, _ = train(task.make, seed=seed, time=_SECONDS.get(workload, 3), **instances)
    return figures(run) | {"shares": run.shares, "plan": run.plan["kind"]}


def ceiling(seed: int, workload: str) -> dict:
    if workload in ("camera", "straggler"):
        return worker_trials.ceiling(seed, workload, _SECONDS[workload])
    return worker_trials.two_bare_loops(seed, workload, instances=16, seconds=1)


class Noise(gymnasium.Env):
    """Returns one fixed image of the settings size, so a step costs nothing."""

    def __init__(self, side: int) -> None:
        self.observation_space = Box(0, 255, (side, side, 3), np.uint8, seed=0)
        self.action_space = Discrete(4)
        self.image = self.observation_space.sample()

    def reset(self, *, seed=None, options=None):
        return self.image, {}

    def step(self, action):
        return self.image, float(action == 1), action == 0, False, {}


def sized(seed: int, envs: int = 16, steps: int = 102_400, side: int | None = None) -> dict:
    """Train in one process, to get the whole peak memory. The work for each env is constant."""
    if side:
        settings = {"envs": 8, "steps": 256, "rollout_steps": 256, "image_size": side}
        run, _ = train(partial(Noise, side), seed=seed, plan="inline", **settings)
    else:
        more = {"rollout_steps": TARGET_SETTINGS["rollout_steps"] * envs // 16}
        settings = TARGET_SETTINGS | more | {"envs": envs, "steps": steps * envs // 16}
        run, _ = train(Target, seed=seed, plan="inline", **settings)
    # getrusage would not do, because its peak starts at the parent's.
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    return figures(run) | {"megabytes": int(peak) / 1024}
