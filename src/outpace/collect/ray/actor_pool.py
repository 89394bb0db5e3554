"""The trainer's side of a cluster: order pieces from the actors, and join them into rollouts."""

from __future__ import annotations

import math
import pickle
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from time import perf_counter
from typing import Any, NamedTuple

from outpace.collect.fragments import Fragment, FragmentMerger
from outpace.collect.ray.actor import RayActorConfig, Reply
from outpace.collect.ray.connection import Cluster
from outpace.collect.ray.supervisor import ActorHandle, RaySupervisor
from outpace.data.episode import Episode
from outpace.data.rollout import Rollout, rows_needed
from outpace.data.snapshot import Snapshot
from outpace.nn.policy import NetworkSpec
from outpace.processes.faults import STEP_TIMEOUT
from outpace_worker.envs.seeds import instance_seed

STEPS_EACH = 16  # For each stream in a rollout, so that no message carries just a step or two.
_FRAGMENTS_EACH = 2  # In one rollout.
_ORDERS_AHEAD = 2  # So that an actor never waits for its next order.
_FRAGMENT_SECONDS = 0.5  # The most that a loss takes with it, and that a call or new weights wait,
_FRAGMENTS_A_SECOND = 200  # unless slow simulators would then send more pieces than this.
_OVERDUE = 4  # Times the longest piece. An actor so long silent has its orders given to others.
_FIRST_OPENING = 2**32  # In the place of a copy's number, from which no copy takes its seed.


@dataclass
class ActorTotals:
    """Since the session began."""

    steps: int = 0
    actors_seconds: float = 0.0  # That they took for those,
    own_seconds: float = 0.0  # and the trainer, to order and join them.


class _Arrival(NamedTuple):
    fragment: Fragment
    instances: range
    is_first: bool  # Since its actor opened.


class RayActorPool:
    """It stands where a `Collector` does. Fast actors are simply given more orders."""

    def __init__(
        self,
        cluster: Cluster,
        supervisor: RaySupervisor,
        network: NetworkSpec,
        duty: Callable[[range], RayActorConfig],
        *,
        capacity: int,
        overlap: bool,
        most_steps: float,
        grows: bool,
    ) -> None:
        """If it `grows`, rollouts get longer as actors are added."""
        self.halt = False
        self.steps = 0
        self.tally = ActorTotals()
        self._cluster, self._supervisor, self._duty = cluster, supervisor, duty
        self._overlap, self._most_steps, self._grows = overlap, most_steps, grows
        self._spec = network.spec
        self._merger = FragmentMerger(network, overlap)
        self._first_instances = sum(len(post.instances) for post in supervisor.posts)
        self._capacity = capacity
        self._largest_fragment = duty(range(1)).largest_fragment
        self._arrived: deque[_Arrival] = deque()
        self._snapshot: Snapshot | None = None
        self._turn = 0

    @property
    def restarts(self) -> int:
        return self._supervisor.restarts

    def reset(self, seed: int) -> None:
        """Once, at the start."""
        # Each opening has seeds of its own, or a copy would walk into the same fault again.
        seeds = (instance_seed(seed, number) for number in count(_FIRST_OPENING))
        self._supervisor.employ(lambda instances: replace(self._duty(instances), seed=next(seeds)))

    def load(self, snapshot: Snapshot) -> None:
        if snapshot is not self._snapshot:
            self._snapshot = snapshot
            self._supervisor.weights = self._cluster.share(pickle.dumps(snapshot.for_acting()))

    def collect(
        self, steps: int, deadline: float = math.inf, meanwhile: Callable[[], None] | None = None
    ) -> Rollout:
        instances = sum(len(post.instances) for post in self._supervisor.up)
        if self._grows:
            least = STEPS_EACH * instances * self._spec.usual_agents
            steps = int(max(steps, min(least, self._most_steps - self.steps)))
        if instances > self._first_instances:
            most, spec = (
                steps + steps // _FRAGMENTS_EACH,
                self._spec,
            )  # The last piece may overshoot.
            rows = rows_needed(most, instances * spec.agents, spec.frame_stack, endings=most)
            self._capacity = max(self._capacity, rows)
        rollout, goal = self._merger.begin(self._capacity), self.steps + steps
        # No more is ever on its way than the next rollout, which bounds both lag and memory.
        horizon = max(goal, min(goal + steps * self._overlap, self._most_steps))
        while self.steps < goal and not self.halt and (began := perf_counter()) < deadline:
            self._give_orders(steps, horizon)
            waited = 0.0 if self._arrived else self._supervisor.poll(deadline)
            has_room = self._take(rollout, goal)
            self._merger.waited += perf_counter() - began
            self.tally.own_seconds += perf_counter() - began - waited
            if not has_room:
                break
            if meanwhile:
                meanwhile()
        return rollout

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        return self._supervisor.call(name, *args, **kwargs)

    def take_episodes(self) -> list[Episode]:
        return self._merger.take_episodes()

    def take_seconds(self) -> dict[str, float]:
        return self._merger.take_seconds()

    def _give_orders(self, steps: int, horizon: float) -> None:
        supervisor, agents = self._supervisor, self._spec.usual_agents
        if not (posts := supervisor.up):
            return
        seconds = max(_FRAGMENT_SECONDS, len(posts) / _FRAGMENTS_A_SECOND)
        answering = [post for post in posts if supervisor.silence(post) < _OVERDUE * seconds]
        room = horizon - self.steps - sum(each.fragment.steps for each in self._arrived)
        room -= sum(asked.steps for post in answering for asked in post.asked)
        rounds = math.ceil(
            steps / (sum(len(p.instances) for p in posts) * agents * _FRAGMENTS_EACH)
        )
        # In turn, or when the learner is the limit only the first copies would be learnt from.
        turn = self._turn % len(posts)
        for place in range(_ORDERS_AHEAD):
            for post in posts[turn:] + posts[:turn]:
                if len(post.asked) == place and room > 0:
                    trajectories = len(post.instances) * agents
                    # Small at first, so that an env which soon crashes still gets steps through.
                    size = trajectories * min(rounds, max(1, post.steps // trajectories))
                    size = int(min(size, self._largest_fragment, self._most_steps - horizon + room))
                    self._order(post, max(size, 1), seconds)
                    room, self._turn = room - max(size, 1), self._turn + 1

    def _order(self, post: ActorHandle, steps: int, seconds: float) -> None:
        supervisor = self._supervisor
        weights = None if post.weights is supervisor.weights else supervisor.weights
        post.weights, then = supervisor.weights, partial(self._hear, post.instances)
        request = "collect", steps, seconds, weights
        supervisor.ask(post, then, *request, limit=STEP_TIMEOUT + seconds, steps=steps)

    def _hear(self, instances: range, post: ActorHandle, reply: Reply) -> None:
        if (fragment := reply.value) is not None:
            self._arrived.append(_Arrival(fragment, instances, is_first=not post.steps))
            post.steps += fragment.steps
            fragment.note_ending(post.streak, len(instances))
            self.tally.steps += fragment.steps
            self.tally.actors_seconds += reply.seconds

    def _take(self, rollout: Rollout, goal: int) -> bool:
        """Add pieces as they came, up to the goal. False if one had no room."""
        while self._arrived and self.steps < goal:
            fragment, instances, is_first = self._arrived[0]
            if not self._merger.add(fragment, instances.start):
                return False
            rollout.newcomers += instances if is_first else ()
            self._arrived.popleft()
            self.steps += fragment.steps
        return True
