import contextlib
import csv
import math
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil

from outpace.algorithms.on_policy_parallel import compiled_backend
from outpace.collect.actor import ActorConfig
from outpace.collect.actor_pool import ActorPool
from outpace.collect.collector import Collector
from outpace.collect.pool import InlinePool
from outpace.collect.worker_host import WorkerHost
from outpace.config.schema import Settings
from outpace.data.normalize import Normalizer
from outpace.data.rollout import rows_needed
from outpace.data.snapshot import Snapshot
from outpace.nn.compiled.policy import CompiledPolicy
from outpace.nn.policy import NetworkSpec
from outpace.processes.group import split_evenly
from outpace.processes.process_tree import is_alive
from outpace.run.folder import RunFolder
from outpace.utils.threads import Cores
from outpace_worker.envs.factory import EnvFactory
from outpace_worker.envs.preprocessing import Preprocessing
from outpace_worker.envs.resolve import EnvSource
from outpace_worker.ipc.serve import EnvConfig

ENVS = str(Path(__file__).with_name("envs.py"))
SIMS = str(Path(__file__).with_name("sims.py"))
PPO_SETTINGS = Settings(
    learning_rate=1e-3,
    gamma=0.9,
    gae_lambda=0.8,
    clip=0.2,
    entropy=0.03,
    value_weight=0.7,
    max_grad_norm=0.5,
    minibatch=64,
    epochs=2,
    reward_clip=None,
    max_policy_lag=4,
    memory_steps=8,
)


def open_pool(env, instances=1, *, native=False, args=None, expert=None, **preprocessing):
    source = EnvSource(env, args or {})
    env_factory = EnvFactory(source, Preprocessing(**preprocessing), seed=0, expert=expert)
    return InlinePool(env_factory.start(instances, native))


@contextlib.contextmanager
def open_workers(env, instances, workers, args=None, **preprocessing):
    env_config = EnvConfig(env, args or {}, preprocessing, seed=0)
    with contextlib.closing(WorkerHost(env_config)) as host:
        host.spawn(split_evenly(instances, workers))
        yield host


def living(pids):
    processes = []
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):  # It may end at any moment.
            processes.append(psutil.Process(pid))
    return [process.pid for process in processes if is_alive(process)]


def random_snapshot(network, seed=0, spread=0.3):
    """Weights with no zeros in them, so that every path of a gradient is exercised."""
    rng = np.random.default_rng(seed)
    weights = compiled_backend(network, replace(PPO_SETTINGS, seed=seed), Cores(1, 1)).weights()
    weights = {k: w + rng.normal(0, spread, w.shape).astype(np.float32) for k, w in weights.items()}
    return Snapshot(1, weights, Normalizer.unknown(network.spec, True))


def collector_for(pool, max_steps=2000, hidden=(8,), overlap=False):
    """A collector with a random policy."""
    network, trajectories = NetworkSpec(pool.spec, hidden), len(pool.slots.status)
    policy = CompiledPolicy(network, trajectories, seed=0)
    policy.load(random_snapshot(network))
    capacity = rows_needed(max_steps, trajectories, pool.spec.frame_stack, endings=max_steps)
    collector = Collector(pool, policy, capacity, overlap)
    collector.reset(seed=0)
    return collector


def actor_pool_for(host):
    network = NetworkSpec(host.spec, (8,))
    order = ActorConfig(network, "compiled", random_snapshot(network), max_fragment=100)
    actor_pool = ActorPool(host, order, capacity=2000, overlap=True, max_steps=math.inf)
    actor_pool.reset(seed=0)
    actor_pool.load(order.snapshot)
    return actor_pool


def latest(run):
    return RunFolder(run).checkpoints.pick("latest")


def same_arrays(a, b):
    return a.keys() == b.keys() and all(np.array_equal(a[name], b[name]) for name in a)


def metrics(run):
    with Path(run, "metrics.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def command(*args):
    return [sys.executable, "-m", "outpace", *map(str, args)]


def cli(*args, **options):
    return subprocess.run(command(*args), capture_output=True, text=True, timeout=200, **options)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.005)
