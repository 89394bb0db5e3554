"""An actor: a worker that runs the policy beside its envs, and sends back rollout fragments."""

from __future__ import annotations

import math
import pickle
from collections import deque
from time import perf_counter
from typing import NamedTuple

import numpy as np

from outpace.algorithms import factory
from outpace.collect.acting import training_policy
from outpace.collect.collector import Collector
from outpace.collect.fragments import Fragment
from outpace.collect.host import CollectorConfig
from outpace.collect.pool import InlinePool, Pool
from outpace.config import stored
from outpace.data.rollout import rows_needed
from outpace.data.snapshot import Snapshot
from outpace.nn.policy import NetworkSpec
from outpace.utils.jit import Array
from outpace.utils.machine import seconds_queued
from outpace_worker.envs.action_delay import undelayed
from outpace_worker.envs.factory import EnvFactory, Envs
from outpace_worker.envs.seeds import instance_seed
from outpace_worker.envs.serial import SerialRunner
from outpace_worker.errors import EnvError
from outpace_worker.ipc import protocol
from outpace_worker.ipc.connection import Connection
from outpace_worker.ipc.serve import EnvConfig, answer_calls, numbered_from
from outpace_worker.ipc.shared_memory import Posted

_HEARTBEAT_SECONDS = 0.1
_SLOW_ROUND_SECONDS = 0.01


class ActorConfig(NamedTuple):
    network: NetworkSpec  # Its encoder may be a name.
    backend: str
    snapshot: Snapshot
    max_fragment: int  # In steps.
    fragment_seconds: float = 0.1  # The most that a crash loses, and that new weights wait.
    lock_step: bool = False
    recycle_episodes: int | None = None
    frame_queue: str | None = None
    instances: range = range(0)  # The pool fills in this and the next.
    total_instances: int = 0

    @classmethod
    def of(cls, setup: CollectorConfig, max_fragment: int) -> ActorConfig:
        config = setup.config
        return cls(
            setup.network.with_encoder(config.encoder),
            setup.plan.act_backend,
            setup.snapshot,
            max_fragment,
            lock_step=config.deterministic,
            recycle_episodes=config.recycle_episodes,
            frame_queue=setup.frame_queue,
        )


def serve(
    connection: Connection, _: EnvConfig, env_factory: EnvFactory, config: ActorConfig
) -> None:
    """The job of an actor that steps its envs itself."""
    envs = env_factory.start(
        len(config.instances),
        False,
        None,
        lambda: connection.send(protocol.ALIVE),
        config.total_instances,
        config.frame_queue,
    )
    runner = undelayed(envs)
    recyclable = runner if isinstance(runner, SerialRunner) else None
    Actor(connection, _HeartbeatPool(envs, connection), config, recyclable).run()


class Actor:
    def __init__(
        self,
        connection: Connection,
        pool: Pool,
        config: ActorConfig,
        recyclable: SerialRunner | None = None,
    ) -> None:
        """`recyclable` has the envs that are recycled by replacing this whole process."""
        self._connection, self._config, self._recyclable = connection, config, recyclable
        self._first = config.instances.start
        self._is_fresh = True  # Its next fragment continues nothing that the trainer has.
        self._has_weights = True
        self._queued_before = 0.0
        self._may_recycle = bool(recyclable and config.recycle_episodes)
        if recyclable:
            recyclable.recycle_after(config.recycle_episodes)
        network = config.network.with_encoder(stored.loaded(config.network.encoder, "encoder"))
        trajectories, steps = len(config.instances) * network.spec.agents, config.max_fragment
        self._policy = training_policy(network, config.backend, "cpu", trajectories, seed=0)
        factory.warm_up_policy(self._policy, config.snapshot)
        capacity = rows_needed(steps, trajectories, network.spec.frame_stack, endings=steps)
        self._collector = Collector(pool, self._policy, capacity)

    def run(self) -> None:
        self._connection.send(protocol.ALIVE, protocol.FIRST_RESET)
        requests: deque[int] = deque()
        while True:
            # Every message is handled first, so that each fragment has the newest weights.
            message = self._connection.receive(0 if requests and self._has_weights else None)
            if message is None:
                self._collect(requests.popleft())
            elif message[0] == protocol.STEP:
                requests.append(int(message[1]))
            else:
                self._handle(*message)

    def _handle(self, kind: int, payload: bytes) -> None:
        if kind == protocol.WEIGHTS:
            self._load(pickle.loads(payload))
        elif kind == protocol.RESET:
            seed, _ = pickle.loads(payload)
            self._policy.seed(instance_seed(seed, self._first))
            with numbered_from(self._first):
                self._collector.reset(seed)
            self._is_fresh = True
        elif kind == protocol.CALL:
            answer_calls(self._connection, self._collector, self._first, payload)
        elif kind == protocol.RECYCLE and self._recyclable:
            self._recyclable.recycle_after(1)
            self._may_recycle = True
        elif kind == protocol.ALIVE:
            self._connection.send(kind, payload)

    def _load(self, weights: Snapshot | Posted) -> None:
        if isinstance(weights, Snapshot):
            self._policy.load(weights)
            return
        data = weights.read()
        self._has_weights = data is not None  # If not, the message of the newer ones will follow.
        if data:
            self._policy.load(pickle.loads(data))

    def _collect(self, steps: int) -> None:
        collector, config = self._collector, self._config
        steps_before, self._queued_before = collector.steps, seconds_queued()
        deadline = math.inf if config.lock_step else perf_counter() + config.fragment_seconds
        # Only where it can matter, since even this check slows a cheap step.
        between_steps = self._halt_for_recycling if self._may_recycle else None
        try:
            with numbered_from(self._first):
                collector.collect(steps, deadline, between_steps)
        except EnvError:
            self._send_fragment(collector.steps - steps_before)  # Those steps are good.
            raise
        self._send_fragment(collector.steps - steps_before)

    def _halt_for_recycling(self) -> None:
        if self._wants_recycling():
            self._collector.halt = True

    def _wants_recycling(self) -> bool:
        return bool(self._recyclable and self._recyclable.are_all_parked)

    def _send_fragment(self, steps: int) -> None:
        queued = seconds_queued() - self._queued_before
        fragment = Fragment.of(self._collector, steps, self._is_fresh, self._wants_recycling())
        self._connection.send_object(protocol.REPORT, fragment._replace(queued=queued))
        self._is_fresh = False


class _HeartbeatPool(InlinePool):
    """While steps are slow it sends ALIVE after each, so that the timeout applies to one step."""

    def __init__(self, envs: Envs, connection: Connection) -> None:
        super().__init__(envs)
        self._connection = connection
        is_serial = isinstance(undelayed(envs), SerialRunner)
        self._can_step_singly = is_serial and not envs.spec.is_multi_agent
        self._is_slow = True
        self._heartbeat_at = 0.0

    def recv(self, deadline: float, at_most: float = math.inf) -> Array:
        began, (ids, actions) = perf_counter(), self._sent
        if self._is_slow and self._can_step_singly:
            for i in range(len(ids)):
                self._envs.step(ids[i : i + 1], actions[i : i + 1])
                self._connection.send(protocol.ALIVE)
        else:
            ids = self._envs.step(ids, actions)
        now = perf_counter()
        self._is_slow = now - began > _SLOW_ROUND_SECONDS
        if now - self._heartbeat_at > _HEARTBEAT_SECONDS:
            self._heartbeat_at = now
            self._connection.send(protocol.ALIVE)
        return np.asarray(ids)
