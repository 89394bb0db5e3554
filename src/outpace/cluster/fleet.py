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

from outpace.actors.pieces import Joiner, Piece
from outpace.cluster.connection import Cluster
from outpace.cluster.outpost import Duty, Reply
from outpace.cluster.roster import Post, Roster
from outpace.collect import Episode, rows_needed
from outpace.policies.contract import Network, Snapshot
from outpace.rollout import Rollout
from outpace.workers.faults import STEP_TIMEOUT
from outpace_worker.seeds import copy_seed

STEPS_EACH = 16  # For each stream in a rollout, so that no message carries just a step or two.
_PIECES_EACH = 2  # In one rollout.
_ORDERS_AHEAD = 2  # So that an actor never waits for its next order.
_PIECE_SECONDS = 0.5  # The most that a loss takes with it, and that a call or new weights wait,
_PIECES_A_SECOND = 200  # unless slow simulators would then send more pieces than this.
_OVERDUE = 4  # Times the longest piece. An actor so long silent has its orders given to others.
_FIRST_OPENING = 2**32  # In the place of a copy's number, from which no copy takes its seed.


@dataclass
class Tally:
    """Since the sitting began."""

    steps: int = 0
    actors_seconds: float = 0.0  # That they took for those,
    own_seconds: float = 0.0  # and the trainer, to order and join them.


class _Arrival(NamedTuple):
    piece: Piece
    copies: range
    is_first: bool  # Since its actor opened.


class Fleet:
    """It stands where a `Collector` does. Fast actors are simply given more orders."""

    def __init__(
        self,
        cluster: Cluster,
        roster: Roster,
        network: Network,
        duty: Callable[[range], Duty],
        *,
        capacity: int,
        overlap: bool,
        most_steps: float,
        grows: bool,
    ) -> None:
        """If it `grows`, rollouts get longer as actors are added."""
        self.halt = False
        self.steps = 0
        self.tally = Tally()
        self._cluster, self._roster, self._duty = cluster, roster, duty
        self._overlap, self._most_steps, self._grows = overlap, most_steps, grows
        self._spec = network.spec
        self._joiner = Joiner(network, overlap)
        self._first_copies = sum(len(post.copies) for post in roster.posts)
        self._capacity = capacity
        self._largest_piece = duty(range(1)).largest_piece
        self._arrived: deque[_Arrival] = deque()
        self._snapshot: Snapshot | None = None
        self._turn = 0

    @property
    def restarts(self) -> int:
        return self._roster.restarts

    def reset(self, seed: int) -> None:
        """Once, at the start."""
        # Each opening has seeds of its own, or a copy would walk into the same fault again.
        seeds = (copy_seed(seed, number) for number in count(_FIRST_OPENING))
        self._roster.employ(lambda copies: replace(self._duty(copies), seed=next(seeds)))

    def load(self, snapshot: Snapshot) -> None:
        if snapshot is not self._snapshot:
            self._snapshot = snapshot
            self._roster.weights = self._cluster.share(pickle.dumps(snapshot.for_acting()))

    def collect(
        self, steps: int, deadline: float = math.inf, meanwhile: Callable[[], None] | None = None
    ) -> Rollout:
        copies = sum(len(post.copies) for post in self._roster.up)
        if self._grows:
            least = STEPS_EACH * copies * self._spec.usual_agents
            steps = int(max(steps, min(least, self._most_steps - self.steps)))
        if copies > self._first_copies:
            most, spec = steps + steps // _PIECES_EACH, self._spec  # The last piece may overshoot.
            rows = rows_needed(most, copies * spec.agents, spec.frame_stack, endings=most)
            self._capacity = max(self._capacity, rows)
        rollout, goal = self._joiner.begin(self._capacity), self.steps + steps
        # No more is ever on its way than the next rollout, which bounds both lag and memory.
        horizon = max(goal, min(goal + steps * self._overlap, self._most_steps))
        while self.steps < goal and not self.halt and (began := perf_counter()) < deadline:
            self._give_orders(steps, horizon)
            waited = 0.0 if self._arrived else self._roster.poll(deadline)
            has_room = self._take(rollout, goal)
            self._joiner.waited += perf_counter() - began
            self.tally.own_seconds += perf_counter() - began - waited
            if not has_room:
                break
            if meanwhile:
                meanwhile()
        return rollout

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        return self._roster.call(name, *args, **kwargs)

    def take_episodes(self) -> list[Episode]:
        return self._joiner.take_episodes()

    def take_seconds(self) -> dict[str, float]:
        return self._joiner.take_seconds()

    def _give_orders(self, steps: int, horizon: float) -> None:
        roster, agents = self._roster, self._spec.usual_agents
        if not (posts := roster.up):
            return
        seconds = max(_PIECE_SECONDS, len(posts) / _PIECES_A_SECOND)
        answering = [post for post in posts if roster.silence(post) < _OVERDUE * seconds]
        room = horizon - self.steps - sum(each.piece.steps for each in self._arrived)
        room -= sum(asked.steps for post in answering for asked in post.asked)
        rounds = math.ceil(steps / (sum(len(p.copies) for p in posts) * agents * _PIECES_EACH))
        # In turn, or when the learner is the limit only the first copies would be learnt from.
        turn = self._turn % len(posts)
        for place in range(_ORDERS_AHEAD):
            for post in posts[turn:] + posts[:turn]:
                if len(post.asked) == place and room > 0:
                    streams = len(post.copies) * agents
                    # Small at first, so that an env which soon crashes still gets steps through.
                    size = streams * min(rounds, max(1, post.steps // streams))
                    size = int(min(size, self._largest_piece, self._most_steps - horizon + room))
                    self._order(post, max(size, 1), seconds)
                    room, self._turn = room - max(size, 1), self._turn + 1

    def _order(self, post: Post, steps: int, seconds: float) -> None:
        roster = self._roster
        weights = None if post.weights is roster.weights else roster.weights
        post.weights, then = roster.weights, partial(self._hear, post.copies)
        request = "collect", steps, seconds, weights
        roster.ask(post, then, *request, limit=STEP_TIMEOUT + seconds, steps=steps)

    def _hear(self, copies: range, post: Post, reply: Reply) -> None:
        if (piece := reply.value) is not None:
            self._arrived.append(_Arrival(piece, copies, is_first=not post.steps))
            post.steps += piece.steps
            piece.note_ending(post.streak, len(copies))
            self.tally.steps += piece.steps
            self.tally.actors_seconds += reply.seconds

    def _take(self, rollout: Rollout, goal: int) -> bool:
        """Add pieces as they came, up to the goal. False if one had no room."""
        while self._arrived and self.steps < goal:
            piece, copies, is_first = self._arrived[0]
            if not self._joiner.add(piece, copies.start):
                return False
            rollout.newcomers += copies if is_first else ()
            self._arrived.popleft()
            self.steps += piece.steps
        return True
