"""The trainer's side of the `actors` plan: order pieces, and join them into rollouts."""

from __future__ import annotations

import math
import pickle
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from outpace.collect.actor import ActorConfig
from outpace.collect.env_workers import GONE, EnvWorkers, Worker
from outpace.collect.fragments import Fragment, FragmentMerger
from outpace.data.episode import Episode
from outpace.data.rollout import Rollout
from outpace.data.snapshot import Snapshot
from outpace.processes import serialization
from outpace_worker.ipc import protocol

_FRAGMENTS_EACH = 4  # In one rollout. Smaller pieces lag less, and cost more to ship.
_ORDERS_AHEAD = 2  # So that an actor never waits for its next order.


@dataclass
class _Account:
    ordered: deque[int] = field(default_factory=deque)
    weights: bytes | None = None  # Those that it has.


class ActorPool:
    """It stands where a `Collector` does. Fast actors are simply given more orders."""

    def __init__(
        self, crew: EnvWorkers, order: ActorConfig, capacity: int, overlap: bool, most_steps: float
    ) -> None:
        self.halt = False
        self.steps = 0
        self._crew = crew
        self._lock_step = order.lock_step
        self._overlap = overlap
        self._most_steps = most_steps
        self._capacity = capacity
        self._merger = FragmentMerger(order.network, overlap)
        self._agents = crew.spec.agents
        self._trajectories = crew.workers[-1].instances.stop * self._agents
        self._accounts = {worker: _Account() for worker in crew.workers}
        self._arrived: deque[tuple[Worker, Fragment]] = deque()
        self._weights = b""

        def job(worker: Worker) -> bytes:
            start = "outpace.collect.actor", order._replace(instances=worker.instances)
            return serialization.pack(start, "the encoder", code=order.network.encoder)

        crew.employ(job, self._hear)

    @property
    def restarts(self) -> int:
        return self._crew.restarts

    def reset(self, seed: int) -> None:
        while self._is_owed():
            self._crew.poll(math.inf)
        self._arrived.clear()
        self._crew.reset(seed)
        while not any(worker.is_up for worker in self._crew.workers):
            self._crew.poll(math.inf)

    def load(self, snapshot: Snapshot) -> None:
        self._weights = pickle.dumps(snapshot.for_acting())
        for worker in self._crew.workers:
            if worker.is_up:
                self._update(worker)

    def collect(
        self, steps: int, deadline: float = math.inf, meanwhile: Callable[[], None] | None = None
    ) -> Rollout:
        rollout, goal = self._merger.begin(self._capacity), self.steps + steps
        while self.steps < goal and not self.halt and (began := perf_counter()) < deadline:
            self._give_orders(steps, goal)
            if not self._arrived or (self._lock_step and self._is_owed()):
                self._crew.poll(deadline)
            elif not self._take():
                break
            self._merger.waited += perf_counter() - began
            if meanwhile:
                meanwhile()
        return rollout

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        return self._crew.call(name, *args, **kwargs)

    def take_episodes(self) -> list[Episode]:
        return self._merger.take_episodes()

    def take_seconds(self) -> dict[str, float]:
        return self._merger.take_seconds()

    @property
    def _promised(self) -> int:
        """Steps taken, arrived or ordered."""
        ordered = sum(sum(account.ordered) for account in self._accounts.values())
        return self.steps + sum(fragment.steps for _, fragment in self._arrived) + ordered

    def _give_orders(self, steps: int, goal: int) -> None:
        workers = self._crew.workers
        if self._lock_step:  # One piece from each, and only when all of the last round are in.
            if not (self._arrived or self._is_owed()) and all(w.is_up for w in workers):
                rounds = math.ceil((goal - self.steps) / self._trajectories)
                for worker in workers:
                    self._order(worker, rounds * len(worker.instances) * self._agents)
            return
        horizon = max(goal, self._most_steps) if self._overlap else goal
        rounds = math.ceil(steps / (self._trajectories * _FRAGMENTS_EACH))
        for place in range(_ORDERS_AHEAD):
            for worker in workers:
                if worker.owed == place and worker.is_up and self._promised < horizon:
                    trajectories = len(worker.instances) * self._agents
                    # Small at first, so that an env which soon crashes still gets steps through.
                    size = trajectories * min(rounds, max(1, worker.steps // trajectories))
                    self._order(worker, int(min(size, horizon - self._promised)))

    def _order(self, worker: Worker, steps: int) -> None:
        self._update(worker)
        self._crew.send(worker, protocol.STEP, b"%d" % steps)
        self._accounts[worker].ordered.append(steps)
        worker.owed += 1

    def _update(self, worker: Worker) -> None:
        if self._accounts[worker].weights is not self._weights:
            self._accounts[worker].weights = self._weights
            self._crew.send(worker, protocol.WEIGHTS, self._weights)

    def _is_owed(self) -> bool:
        return any(worker.owed for worker in self._crew.workers)

    def _hear(self, worker: Worker, kind: int, payload: bytes) -> None:
        account = self._accounts[worker]
        if kind == GONE:
            self._accounts[worker] = _Account()
        elif kind == protocol.REPORT:
            fragment = pickle.loads(payload)
            account.ordered.popleft()
            worker.owed -= 1
            worker.steps += fragment.steps
            fragment.note_ending(worker.streak, len(worker.instances))
            self._arrived.append((worker, fragment))
            if self._lock_step:
                self._arrived = deque(sorted(self._arrived, key=lambda a: a[0].instances.start))
            if fragment.is_spent:
                self._crew.recycle(worker)

    def _take(self) -> bool:
        """Add the piece that came first, if there is room for it."""
        worker, fragment = self._arrived[0]
        if has_room := self._merger.add(fragment, worker.instances.start):
            self._arrived.popleft()
            self.steps += fragment.steps
        return has_room
