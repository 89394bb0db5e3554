"""A worker's job under the `actors` plan: act and step, and ship each piece that is ordered."""

from __future__ import annotations

import math
import pickle
from collections import deque
from dataclasses import replace
from time import perf_counter
from typing import NamedTuple

import numpy as np

from outpace import backends
from outpace.actors.pieces import Piece
from outpace.collect import Collector, rows_needed
from outpace.config import stored
from outpace.jit import Array
from outpace.policies.contract import Network, Snapshot
from outpace.pool import InlinePool
from outpace_worker import wire
from outpace_worker.copies import Copies
from outpace_worker.delay import undelayed
from outpace_worker.errors import EnvError
from outpace_worker.host import Recipe, answer_calls, numbered_from
from outpace_worker.launch import Envs, Launcher
from outpace_worker.link import Link
from outpace_worker.seeds import copy_seed

_PIECE_SECONDS = 0.1  # The most that a crash loses, and that a call or new weights wait.
_SLOW_ROUND = 0.01


class Order(NamedTuple):
    copies: range
    network: Network  # Its encoder may be a name.
    backend: str
    snapshot: Snapshot
    largest_piece: int
    lock_step: bool
    recycle_episodes: int | None
    all_copies: int | None = None
    spool: str | None = None


def serve(link: Link, recipe: Recipe, launcher: Launcher, order: Order) -> None:
    actor = _Actor(link, launcher, order)
    link.send(wire.ALIVE, wire.FIRST_RESET)
    wanted: deque[int] = deque()
    while True:
        # All that has arrived comes first, so that each piece has the newest weights.
        kind, payload = link.receive(0 if wanted else None) or (None, b"")
        if kind is None:
            actor.ship(wanted.popleft())
        elif kind == wire.STEP:
            wanted.append(int(payload))
        else:
            actor.handle(kind, payload)


class _Actor:
    def __init__(self, link: Link, launcher: Launcher, order: Order) -> None:
        count, network = len(order.copies), order.network
        streams = count * network.spec.agents
        self._link, self._order = link, order
        self._is_fresh = True  # Its next piece continues nothing that the trainer has.
        self._envs = launcher.start(
            count, False, None, lambda: link.send(wire.ALIVE), order.all_copies, order.spool
        )
        inner = undelayed(self._envs)
        self._copies = inner if isinstance(inner, Copies) else None
        self._may_retire = bool(order.recycle_episodes)
        if self._copies:
            self._copies.retire_after(order.recycle_episodes)
        network = replace(network, encoder=stored.loaded(network.encoder, "encoder"))
        self._policy = backends.make_policy(network, order.backend, "cpu", streams, seed=0)
        backends.warm_up_policy(self._policy, order.snapshot)
        most = order.largest_piece
        capacity = rows_needed(most, streams, network.spec.frame_stack, endings=most)
        self._collector = Collector(_ReportingPool(self._envs, link), self._policy, capacity)

    def handle(self, kind: int, payload: bytes) -> None:
        first = self._order.copies.start
        if kind == wire.WEIGHTS:
            self._policy.load(pickle.loads(payload))
        elif kind == wire.RESET:
            seed, _ = pickle.loads(payload)
            self._policy.seed(copy_seed(seed, first))
            with numbered_from(first):
                self._collector.reset(seed)
            self._is_fresh = True
        elif kind == wire.CALL:
            answer_calls(self._link, self._envs, first, payload)
        elif kind == wire.RETIRE and self._copies:
            self._copies.retire_after(1)
            self._may_retire = True
        elif kind == wire.ALIVE:
            self._link.send(kind, payload)

    def ship(self, steps: int) -> None:
        collector = self._collector
        before = collector.steps
        deadline = math.inf if self._order.lock_step else perf_counter() + _PIECE_SECONDS
        # Only where it can matter: beside a cheap step, even this check shows.
        meanwhile = self._stop_if_spent if self._may_retire else None
        try:
            with numbered_from(self._order.copies.start):
                collector.collect(steps, deadline, meanwhile)
        except EnvError:
            self._send(collector.steps - before)  # The steps before the fault are good.
            raise
        self._stop_if_spent()
        self._send(collector.steps - before)

    def _stop_if_spent(self) -> None:
        if self._copies and self._copies.are_all_parked:
            self._collector.halt = True

    def _send(self, steps: int) -> None:
        self._link.tell(wire.REPORT, Piece.of(self._collector, steps, self._is_fresh))
        self._is_fresh = False


class _ReportingPool(InlinePool):
    """While steps are slow it shows life after each, so that the timeout is for one step."""

    def __init__(self, envs: Envs, link: Link) -> None:
        super().__init__(envs)
        self._link = link
        self._is_divisible = isinstance(undelayed(envs), Copies) and not envs.spec.is_scene
        self._is_slow = True
        self._shown_at = 0.0

    def recv(self, at_least: int, deadline: float, at_most: float = math.inf) -> Array:
        began, (ids, actions) = perf_counter(), self._sent
        if self._is_slow and self._is_divisible:
            for i in range(len(ids)):
                self._envs.step(ids[i : i + 1], actions[i : i + 1])
                self._link.send(wire.ALIVE)
        else:
            ids = self._envs.step(ids, actions)
        now = perf_counter()
        self._is_slow = now - began > _SLOW_ROUND
        if now - self._shown_at > _PIECE_SECONDS:
            self._shown_at = now
            self._link.send(wire.ALIVE)
        return np.asarray(ids)
