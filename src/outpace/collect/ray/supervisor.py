"""Keep a run's actors at work: open each that Ray places, mend it after a fault, and add more.

As in a crew, everything happens inside `poll`, on the caller's thread, and waits for no one actor.
"""

from __future__ import annotations

import contextlib
import logging
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, NamedTuple

from outpace.collect.env_workers import LEAST_MAKING_SECONDS
from outpace.collect.ray.actor import LOST, RayActor, RayActorConfig, Reply
from outpace.collect.ray.connection import Cluster, Handle, Lost, Ticket
from outpace.collect.ray.layout import ADDS, FIXED, SPLITS, RayLayout
from outpace.config.schema import Settings
from outpace.processes import faults, serialization
from outpace.processes.faults import STEP_TIMEOUT
from outpace.utils.format import counted
from outpace_worker.errors import Fault, OutpaceError
from outpace_worker.ipc import protocol
from outpace_worker.ipc.serve import unpack
from outpace_worker.ipc.waiting import AwakeClock

WAITING, PLACED, OPENING, UP = "waiting for room", "placed", "opening", "up"
_STARTING_SECONDS = 20.0  # An actor that Ray has not placed by then is waiting for room.
_LEAVING_SECONDS = 10.0
_TRIES = 3

log = logging.getLogger("outpace")


class Asked(NamedTuple):
    ticket: Ticket
    then: Callable[[ActorHandle, Any], None]
    limit: float  # Seconds of silence, after which the actor is taken for hung.
    steps: int
    at: float


@dataclass(eq=False)
class ActorHandle:
    """A share of the copies, and the actor that has them."""

    actor: Handle
    instances: range
    donor: ActorHandle | None = None  # Whose copies these were.
    stage: str = WAITING
    node: str = ""
    asked: deque[Asked] = field(default_factory=deque)
    weights: Ticket = None  # The last that it was sent.
    steps: int = 0  # Since it opened.
    has_opened: bool = False
    heard_at: float = 0.0
    alive_at: float = 0.0  # When it was asked what it last answered.
    streak: faults.Streak = field(default_factory=faults.Streak)
    due_at: float = 0.0

    @property
    def is_due(self) -> bool:
        """Its donor must first let go of any port or server that goes with a copy's number."""
        return perf_counter() >= self.due_at and not (self.donor and self.donor.stage == OPENING)


