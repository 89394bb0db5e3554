"""Run a policy on a pool of envs, and record a rollout. It knows no algorithm or simulator."""

from __future__ import annotations

import math
from collections.abc import Callable
from time import perf_counter
from typing import Any, Protocol

import numpy as np

from outpace.collect.pool import Pool
from outpace.collect.validation import Bounds
from outpace.data.episode import Episode
from outpace.data.rollout import NO_ROW, Rollout
from outpace.data.snapshot import Snapshot
from outpace.nn.policy import Policy
from outpace.utils.bound_call import INT, INTS, Bundle, bound
from outpace.utils.jit import Array, helper, kernel
from outpace_worker.envs.compat import HINDSIGHT
from outpace_worker.envs.observation_checks import not_finite
from outpace_worker.envs.slots import (
    ENDED,
    ENV_CONTINUES,
    READY,
    STEP_DROPPED,
    TERMINATED,
    TRUNCATED,
)
from outpace_worker.errors import EnvError
from outpace_worker.spec import FLOAT32_MAX

_TRAJECTORY = np.dtype(
    [
        ("head", np.int64),  # The row whose action is awaited or in flight.
        ("steps", np.int64),
        ("length", np.int64),  # This and the next are for the current episode.
        ("reward", np.float64),
        ("last_length", np.int64),  # This and the next are for the previous episode.
        ("last_reward", np.float64),
    ]
)


