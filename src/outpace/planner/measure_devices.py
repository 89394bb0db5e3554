"""Time this run's own policy and learner on each device that they might run on."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from statistics import median
from time import perf_counter
from typing import Any, cast

from outpace.algorithms import factory
from outpace.algorithms.base import Backend
from outpace.config.plan import Plan
from outpace.config.schema import Config
from outpace.data.rollout import NO_ROW, Rollout
from outpace.data.snapshot import Snapshot
from outpace.nn.policy import NetworkSpec, Policy
from outpace.planner.cache import network_key
from outpace.planner.fast_paths import with_fast_paths
from outpace.planner.gpu import found_device, may_have_a_gpu
from outpace.planner.load import Load
from outpace.planner.measurements import Acting, Device, Learning
from outpace.planner.rules import backend_on, default_device, learning_backend_on
from outpace.planner.synthetic import perturbed_snapshot, synthetic_collector

_BATCH = 8
_SHORTEST_TIMING = 1e-3
_LONGEST_TIMING = 0.06  # A minibatch that would take longer is timed in part.
_MAX_ROLLOUT_BYTES = 64e6
# If a gradient step on the CPU is quicker than this, a GPU is not worth its start-up time.
_QUICKER_THAN_A_GPU = 1e-3

log = logging.getLogger("outpace")


def time_devices(
    config: Config,
    network: NetworkSpec,
    cores: int,
    every: bool,
    known: dict[str, Device] | None = None,
) -> tuple[Device, ...]:
    """Time the CPU, and any GPU that was named or could be faster. With `every`, time one anyway.

    The CPU's timings are taken from `known`. New ones are added, unless the machine was busy.
    """
    default_device(config, network)  # This raises an error if the settings conflict.
    names = [found_device(name) for name in (config.device, config.act_device) if name != "auto"]
    known, key = {} if known is None else known, network_key(network)
    if (cpu := known.get(key)) is None:
        load = Load()
        cpu = _timed("cpu", config, network, cores)
        known |= {} if load.was_busy(cores) else {key: cpu}
    could_win = cpu.backend == "torch" or cpu.learning.gradient_step > _QUICKER_THAN_A_GPU
    may_look = config.device == "auto" and config.backend != "compiled" and may_have_a_gpu()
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


def _timed(name: str, config: Config, network: NetworkSpec, cores: int) -> Device:
    kind = backend_on(name, config, network)
    learning_backend = learning_backend_on(name, config, network)
    plan = Plan("inline", 1, 0, name, learning_backend, False, name, kind, 1, 1)
    batch = _BATCH if name == "cpu" else 4 * _BATCH
    plan = plan if name == "cpu" else with_fast_paths(plan, config, network)
    with (
        factory.tuned_libraries(plan, config.deterministic) as usable,
        closing(factory.make_backend(config, network, plan, usable)) as backend,
    ):
        snapshot = perturbed_snapshot(backend.weights(), network, config.normalize)
        policy = factory.make_policy(network, kind, name, batch, 0, plan.cuda_graphs)
        policy.load(snapshot)
        acting = alone = _time_acting(network, policy, batch)
        rollout = _synthetic_rollout(config, network, policy, batch, alone)
        most = min(usable.total, getattr(backend, "max_threads", usable.total))
        usable.are_all_free = usable.is_tuned = False
        learning = learning_alone = _time_learning(config, network, backend, snapshot, rollout)
        if name == "cpu" and most > 1:
            usable.are_all_free = True
            learning = _time_learning(config, network, backend, snapshot, rollout)
        weight_sync_seconds = _median_seconds(backend.optimizer_state) + _median_seconds(
            lambda: policy.load(replace(snapshot, weights=backend.weights()))
        )
    if kind == "torch" and name == "cpu" and usable.total > 1:
        with factory.tuned_libraries(replace(plan, act_threads=cores), config.deterministic):
            acting = _time_acting(network, policy, batch)
    return Device(
        name=name,
        backend=learning_backend,
        act_backend=kind,
        model=_gpu_model(name),
        acting=acting,
        acting_alone=alone,
        learning=learning,
        learning_alone=learning_alone,
        max_threads=most,
        minibatch=config.minibatch,
        weight_sync_seconds=weight_sync_seconds,
        cuda_graphs=plan.cuda_graphs,
        mixed_precision=plan.mixed_precision,
    )


def _time_acting(network: NetworkSpec, policy: Policy, batch: int) -> Acting:
    def round_seconds(trajectories: int) -> float:
        most = max(1, min(128, _max_rows(network) // trajectories))
        collector = synthetic_collector(network.spec, policy, trajectories, most * trajectories)
        collector.collect(trajectories)
        once = _seconds(lambda: collector.collect(trajectories))
        rounds = min(most, 1 + int(4 * _SHORTEST_TIMING / once))
        return _median_seconds(lambda: collector.collect(rounds * trajectories)) / rounds

    one, many = round_seconds(1), round_seconds(batch)
    each = min(max(0.0, many - one) / (batch - 1), many / batch)
    return Acting(many - each * batch, each)


def _synthetic_rollout(
    config: Config, network: NetworkSpec, policy: Policy, batch: int, acting: Acting
) -> Rollout:
    """A rollout of up to four minibatches, or of as much of one as there is time for."""
    learning_each = 3 * max(acting.each, 1e-7)  # A backward pass costs two forward ones.
    rows = int(min(_LONGEST_TIMING / learning_each, _max_rows(network)))
    whole = min(4, rows // config.minibatch, int(0.01 / learning_each / config.minibatch) + 1)
    whole = whole if network.algorithm.splits_rollouts else min(whole, 1)
    rows = whole * config.minibatch or min(config.minibatch, max(batch, rows))
    rollout = synthetic_collector(network.spec, policy, batch, rows).collect(rows)
    rollout["successor"][rollout.steps()[rows:]] = NO_ROW
    return rollout


class _TimedBackend:
    """Wraps a back end, and records how long its `fit` takes."""

    def __init__(self, backend: Backend) -> None:
        self._backend: Any = backend
        self.seconds: list[float] = []

    def fit(self, *args: Any) -> Any:
        began = perf_counter()
        fitted = self._backend.fit(*args)
        self.seconds[-1] += perf_counter() - began
        return fitted

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)


def _time_learning(
    config: Config, network: NetworkSpec, backend: Backend, snapshot: Snapshot, rollout: Rollout
) -> Learning:
    timed, rows, whole = _TimedBackend(backend), len(rollout.steps()), config.minibatch

    if network.is_off_policy:  # A replay would fill a whole minibatch even from a few rows.
        config = replace(config, minibatch=rows)

    def update(epochs: int) -> float:
        learner = factory.learner_for_timing(config, network, cast(Backend, timed), rollout, epochs)
        learner.restore(snapshot, None)
        timed.seconds.append(0.0)
        return _seconds(lambda: learner.step(0.0)) - timed.seconds[-1]

    update(1)  # The first update compiles, allocates and records graphs.
    epochs, preparing = 1, [update(1)]
    if timed.seconds[-1] < _LONGEST_TIMING / 2:
        epochs = min(config.epochs, 1 + int(4 * _SHORTEST_TIMING / timed.seconds[-1]))
        preparing = [update(epochs) for _ in range(3)]
    fitting = median(timed.seconds[-len(preparing) :])
    if network.is_off_policy:  # The time outside `fit` goes to sampling, once per gradient step.
        return Learning((fitting + median(preparing)) / epochs * whole / rows, 0.0)
    return Learning(fitting / epochs * whole / rows, median(preparing) / rollout.size)


def _max_rows(network: NetworkSpec) -> int:
    return int(_MAX_ROLLOUT_BYTES / Rollout.row_bytes(network.spec))


def _median_seconds(work: Callable[[], Any]) -> float:
    first = _seconds(work)
    return first if first > _LONGEST_TIMING / 2 else median([first, _seconds(work), _seconds(work)])


def _seconds(work: Callable[[], Any]) -> float:
    began = perf_counter()
    work()
    return perf_counter() - began


def _gpu_model(name: str) -> str:
    if not name.startswith("cuda"):
        return ""
    import torch

    return str(torch.cuda.get_device_name(name))