class RaySupervisor:
    is_native = False

    def __init__(self, cluster: Cluster, cpus_each: float, payload: Ticket) -> None:
        self.posts: list[ActorHandle] = []
        self.restarts = 0
        self.resolved_env_args: dict[str, Any] = {}
        self.verdicts = faults.FaultLog()
        self.weights: Ticket = None
        self._cluster, self._cpus_each, self._payload = cluster, cpus_each, payload
        self._clock = AwakeClock(STEP_TIMEOUT)
        self._duty: Callable[[range], RayActorConfig] | None = None
        self._growth = FIXED
        self._calls: list[bytes] = []
        self._known_calls: dict[bytes, bytes] = {}  # So that a repeated call is kept once.
        self._said: set[str] = set()
        self._proven_nodes: set[str] = set()  # On which copies have been made.
        self._has_begun = False
        self._tended_at = self._placed_at = 0.0
        self._hire(range(1))

    @property
    def up(self) -> list[ActorHandle]:
        return [post for post in self.posts if post.stage == UP]

    def inspect(self, look: Callable[[Settings], Any]) -> Any:
        """What the first actor finds out about the env."""
        post, found = self.posts[0], []

        def hear(_: ActorHandle, reply: Reply) -> None:
            if reply.fault:
                raise reply.fault.error()
            found.append(reply.value)

        while not found:
            if post.stage == PLACED and not post.asked:
                self.ask(post, hear, "inspect", self._payload, look)
            self.poll(math.inf)
        return found[0]

    def staff(self, layout: RayLayout, spare_numbers: int, step_timeout: float | None) -> None:
        """Ask Ray for the rest. So many copy numbers after the layout's are for other uses."""
        self._patience = _TRIES * _opening_seconds(max(step_timeout or 0.0, STEP_TIMEOUT))
        self._layout, self.posts[0].instances = layout, layout.shares[0]
        self._next_instance = layout.shares[-1].stop + spare_numbers
        for share in layout.shares[1:]:
            self._hire(share)

    def employ(self, duty: Callable[[range], RayActorConfig]) -> None:
        """Wait until every actor that has room has made its copies."""
        self._duty, self._growth = duty, self._layout.growth
        while not self.up or any(map(self._is_starting, self.posts)):
            self.poll(math.inf)
        self._has_begun = True

    def ask(
        self,
        post: ActorHandle,
        then: Callable[[ActorHandle, Any], None],
        *request: Any,
        limit: float = math.inf,
        steps: int = 0,
    ) -> None:
        if not post.asked:
            post.heard_at = self._clock.read()
        ticket = self._cluster.ask(post.actor, *request, outlasts_losses=post.stage == WAITING)
        post.asked.append(Asked(ticket, then, limit, steps, perf_counter()))

    def silence(self, post: ActorHandle) -> float:
        return self._clock.read() - post.heard_at if post.asked else 0.0

    def poll(self, deadline: float) -> float:
        """Act on what has come. Returns how long it waited: a tenth of a second at most."""
        heads = {post.asked[0].ticket: post for post in self.posts if post.asked}
        began = perf_counter()
        ready = self._cluster.ready(list(heads), max(0.0, min(deadline - began, self._clock.tick)))
        waited, now = perf_counter() - began, self._clock.read()
        for ticket in ready:
            self._hear(heads[ticket], now)
        if now - self._tended_at >= self._clock.tick:
            self._tended_at = now
            self._tend()
        return waited

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        """On every copy, and later on every new one. Those that are running give results."""
        packed = serialization.pack((name, args, kwargs), "the call's arguments")
        self._calls.append(self._known_calls.setdefault(packed, packed))
        results: dict[int, list[Any] | Fault] = {}

        def hear(post: ActorHandle, reply: Reply) -> None:
            if not reply.fault:
                results[post.instances.start] = unpack(reply.value, "the call's result")

        awaited = self.up
        for post in self.posts:
            if post.stage in (OPENING, UP):
                then = hear if post.stage == UP else lambda *_: None
                self.ask(post, then, "call", packed, limit=self._limit(STEP_TIMEOUT))
        while any(asked.then is hear for post in awaited for asked in post.asked):
            self.poll(math.inf)
        values = []
        for _, result in sorted(results.items()):
            if isinstance(result, Fault):
                self._calls.pop()
                raise result.error()
            values += result
        return values

    def close(self) -> None:
        """Envs are given time to close."""
        posts, self.posts = self.posts, []
        try:
            leaving = {self._cluster.ask(p.actor, "leave") for p in posts if p.stage != WAITING}
            deadline = perf_counter() + _LEAVING_SECONDS
            while leaving and perf_counter() < deadline:
                leaving -= set(self._cluster.ready(list(leaving), self._clock.tick))
        finally:
            for post in posts:
                with contextlib.suppress(Exception):  # The cluster may be what ended the run.
                    self._cluster.end(post.actor)

    def _hire(self, instances: range, donor: ActorHandle | None = None) -> None:
        # A viewer's frames can only come from this machine.
        actor = self._cluster.start(RayActor, self._cpus_each, prefers_this_node=not self.posts)
        self.posts.append(ActorHandle(actor, instances, donor))
        self._await_room(self.posts[-1])

    def _await_room(self, post: ActorHandle) -> None:
        def hear(post: ActorHandle, node: str) -> None:
            post.stage, post.node, self._placed_at = PLACED, node, perf_counter()

        post.stage, post.node = WAITING, ""
        post.asked.clear()
        self.ask(post, hear, "report")

    def _open(self, post: ActorHandle) -> None:
        def hear(post: ActorHandle, reply: Reply) -> None:
            if not reply.fault:
                post.stage, post.steps, post.has_opened = UP, 0, True
                self._proven_nodes.add(post.node)

        assert self._duty is not None
        post.stage, post.weights = OPENING, self.weights
        limit = self._limit(_opening_seconds(STEP_TIMEOUT))
        request = self._payload, self._duty(post.instances), self.weights, self._calls
        self.ask(post, hear, "open", *request, limit=limit)

    def _limit(self, seconds: float) -> float:
        """An actor with workers watches those itself, and may have to restart them first."""
        return seconds if self._layout.is_inline else self._patience

    def _hear(self, post: ActorHandle, now: float) -> None:
        asked, post.heard_at = post.asked.popleft(), now
        try:
            answer = self._cluster.answer(asked.ticket)
        except OutpaceError as error:
            if not self._is_on_trial(post):
                raise
            self._do_without(post, Fault(Fault.DIED, str(error)))
            return
        except Lost:
            if post.stage == OPENING and post.streak.at_once >= _TRIES and self._is_on_trial(post):
                self._do_without(post, LOST)
                return
            self._judge(post, LOST)
            if post.stage == WAITING:  # Ray has given this one up.
                self._cluster.end(post.actor)
                post.actor = self._cluster.start(RayActor, self._cpus_each)
            self._await_room(post)
            return
        post.alive_at = asked.at
        asked.then(post, answer)
        if isinstance(answer, Reply):
            self.restarts += answer.restarts
            self.verdicts.told.extend(answer.told)
            for warning in answer.warnings:
                if warning.partition("\n")[0] in answer.told:  # A fault is told every time.
                    log.warning("%s", warning)
                else:
                    self._warn_once(warning)
            if answer.fault:
                self._mend(post, answer.fault)

    def _mend(self, post: ActorHandle, fault: Fault) -> None:
        """The actor lives, and has no copies."""
        post.asked.clear()
        is_new = not post.has_opened and fault != LOST
        is_optional = post.donor or (self._layout.growth == ADDS and post is not self.posts[0])
        if (is_new and is_optional) or (fault != LOST and self._is_on_trial(post)):
            self._do_without(post, fault)
            return
        was_judged = post.stage == UP and not self._layout.is_inline and fault != LOST
        if is_new or was_judged or fault.kind in (Fault.USAGE, Fault.INVALID):
            raise fault.error()
        self._judge(post, fault)
        post.stage = PLACED

    def _judge(self, post: ActorHandle, fault: Fault) -> None:
        post.due_at = perf_counter() + post.streak.add_fault(post.steps, len(post.instances))
        post.steps = 0
        self.verdicts.judge(fault, post.instances, post.streak, False, "its actor")
        self.restarts += 1

    def _is_on_trial(self, post: ActorHandle) -> bool:
        """Whether its node has yet to run the env, while training goes on elsewhere."""
        return self._has_begun and bool(self.up) and post.node not in self._proven_nodes

    def _do_without(self, post: ActorHandle, fault: Fault) -> None:
        """A node that cannot run the env is no reason to end the run."""
        self.verdicts.tell(faults.located(fault, post.instances), "No more actors will be added.")
        self._growth = FIXED
        self.posts.remove(post)
        self._cluster.end(post.actor)
        if post.donor and post.donor.instances.stop == post.instances.start:
            self._reassign(post.donor, range(post.donor.instances.start, post.instances.stop))

    def _reassign(self, post: ActorHandle, instances: range) -> None:
        post.instances = instances
        if post.stage in (OPENING, UP):
            self._open(post)

    def _tend(self) -> None:
        for post in self.posts:
            if post.asked and self.silence(post) > post.asked[0].limit:
                self._judge(post, Fault(Fault.HUNG, protocol.overdue(post.asked[0].limit)))
                self._cluster.end(post.actor, restart=True)
                self._await_room(post)
            elif post.stage == WAITING and not self._is_starting(post):
                self._warn_once("An actor is waiting for a free CPU. Add a node, or free one.")
            elif post.stage == PLACED and self._duty and post.is_due:
                self._open(post)
        # A CPU that looks free may be meant for an actor not yet placed, or be a dead one's.
        cpus, since = self._cluster.free_cpus, self._cluster.freed_at
        is_settled = len(self.up) == len(self.posts) and self._cluster.looked_at > self._placed_at
        if is_settled and all(post.alive_at > since for post in self.posts):
            self._grow(cpus)

    def _grow(self, cpus: int) -> None:
        before, each = len(self.posts), len(self._layout.shares[0])
        if self._growth == ADDS:
            for _ in range(int(min(cpus, self._layout.most_instances // each - before))):
                self._hire(range(self._next_instance, self._next_instance + each))
                self._next_instance += each
        elif self._growth == SPLITS:
            for post in sorted(self.posts, key=lambda post: -len(post.instances))[:cpus]:
                if half := len(post.instances) // 2:
                    self._hire(post.instances[-half:], donor=post)
                    self._reassign(post, post.instances[:-half])
        if added := len(self.posts) - before:
            log.info("The cluster has room: adding %s.", counted(added, "actor"))

    def _is_starting(self, post: ActorHandle) -> bool:
        if post.stage == WAITING:
            return self.silence(post) < _STARTING_SECONDS
        return post.stage != UP

    def _warn_once(self, warning: str) -> None:
        if warning not in self._said:
            self._said.add(warning)
            log.warning("%s", warning)


def _opening_seconds(step_timeout: float) -> float:
    return LEAST_MAKING_SECONDS + protocol.FIRST_RESET_TIMEOUTS * step_timeout