class RolloutSource(Protocol):
    """Where the training loop gets its rollouts: a `Collector`, or many of them in actors."""

    halt: bool  # Set it, even from a signal handler, to end a rollout early.
    steps: int

    @property
    def restarts(self) -> int: ...

    def reset(self, seed: int) -> None:
        """Reset every env instance. Episodes under way are dropped."""

    def load(self, snapshot: Snapshot) -> None: ...

    def collect(
        self,
        steps: int,
        deadline: float = math.inf,
        between_steps: Callable[[], None] | None = None,
    ) -> Rollout:
        """Collect at least `steps` steps, unless halted, past the deadline or out of room.

        The rollout is valid until the next call, or with overlap the one after.
        `between_steps` may use `load` and `call`.
        """

    def take_episodes(self) -> list[Episode]:
        """The episodes that have ended since the last call."""

    def take_seconds(self) -> dict[str, float]:
        """How the time in `collect` since the last call divides among the `COLLECTION_PHASES`."""

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method on every env instance."""


class Collector:
    def __init__(self, pool: Pool, policy: Policy, capacity: int, overlap: bool = False) -> None:
        self.halt = False
        self.steps = 0
        self.rollout = Rollout(pool.spec, capacity, policy.rnn_size)
        self._spare = Rollout(pool.spec, capacity, policy.rnn_size) if overlap else self.rollout
        self._pool = pool
        self._policy = policy
        self._bounds = Bounds(pool.spec)
        self._trajectories = np.zeros(len(pool.slots.status), _TRAJECTORY)
        self.heads = self._trajectories["head"]
        self.carried = self.heads.copy()  # The heads as this rollout began.
        self._episodes: list[Episode] = []
        self._pool_seconds = self._own_seconds = self._reset_seconds = 0.0
        # The last `_waiting` rows need an action, and belong to the first of these trajectories.
        self._waiting = 0
        self._waiting_ids = np.zeros(len(self._trajectories), np.int64)
        self._append, self._append_to_spare = map(self._appender, (self.rollout, self._spare))

    @property
    def restarts(self) -> int:
        return self._pool.restarts

    def reset(self, seed: int) -> None:
        self.heads[:] = NO_ROW
        self.rollout.size = 0
        try:
            self._record(self._pool.reset(seed))
        except EnvError as error:
            error.when = ", at its first reset"
            raise
        self._reset_seconds = self._pool.reset_seconds

    def load(self, snapshot: Snapshot) -> None:
        self._policy.load(snapshot)

    def collect(
        self,
        steps: int,
        deadline: float = math.inf,
        between_steps: Callable[[], None] | None = None,
    ) -> Rollout:
        self._carry_over()
        rollout, pool, act = self.rollout, self._pool, self._policy.act
        goal = self.steps + steps
        full = len(rollout.table) - 2 * len(self._trajectories)
        now = began = perf_counter()
        in_pool = in_callback = 0.0
        try:
            while self.steps < goal and now < deadline and rollout.size <= full and not self.halt:
                actions = act(rollout, rollout.size - self._waiting, rollout.size)
                sent = perf_counter()
                pool.send(self._waiting_ids[: self._waiting], actions)
                ids = pool.recv(deadline, goal - self.steps)
                now = perf_counter()
                in_pool += now - sent
                self._record(ids)
                if between_steps:
                    in_callback -= perf_counter()
                    between_steps()
                    in_callback += perf_counter()
        except EnvError as error:
            error.when = error.when or self._position(error.instance)
            raise
        self._pool_seconds += in_pool
        self._own_seconds += perf_counter() - began - in_pool - in_callback
        return rollout

    def take_episodes(self) -> list[Episode]:
        episodes, self._episodes = self._episodes, []
        return episodes

    def take_seconds(self) -> dict[str, float]:
        reset = min(self._pool.reset_seconds - self._reset_seconds, self._pool_seconds)
        seconds = {
            "env": self._pool_seconds - reset,
            "reset": reset,
            "inference": self._own_seconds,
        }
        self._pool_seconds, self._own_seconds = 0.0, 0.0
        self._reset_seconds = self._pool.reset_seconds
        return seconds

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        return self._pool.call(name, *args, **kwargs)

    def _appender(self, rollout: Rollout) -> Callable[[Array, int], tuple[int, int, int]]:
        slots = self._pool.slots
        current, final = slots.current, slots.final
        arrays = (
            slots.status, slots.reward, current.vector, final.vector,
            current.invalid_actions, final.invalid_actions, self._bounds.limits,
            self._trajectories, self._waiting_ids,
            rollout.table, rollout.observations.vector, rollout.invalid_actions,
        )  # fmt: skip
        return bound(_append_reports, arrays, INTS, INT)

    def _record(self, ids: Array) -> None:
        slots, rollout, first = self._pool.slots, self.rollout, self.rollout.size
        steps, endings, self._waiting = self._append(ids, first)
        if steps < 0:
            self._check_values(ids)
            return self._record(ids)
        self.steps += steps
        rollout.size = first + endings + self._waiting
        if endings:
            ended = rollout.table["trajectory"][first : first + endings]
            for images, final in zip(rollout.observations.images, slots.final.images, strict=True):
                images[first : first + endings] = final[ended]
            for row, trajectory in enumerate(ended.tolist(), first):
                *_, length, reward = self._trajectories[trajectory].item()
                info = slots.final_info[trajectory]
                if HINDSIGHT in info:
                    rollout.hindsight[row] = info.pop(HINDSIGHT)
                is_last = not slots.status[trajectory] & ENV_CONTINUES
                episode = Episode(trajectory, reward, length, info, is_last)
                if rollout.spec.is_multi_agent:
                    last = rollout.table[rollout.table[row]["previous"]]
                    opponent = max(0, -int(last["version"]))
                    episode = episode._replace(last_reward=float(last["reward"]), opponent=opponent)
                self._episodes.append(episode)
        if slots.current.images or rollout.spec.has_expert:
            ready, rows = self._waiting_ids[: self._waiting], slice(first + endings, rollout.size)
            for images, new in zip(rollout.observations.images, slots.current.images, strict=True):
                images[rows] = new[ready]
            if rollout.spec.has_expert:
                rollout.expert_actions[first : rows.start] = np.nan
                rollout.expert_actions[rows] = slots.expert_action[ready]
        return None

    def _check_values(self, ids: Array) -> None:
        """Raise, or warn and widen the bounds, for the values that the kernel refused."""
        slots = self._pool.slots
        for trajectory in ids.tolist():
            instance = trajectory // self._pool.spec.agents
            stepped = (
                self.heads[trajectory] != NO_ROW and not slots.status[trajectory] & STEP_DROPPED
            )
            if stepped and not abs(slots.reward[trajectory]) < FLOAT32_MAX:
                raise EnvError(not_finite("the reward", slots.reward[trajectory]), instance)
            final = slots.final.vector[trajectory]
            if slots.status[trajectory] & TERMINATED and not self._bounds.can_encode(final):
                # A terminal state needs no observation, so the previous one stands in.
                final[:] = self.rollout.observations.vector[self.heads[trajectory]]
            if slots.status[trajectory] & ENDED:
                self._bounds.check(final, instance)
            if slots.status[trajectory] & READY:
                self._bounds.check(slots.current.vector[trajectory], instance)

    def _carry_over(self) -> None:
        """Begin the next rollout with each trajectory's last row, whose action may be in flight."""
        heads = self.heads
        live = np.flatnonzero(heads != NO_ROW)
        live = live[np.argsort(heads[live])]  # So the rows that wait for an action stay last.
        self.rollout, self._spare = self._spare, self.rollout
        self._append, self._append_to_spare = self._append_to_spare, self._append
        self.rollout.begin_with(self._spare, heads[live])
        heads[live] = np.arange(self.rollout.size - len(live), self.rollout.size)
        self.carried[:] = heads

    def _position(self, instance: int | None) -> str:
        if instance is None:
            return f", at about step {self._trajectories['steps'].max() + 1} of its instances"
        own = self._trajectories.reshape(-1, self._pool.spec.agents)[instance]
        steps, length = (own[name].max() + 1 for name in ("steps", "length"))
        return f", at its step {steps} (step {length} of the episode)"


