"""Request fragments from actors, on this machine or on Ray, and join them into rollouts."""

from __future__ import annotations

import math
import pickle
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter, thread_time
from typing import Any, NamedTuple

from outpace.collect.actor import ActorConfig
from outpace.collect.env_workers import STOPPED, EnvWorker, EnvWorkers
from outpace.collect.fragments import Fragment, FragmentMerger
from outpace.data.episode import Episode
from outpace.data.rollout import Rollout, rows_needed
from outpace.data.snapshot import Snapshot
from outpace.processes import serialization
from outpace.processes.shared_memory import SharedFile
from outpace_worker.ipc import protocol

_REQUESTS_AHEAD = 2  # So that an actor never waits for its next request.
_OVERDUE_FRAGMENTS = 4


class Scheduling(NamedTuple):
    fragments_per_actor: int = 4  # In one rollout. Smaller ones lag less, and cost more to send.
    is_elastic: bool = False  # Whether actors may join, or be away for long.
    min_steps_per_trajectory: int = 0  # For each trajectory. It makes rollouts grow as actors join.


@dataclass
class ActorTotals:
    """Since the session began."""

    steps: int = 0
    actor_seconds: float = 0.0
    trainer_seconds: float = 0.0  # CPU time, to request and join the fragments.
    awaited_seconds: float = 0.0  # That the trainer waited for each actor's fragments, summed.


@dataclass
class _ActorState:
    requested: deque[int] = field(default_factory=deque)  # Steps, for each open request.
    weights: bytes | None = None  # The last that it was sent.
    active_at: float = 0.0  # When it last sent a fragment, or got a request while idle.
    awaited_seconds: float = 0.0  # They count when a fragment comes, so a hung env's never do.


class _Arrival(NamedTuple):
    worker: EnvWorker
    fragment: Fragment
    is_first: bool  # Since the actor's process started.


class _Running:
    """The running actors. It is rebuilt when they change, so that a fragment costs no scan."""

    def __init__(self, workers: list[EnvWorker]) -> None:
        self.workers = workers
        self.instances = _count_instances(workers)
        self.positions = {worker: position for position, worker in enumerate(workers)}
        self.askable = {worker for worker in workers if worker.pending < _REQUESTS_AHEAD}


