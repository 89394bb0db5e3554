"""Time this run's own policy and learner on each device that might serve it."""

from __future__ import annotations

import logging
import os
import shutil
import sys
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from statistics import median
from time import perf_counter
from typing import Any, cast

from outpace.algorithms import factory
from outpace.algorithms.factory import Backend
from outpace.config.plan import Plan
from outpace.config.schema import Config
from outpace.data.rollout import NO_ROW, Rollout
from outpace.data.snapshot import Snapshot
from outpace.nn.policy import NetworkSpec, Policy
from outpace.planner.cache import digest
from outpace.planner.fast_paths import with_fast_paths
from outpace.planner.load import Load
from outpace.planner.measurements import Acting, Device, Learning
from outpace.planner.rules import backend_on, found_device, learning_backend_on, usual_device
from outpace.planner.synthetic import collector_of_noise, stirred

_BATCH = 8
_SHORTEST_TIMING = 1e-3
_LONGEST_TIMING = 0.06  # A minibatch that would take longer is timed in part.
_MOST_REHEARSED_BYTES = 64e6
# With a quicker gradient step than this, a GPU would not repay the seconds that it takes to start.
_QUICKER_THAN_A_GPU = 1e-3

log = logging.getLogger("outpace")


def time_devices(
    config: Config,
    network: NetworkSpec,
    cores: int,
    every: bool,
    known: dict[str, Device] | None = None,
) -> tuple[Device, ...]:
    """The CPU, and then any GPU that was named or could win. With `every`, also one that cannot.

    The CPU's timings are taken from `known`. New ones are added, unless the machine was busy.
    """
    usual_device(config, network)  # It refuses what cannot be.
    names = [found_device(name) for name in (config.device, config.act_device) if name != "auto"]
    known, key = {} if known is None else known, digest(network.spec)
    if (cpu := known.get(key)) is None:
        load = Load()
        cpu = _timed("cpu", config, network, cores)
        known |= {} if load.was_busy(cores) else {key: cpu}
    could_win = cpu.backend == "torch" or cpu.learning.gradient_step > _QUICKER_THAN_A_GPU
    may_look = config.device == "auto" and config.backend != "compiled" and _may_have_a_gpu()
    devices = [
        cpu,
        *(_timed(n, config, network, cores) for n in dict.fromkeys(names) if n != "cpu"),
    ]
    if may_look and (could_win or every) and (name := found_device("auto")) not in ("cpu", *names):
        try:
            devices.append(_timed(name, config, network, cores))
        except RuntimeError as error:  # It is full, or this PyTorch has no kernels for it.
            log.warning("%s is left out: %s", name, str(error).splitlines()[0])
    return tuple(devices)


def _may_have_a_gpu() -> bool:
    """Without importing PyTorch, which takes seconds."""
    nodes = "/dev/nvidiactl", "/dev/kfd", "/dev/dxg"
    return (
        any(map(os.path.exists, nodes))
        or bool(shutil.which("nvidia-smi"))
        or sys.platform == "darwin"
    )


def _timed(name: str, config: Config, network: NetworkSpec, cores: int) -> Device:
    kind = backend_on(name, config, network)
    learns_with = learning_backend_on(name, config, network)
    plan = Plan("inline", 1, 0, name, learns_with, False, name, kind, 1, 1)
    batch = _BATCH if name == "cpu" else 4 * _BATCH
    plan = plan if name == "cpu" else with_fast_paths(plan, config, network)
    with (
        factory.tuned_libraries(plan, config.deterministic) as allowed,
        closing(factory.make_backend(config, network, plan, allowed)) as backend,
    ):
        snapshot = stirred(backend.weights(), network, config.normalize)
        policy = factory.make_policy(network, kind, name, batch, 0, plan.cuda_graphs)
        policy.load(snapshot)
        acting = alone = _acting(network, policy, batch)
        rollout = _rehearsed(config, network, policy, batch, alone)
        allowed.are_all_free = False
        learning = learning_alone = _learning(config, network, backend, snapshot, rollout)
        if name == "cpu" and allowed.total > 1:
            allowed.are_all_free = True
            learning = _learning(config, network, backend, snapshot, rollout)
        handing_over = _typical(backend.optimizer_state) + _typical(
            lambda: policy.load(replace(snapshot, weights=backend.weights()))
        )
    if kind == "torch" and name == "cpu" and allowed.total > 1:
        with factory.tuned_libraries(replace(plan, act_threads=cores), config.deterministic):
            acting = _acting(network, policy, batch)
    return Device(
        name=name,
        backend=learns_with,
        act_backend=kind,
        model=_model(name),
        acting=acting,
        acting_alone=alone,
        learning=learning,
        learning_alone=learning_alone,
        minibatch=config.minibatch,
        handing_over=handing_over,
        cuda_graphs=plan.cuda_graphs,
        mixed_precision=plan.mixed_precision,
    )


