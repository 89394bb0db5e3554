"""The trainer's side of the `actors` plan: order pieces, and join them into rollouts."""

from __future__ import annotations

import math
import pickle
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import numpy as np

from outpace.actors.actor import Order, Piece
from outpace.collect import PHASES, Episode
from outpace.policies.contract import Snapshot
from outpace.rollout import NO_ROW, Rollout
from outpace.workers import shipping
from outpace.workers.crew import GONE, Crew, Worker
from outpace_worker import wire

_PIECES_EACH = 4  # In one rollout. Smaller pieces lag less, and cost more to ship.
_ORDERS_AHEAD = 2  # So that an actor never waits for its next order.


@dataclass
class _Account:
    ordered: deque[int] = field(default_factory=deque)
    weights: bytes | None = None  # Those that it has.


class Gatherer:
    """It stands where a `Collector` does. Fast actors are simply given more orders."""

    def __init__(
        self, crew: Crew, order: Order, capacity: int, overlap: bool, most_steps: float
    ) -> None:
        self.halt = False
        self.steps = 0
        self._crew = crew
        self._lock_step = order.lock_step
        self._overlap = overlap
        self._most_steps = most_steps
        self._rollouts = deque(
            Rollout(crew.spec, capacity, order.network.memory) for _ in range(1 + overlap)
        )
        self._agents = crew.spec.agents
        self._tails = np.full(crew.workers[-1].streams.stop * self._agents, NO_ROW)
        self._accounts = {worker: _Account() for worker in crew.workers}
        self._arrived: deque[tuple[Worker, Piece]] = deque()
        self._episodes: list[Episode] = []
        self._weights = b""
        self._waited = 0.0
        self._actors_seconds = dict.fromkeys(PHASES, 0.0)

        def job(worker: Worker) -> bytes:
            start = "outpace.actors.actor", order._replace(streams=worker.streams)
            return shipping.pack(start, "the encoder", code=order.network.encoder)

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
        self._rollouts.rotate()
        rollout, goal = self._rollouts[0], self.steps + steps
        rollout.size, rollout.hindsight, self._tails[:] = 0, {}, NO_ROW
        while self.steps < goal and not self.halt and (began := perf_counter()) < deadline:
            self._give_orders(steps, goal)
            if not self._arrived or (self._lock_step and self._is_owed()):
                self._crew.poll(deadline)
            elif not self._take(rollout):
                break
            self._waited += perf_counter() - began
            if meanwhile:
                meanwhile()
        return rollout

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        return self._crew.call(name, *args, **kwargs)

    def take_episodes(self) -> list[Episode]:
        episodes, self._episodes = self._episodes, []
        return episodes

    def take_seconds(self) -> dict[str, float]:
        """The time spent waiting for actors, split as theirs was."""
        theirs, self._actors_seconds = self._actors_seconds, dict.fromkeys(PHASES, 0.0)
        scale, self._waited = self._waited / (sum(theirs.values()) or math.inf), 0.0
        return {phase: seconds * scale for phase, seconds in theirs.items()}

    @property
    def _promised(self) -> int:
        """Steps taken, arrived or ordered."""
        ordered = sum(sum(account.ordered) for account in self._accounts.values())
        return self.steps + sum(piece.steps for _, piece in self._arrived) + ordered

    def _give_orders(self, steps: int, goal: int) -> None:
        workers = self._crew.workers
        if self._lock_step:  # One piece from each, and only when all of the last round are in.
            if not (self._arrived or self._is_owed()) and all(w.is_up for w in workers):
                rounds = math.ceil((goal - self.steps) / len(self._tails))
                for worker in workers:
                    self._order(worker, rounds * len(worker.streams) * self._agents)
            return
        horizon = max(goal, self._most_steps) if self._overlap else goal
        rounds = math.ceil(steps / (len(self._tails) * _PIECES_EACH))
        for place in range(_ORDERS_AHEAD):
            for worker in workers:
                if worker.owed == place and worker.is_up and self._promised < horizon:
                    copies = len(worker.streams) * self._agents
                    # Small at first, so that an env which soon crashes still gets steps through.
                    size = min(rounds * copies, max(copies, worker.steps // copies * copies))
                    self._order(worker, int(min(size, horizon - self._promised)))

    def _order(self, worker: Worker, steps: int) -> None:
        self._update(worker)
        self._crew.send(worker, wire.STEP, b"%d" % steps)
        self._accounts[worker].ordered.append(steps)
        worker.owed += 1

    def _update(self, worker: Worker) -> None:
        if self._accounts[worker].weights is not self._weights:
            self._accounts[worker].weights = self._weights
            self._crew.send(worker, wire.WEIGHTS, self._weights)

    def _is_owed(self) -> bool:
        return any(worker.owed for worker in self._crew.workers)

    def _hear(self, worker: Worker, kind: int, payload: bytes) -> None:
        account = self._accounts[worker]
        if kind == GONE:
            self._accounts[worker] = _Account()
        elif kind == wire.REPORT:
            piece = pickle.loads(payload)
            account.ordered.popleft()
            worker.owed -= 1
            worker.steps += piece.steps
            self._arrived.append((worker, piece))
            if self._lock_step:
                self._arrived = deque(sorted(self._arrived, key=lambda a: a[0].streams.start))
            if piece.is_spent:
                self._crew.recycle(worker)

    def _take(self, rollout: Rollout) -> bool:
        """Add the piece that came first, if there is room for it."""
        worker, piece = self._arrived[0]
        if rollout.size + len(piece.columns[0]) > len(rollout.table):
            return False
        self._arrived.popleft()
        first = worker.streams.start * self._agents
        tails = self._tails[first : first + len(piece.heads)]
        places = rollout.extend(piece.columns, first, piece.carried, tails)
        tails[:] = np.append(places, NO_ROW)[piece.heads]  # NO_ROW picks the last.
        rollout.hindsight |= {int(places[row]): goals for row, goals in piece.hindsight.items()}
        self.steps += piece.steps
        self._episodes += [e._replace(stream=e.stream + first) for e in piece.episodes]
        for phase, seconds in piece.seconds.items():
            self._actors_seconds[phase] += seconds
        return True