class ActorPool:
    """A `RolloutSource`. Fast actors simply get more requests."""

    def __init__(
        self,
        actors: EnvWorkers[Any],
        config: ActorConfig,
        capacity: int,
        overlap: bool,
        max_steps: float,
        scheduling: Scheduling = Scheduling(),  # noqa: B008  It is immutable.
        memory: SharedFile | None = None,
    ) -> None:
        """Weights go through `memory`, if the actors share it, and else to each in a message."""
        self.halt = False
        self.steps = 0
        self.totals = ActorTotals()
        self._actors, self._config, self._scheduling = actors, config, scheduling
        self._capacity, self._overlap, self._max_steps = capacity, overlap, max_steps
        self._spec = actors.spec
        self._merger = FragmentMerger(config.network, overlap)
        self._planned_instances = _count_instances(actors.workers)
        self._states: dict[EnvWorker, _ActorState] = defaultdict(_ActorState)
        self._arrived: deque[_Arrival] = deque()
        self._promised_steps = 0  # Requested or arrived, and not yet in a rollout.
        self._running = _Running([])
        self._snapshot: Snapshot | None = None
        self._memory, self._weights = memory, b""
        self._turn = 0
        actors.start_jobs(self._job, self._on_message)

    @property
    def restarts(self) -> int:
        return self._actors.restarts

    def reset(self, seed: int) -> None:
        while self._has_open_requests():
            self._actors.poll()
        self._arrived.clear()
        self._promised_steps = 0
        self._actors.reset(seed)
        while not self._actors.running():
            self._actors.poll()

    def load(self, snapshot: Snapshot) -> None:
        if snapshot is not self._snapshot:
            self._snapshot, self._weights = snapshot, pickle.dumps(snapshot.for_acting())
            if self._memory:
                self._weights = pickle.dumps(self._memory.post(self._weights))
        for worker in self._actors.running():
            self._send_weights(worker)

    def collect(
        self,
        steps: int,
        deadline: float = math.inf,
        between_steps: Callable[[], None] | None = None,
    ) -> Rollout:
        cpu_before = thread_time()
        steps = self._grow(steps)
        rollout, goal = self._merger.begin(self._capacity), self.steps + steps
        # At most the next rollout is requested ahead, which bounds both the lag and the memory.
        horizon = max(goal, min(goal + steps, self._max_steps)) if self._overlap else goal
        while self.steps < goal and not self.halt and (began := perf_counter()) < deadline:
            if self._config.lock_step:
                self._request_one_round(goal)
            else:
                self._request_up_to(horizon, steps)
            if not self._arrived or (self._config.lock_step and self._has_open_requests()):
                self._await_fragments(deadline)
            elif not self._merge_arrived(rollout, goal):
                break
            self._merger.waited += perf_counter() - began
            if between_steps:
                between_steps()
        self.totals.trainer_seconds += thread_time() - cpu_before
        return rollout

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        return self._actors.call(name, *args, **kwargs)

    def take_episodes(self) -> list[Episode]:
        return self._merger.take_episodes()

    def take_seconds(self) -> dict[str, float]:
        return self._merger.take_seconds()

    def _job(self, worker: EnvWorker) -> bytes:
        total = max(self._planned_instances, worker.instances.stop)
        config = self._config._replace(instances=worker.instances, total_instances=total)
        job = "outpace.collect.actor", config
        return serialization.pack(job, "the encoder", code=config.network.encoder)

    def _grow(self, steps: int) -> int:
        """Make room for actors that have joined. Returns the steps for this rollout."""
        instances, spec = _count_instances(self._actors.running()), self._spec
        min_steps = self._scheduling.min_steps_per_trajectory * instances * spec.usual_agents
        steps = int(max(steps, min(min_steps, self._max_steps - self.steps)))
        if instances > self._planned_instances:
            most = steps + steps // self._scheduling.fragments_per_actor  # The last may overshoot.
            rows = rows_needed(most, instances * spec.agents, spec.frame_stack, endings=most)
            self._capacity = max(self._capacity, rows)
        return steps

    def _await_fragments(self, deadline: float) -> None:
        timed = self._states.values() if self._scheduling.is_elastic else ()  # Only Ray reads it.
        asked, began = [state for state in timed if state.requested], perf_counter()
        self._actors.poll(deadline)
        seconds = perf_counter() - began
        for state in asked:
            state.awaited_seconds += seconds

    def _request_one_round(self, goal: int) -> None:
        """One fragment from each actor, and only when the last round has been used."""
        workers, agents = self._actors.workers, self._spec.agents
        if self._arrived or self._has_open_requests() or len(self._actors.running()) < len(workers):
            return
        steps_each = math.ceil((goal - self.steps) / (self._planned_instances * agents))
        for worker in workers:
            self._request(worker, steps_each * len(worker.instances) * agents)

    def _request_up_to(self, horizon: float, rollout_steps: int) -> None:
        if self._running.workers is not self._actors.running():
            self._running = _Running(self._actors.running())
        running, agents = self._running, self._spec.usual_agents
        if not running.askable:
            return
        room = horizon - self.steps - self._promised_steps
        if self._scheduling.is_elastic:
            # The requests of an actor whose node may be gone are made again, of the others.
            recently = perf_counter() - _OVERDUE_FRAGMENTS * self._config.fragment_seconds
            room += sum(sum(s.requested) for s in self._states.values() if s.active_at <= recently)
        if room <= 0:
            return
        fragments = running.instances * agents * self._scheduling.fragments_per_actor
        steps_each = math.ceil(rollout_steps / fragments)
        # In turn. Otherwise a slow learner would only ever get steps from the first actors.
        turn, count = self._turn, len(running.workers)
        in_turn = sorted(running.askable, key=lambda w: (running.positions[w] - turn) % count)
        for pending in range(_REQUESTS_AHEAD):
            for worker in in_turn:
                if worker.pending == pending and room > 0:
                    own = len(worker.instances) * agents
                    # Small at first, so that an env which soon crashes still gives some steps.
                    size = own * min(steps_each, max(1, worker.steps // own))
                    size = int(min(size, room, self._config.max_fragment))
                    self._request(worker, size)
                    room -= size
                    self._turn += 1

    def _request(self, worker: EnvWorker, steps: int) -> None:
        self._send_weights(worker)
        self._actors.send(worker, protocol.STEP, b"%d" % steps)
        state = self._states[worker]
        if not state.requested:
            state.active_at = perf_counter()
        state.requested.append(steps)
        self._promised_steps += steps
        worker.pending += 1
        if worker.pending == _REQUESTS_AHEAD:
            self._running.askable.discard(worker)

    def _send_weights(self, worker: EnvWorker) -> None:
        state = self._states[worker]
        if self._weights and state.weights is not self._weights:
            state.weights = self._weights
            self._actors.send(worker, protocol.WEIGHTS, self._weights)

    def _on_message(self, worker: EnvWorker, kind: int, payload: bytes) -> None:
        if kind == STOPPED:
            self._promised_steps -= sum(self._states.pop(worker, _ActorState()).requested)
        elif kind == protocol.REPORT:
            fragment: Fragment = pickle.loads(payload)
            self._arrived.append(_Arrival(worker, fragment, is_first=not worker.steps))
            state = self._states[worker]
            self._promised_steps += fragment.steps - state.requested.popleft()
            self.totals.awaited_seconds += state.awaited_seconds
            state.active_at, state.awaited_seconds = perf_counter(), 0.0
            worker.pending -= 1
            self._running.askable.add(worker)
            worker.steps += fragment.steps
            fragment.note_episode_ends(worker.restart_policy, len(worker.instances))
            self.totals.steps += fragment.steps
            self.totals.actor_seconds += sum(fragment.seconds.values())
            if fragment.wants_recycling:
                self._actors.recycle(worker)

    def _merge_arrived(self, rollout: Rollout, goal: int) -> bool:
        """Add fragments in order of arrival, up to the goal. False if the rollout is full."""
        if self._config.lock_step:
            self._arrived = deque(sorted(self._arrived, key=lambda a: a.worker.instances.start))
        while self._arrived and self.steps < goal:
            worker, fragment, is_first = self._arrived[0]
            if not self._merger.add(fragment, worker.instances.start):
                return False
            if is_first and self._scheduling.is_elastic:
                rollout.newcomers += worker.instances
            self._arrived.popleft()
            self.steps += fragment.steps
            self._promised_steps -= fragment.steps
        return True

    def _has_open_requests(self) -> bool:
        return any(worker.pending for worker in self._actors.workers)


def _count_instances(workers: list[EnvWorker]) -> int:
    return sum(len(worker.instances) for worker in workers)
