"""A worker's job under the `actors` plan: act and step, and ship each piece that is ordered."""

from __future__ import annotations

import math
import pickle
from collections import deque
from dataclasses import replace
from time import perf_counter
from typing import NamedTuple

import numpy as np

from outpace.algorithms import factory
from outpace.collect.collector import Collector
from outpace.collect.fragments import Fragment
from outpace.collect.pool import InlinePool
from outpace.config import stored
from outpace.data.rollout import rows_needed
from outpace.data.snapshot import Snapshot
from outpace.nn.policy import NetworkSpec
from outpace.utils.jit import Array
from outpace_worker.envs.action_delay import undelayed
from outpace_worker.envs.factory import EnvFactory, Envs
from outpace_worker.envs.seeds import instance_seed
from outpace_worker.envs.serial import SerialRunner
from outpace_worker.errors import EnvError
from outpace_worker.ipc import protocol
from outpace_worker.ipc.connection import Connection
from outpace_worker.ipc.serve import EnvConfig, answer_calls, numbered_from

_FRAGMENT_SECONDS = 0.1  # The most that a crash loses, and that a call or new weights wait.
_SLOW_ROUND = 0.01


class ActorConfig(NamedTuple):
    instances: range
    network: NetworkSpec  # Its encoder may be a name.
    backend: str
    snapshot: Snapshot
    largest_fragment: int
    lock_step: bool
    recycle_episodes: int | None
    total_instances: int | None = None
    frame_queue: str | None = None


def serve(
    link: Connection, env_config: EnvConfig, env_factory: EnvFactory, order: ActorConfig
) -> None:
    actor = _Actor(link, env_factory, order)
    link.send(protocol.ALIVE, protocol.FIRST_RESET)
    wanted: deque[int] = deque()
    while True:
        # All that has arrived comes first, so that each piece has the newest weights.
        kind, payload = link.receive(0 if wanted else None) or (None, b"")
        if kind is None:
            actor.ship(wanted.popleft())
        elif kind == protocol.STEP:
            wanted.append(int(payload))
        else:
            actor.handle(kind, payload)


class _Actor:
    def __init__(self, link: Connection, env_factory: EnvFactory, order: ActorConfig) -> None:
        count, network = len(order.instances), order.network
        trajectories = count * network.spec.agents
        self._link, self._order = link, order
        self._is_fresh = True  # Its next piece continues nothing that the trainer has.
        self._envs = env_factory.start(
            count,
            False,
            None,
            lambda: link.send(protocol.ALIVE),
            order.total_instances,
            order.frame_queue,
        )
        inner = undelayed(self._envs)
        self._instances = inner if isinstance(inner, SerialRunner) else None
        self._may_retire = bool(order.recycle_episodes)
        if self._instances:
            self._instances.retire_after(order.recycle_episodes)
        network = replace(network, encoder=stored.loaded(network.encoder, "encoder"))
        self._policy = factory.make_policy(network, order.backend, "cpu", trajectories, seed=0)
        factory.warm_up_policy(self._policy, order.snapshot)
        most = order.largest_fragment
        capacity = rows_needed(most, trajectories, network.spec.frame_stack, endings=most)
        self._collector = Collector(_ReportingPool(self._envs, link), self._policy, capacity)

    def handle(self, kind: int, payload: bytes) -> None:
        first = self._order.instances.start
        if kind == protocol.WEIGHTS:
            self._policy.load(pickle.loads(payload))
        elif kind == protocol.RESET:
            seed, _ = pickle.loads(payload)
            self._policy.seed(instance_seed(seed, first))
            with numbered_from(first):
                self._collector.reset(seed)
            self._is_fresh = True
        elif kind == protocol.CALL:
            answer_calls(self._link, self._envs, first, payload)
        elif kind == protocol.RETIRE and self._instances:
            self._instances.retire_after(1)
            self._may_retire = True
        elif kind == protocol.ALIVE:
            self._link.send(kind, payload)

    def ship(self, steps: int) -> None:
        collector = self._collector
        before = collector.steps
        deadline = math.inf if self._order.lock_step else perf_counter() + _FRAGMENT_SECONDS
        # Only where it can matter: beside a cheap step, even this check shows.
        meanwhile = self._stop_if_spent if self._may_retire else None
        try:
            with numbered_from(self._order.instances.start):
                collector.collect(steps, deadline, meanwhile)
        except EnvError:
            self._send(collector.steps - before)  # The steps before the fault are good.
            raise
        self._stop_if_spent()
        self._send(collector.steps - before)

    def _stop_if_spent(self) -> None:
        if self._instances and self._instances.are_all_parked:
            self._collector.halt = True

    def _send(self, steps: int) -> None:
        self._link.tell(protocol.REPORT, Fragment.of(self._collector, steps, self._is_fresh))
        self._is_fresh = False


class _ReportingPool(InlinePool):
    """While steps are slow it shows life after each, so that the timeout is for one step."""

    def __init__(self, envs: Envs, link: Connection) -> None:
        super().__init__(envs)
        self._link = link
        self._is_divisible = (
            isinstance(undelayed(envs), SerialRunner) and not envs.spec.is_multi_agent
        )
        self._is_slow = True
        self._shown_at = 0.0

    def recv(self, at_least: int, deadline: float, at_most: float = math.inf) -> Array:
        began, (ids, actions) = perf_counter(), self._sent
        if self._is_slow and self._is_divisible:
            for i in range(len(ids)):
                self._envs.step(ids[i : i + 1], actions[i : i + 1])
                self._link.send(protocol.ALIVE)
        else:
            ids = self._envs.step(ids, actions)
        now = perf_counter()
        self._is_slow = now - began > _SLOW_ROUND
        if now - self._shown_at > _FRAGMENT_SECONDS:
            self._shown_at = now
            self._link.send(protocol.ALIVE)
        return np.asarray(ids)