def _acting(network: NetworkSpec, policy: Policy, batch: int) -> Acting:
    def round_seconds(trajectories: int) -> float:
        most = max(1, min(128, _most_rows(network) // trajectories))
        collector = collector_of_noise(network.spec, policy, trajectories, most * trajectories)
        collector.collect(trajectories)
        once = _seconds(lambda: collector.collect(trajectories))
        rounds = min(most, 1 + int(4 * _SHORTEST_TIMING / once))
        return _typical(lambda: collector.collect(rounds * trajectories)) / rounds

    one, many = round_seconds(1), round_seconds(batch)
    each = min(max(0.0, many - one) / (batch - 1), many / batch)
    return Acting(many - each * batch, each)


def _rehearsed(
    config: Config, network: NetworkSpec, policy: Policy, batch: int, acting: Acting
) -> Rollout:
    """Up to four whole minibatches, or as much of one as there is time for."""
    learning_each = 3 * max(acting.each, 1e-7)  # A backward pass costs two forward ones.
    rows = int(min(_LONGEST_TIMING / learning_each, _most_rows(network)))
    whole = min(4, rows // config.minibatch, int(0.01 / learning_each / config.minibatch) + 1)
    whole = min(whole, 1) if config.algo != "ppo" else whole
    rows = whole * config.minibatch or min(config.minibatch, max(batch, rows))
    rollout = collector_of_noise(network.spec, policy, batch, rows).collect(rows)
    rollout["successor"][rollout.steps()[rows:]] = NO_ROW
    return rollout


class _Stopwatch:
    """A back end that notes how long it takes to fit."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.seconds: list[float] = []

    def fit(self, *args: Any) -> Any:
        began = perf_counter()
        fitted = self._backend.fit(*args)
        self.seconds[-1] += perf_counter() - began
        return fitted

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)


def _learning(
    config: Config, network: NetworkSpec, backend: Backend, snapshot: Snapshot, rollout: Rollout
) -> Learning:
    watch, rows, whole = _Stopwatch(backend), len(rollout.steps()), config.minibatch

    if network.is_off_policy:  # Its minibatch would be whole, however little it had to draw from.
        config = replace(config, minibatch=rows)

    def update(epochs: int) -> float:
        learner = factory.learner_for_timing(config, network, cast(Backend, watch), rollout, epochs)
        learner.restore(snapshot, None)
        watch.seconds.append(0.0)
        return _seconds(lambda: learner.step(0.0)) - watch.seconds[-1]

    update(1)  # Which compiles, allocates and records.
    epochs, preparing = 1, [update(1)]
    if watch.seconds[-1] < _LONGEST_TIMING / 2:
        epochs = min(config.epochs, 1 + int(4 * _SHORTEST_TIMING / watch.seconds[-1]))
        preparing = [update(epochs) for _ in range(3)]
    fitting = median(watch.seconds[-len(preparing) :])
    if network.is_off_policy:  # What is not fitting is drawing samples, for each gradient step.
        return Learning((fitting + median(preparing)) / epochs * whole / rows, 0.0)
    return Learning(fitting / epochs * whole / rows, median(preparing) / rollout.size)


def _most_rows(network: NetworkSpec) -> int:
    return int(_MOST_REHEARSED_BYTES / Rollout.row_bytes(network.spec))


def _typical(work: Callable[[], Any]) -> float:
    first = _seconds(work)
    return first if first > _LONGEST_TIMING / 2 else median([first, _seconds(work), _seconds(work)])


def _seconds(work: Callable[[], Any]) -> float:
    began = perf_counter()
    work()
    return perf_counter() - began


def _model(name: str) -> str:
    if not name.startswith("cuda"):
        return ""
    import torch

    return str(torch.cuda.get_device_name(name))