@kernel
def _append_reports(arrays: Bundle, ids: Array, size: int) -> tuple[int, int, int]:
    """Append the final observations, then those that need an action, and link them to earlier rows.

    Returns the number of steps, endings and waiting rows. If any value is out of bounds, nothing
    is written and the steps are -1.
    """
    (
        status, rewards, current, final,
        current_invalid, final_invalid, limits,
        trajectories, waiting_ids,
        table, vectors, invalid_actions,
    ) = arrays.items  # fmt: skip
    steps = endings = waiting = 0
    for i in ids:
        stepped = trajectories[i]["head"] != NO_ROW and not status[i] & STEP_DROPPED
        if (
            (stepped and not abs(rewards[i]) < FLOAT32_MAX)
            or (status[i] & ENDED and not _within(final, i, limits))
            or (status[i] & READY and not _within(current, i, limits))
        ):
            return -1, 0, 0
        steps += stepped
        endings += stepped and (status[i] & ENDED) != 0
    final_row = size
    for i in ids:
        trajectory = trajectories[i]
        # After a crash the last row gets no successor, so the episode is cut and bootstrapped.
        head = NO_ROW if status[i] & STEP_DROPPED else trajectory["head"]
        if head != NO_ROW:
            table[head]["reward"] = rewards[i]
            trajectory["steps"] += 1
            trajectory["length"] += 1
            trajectory["reward"] += rewards[i]
            if status[i] & ENDED:
                table[head]["terminated"] = (status[i] & TERMINATED) != 0
                table[head]["truncated"] = (status[i] & TRUNCATED) != 0
                _write_row(table, final_row, i, head)
                _copy_row(vectors, final_row, final, i)
                _copy_row(invalid_actions, final_row, final_invalid, i)
                final_row += 1
                trajectory["last_length"], trajectory["last_reward"] = (
                    trajectory["length"],
                    trajectory["reward"],
                )
                head = NO_ROW
        if head == NO_ROW:
            trajectory["length"], trajectory["reward"] = 0, 0.0
            if status[i] & STEP_DROPPED:
                trajectory["steps"] = 0
        if status[i] & READY:
            row = size + endings + waiting
            _write_row(table, row, i, head)
            _copy_row(vectors, row, current, i)
            _copy_row(invalid_actions, row, current_invalid, i)
            head = row
            waiting_ids[waiting] = i
            waiting += 1
        trajectory["head"] = head
    return steps, endings, waiting


@helper
def _within(source: Array, trajectory: int, limits: Array) -> bool:
    inside = True
    for j in range(source.shape[1]):
        value = source[trajectory, j]
        is_integer_if_needed = (limits[2, j] == 0) | (value == np.floor(value))
        is_between = (limits[0, j] <= value) & (value <= limits[1, j])
        inside &= (is_between & is_integer_if_needed) | (value == limits[3, j])
    return inside


@helper
def _write_row(table: Array, row: int, trajectory: int, previous_row: int) -> None:
    new = table[row]
    new["trajectory"], new["successor"] = trajectory, NO_ROW
    new["reward"], new["weight"] = 0.0, 1.0
    new["terminated"], new["truncated"], new["start"] = False, False, previous_row == NO_ROW
    new["previous"] = row if previous_row == NO_ROW else previous_row
    if previous_row != NO_ROW:
        table[previous_row]["successor"] = row


@helper
def _copy_row(target: Array, row: int, source: Array, trajectory: int) -> None:
    for j in range(source.shape[1]):
        target[row, j] = source[trajectory, j]
