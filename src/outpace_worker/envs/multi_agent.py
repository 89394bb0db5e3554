"""Step scenes, and give each agent a seat, a stream, while it lives."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from outpace_worker.envs.compat import info_numbers
from outpace_worker.envs.masks import ask
from outpace_worker.envs.pettingzoo import AgentStep
from outpace_worker.envs.serial import SerialRunner
from outpace_worker.envs.slots import ENDED, NOT_LAST, READY, TERMINATED
from outpace_worker.errors import EnvError, blame, unreadable


class MultiAgentRunner(SerialRunner):
    """`begin` numbers copies. `step` takes streams, and needs all of a copy's that are READY."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._seats: list[dict[Any, int]] = [{} for _ in self.instances]  # Each agent's stream.
        self._lives_ended = [0] * len(self.instances)  # In an endless scene's round.
        self._ages = [0] * len(self.slots.status)

    def age(self, trajectory: int) -> int:
        return self._ages[trajectory]

    def trajectories_of(self, instance: int) -> slice:
        return slice(instance * self.spec.agents, (instance + 1) * self.spec.agents)

    def reset(self, seed: int) -> np.ndarray[Any, Any]:
        super().reset(seed)
        return np.flatnonzero(self.slots.status)

    def step(self, ids: np.ndarray[Any, Any], rows: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
        actions = dict(zip(ids.tolist(), self._decode(rows)))
        status, reported, capture_hook = self.slots.status, [], self.capture_hook
        if capture_hook:
            capture_hook.before(ids, rows)
        for instance in dict.fromkeys(trajectory // self.spec.agents for trajectory in actions):
            trajectories, seats = self.trajectories_of(instance), self._seats[instance]
            asked = {agent: actions[at] for agent, at in seats.items() if self._status[at] & READY}
            try:
                turns = self._steps[instance](asked)
            except Exception as error:
                blamed = blame(error, "step()", instance)
                raise blamed from blamed.__cause__
            status[trajectories] = 0
            self._read(instance, turns, "step()")
            ended = trajectories.start + np.flatnonzero(status[trajectories] & ENDED)
            if not self.spec.is_endless:
                status[ended if seats else ended[:-1]] |= NOT_LAST
            elif seats:
                self._count_lives(instance, len(ended))
            if not seats:
                endings = status[trajectories].copy()
                self._after_ending(instance)
                status[trajectories] |= endings
            reported += (trajectories.start + np.flatnonzero(status[trajectories])).tolist()
        if capture_hook:
            capture_hook.after(np.array(reported, np.int64))
        return np.array(reported, np.int64)

    def is_parked(self, instance: int) -> bool:
        return not self._seats[instance]

    def begin(self, trajectory: int, seed: int | None) -> None:
        instance, began = trajectory, perf_counter()
        self._seats[instance].clear()
        self.slots.status[self.trajectories_of(instance)] = 0
        try:
            turns = self._resets[instance](seed)
        except Exception as error:
            blamed = blame(error, "reset()", instance)
            raise blamed from blamed.__cause__
        self._read(instance, turns, "reset()")
        self.reset_seconds += perf_counter() - began

    def _count_lives(self, instance: int, ended: int) -> None:
        """For recycling, an endless scene has played an episode when each agent has."""
        self._lives_ended[instance] += ended
        if self._lives_ended[instance] >= self.spec.usual_agents:
            self._lives_ended[instance] = 0
            if self._episodes_left[instance] <= 1:
                self.instances[instance].is_closing = True
            else:
                self._episodes_left[instance] -= 1
                self.endings += 1

    def _read(self, instance: int, turns: dict[Any, AgentStep], doing: str) -> None:
        try:
            self._take(instance, turns)
        except Exception as error:
            problem = unreadable(error, doing, instance)
            raise problem from problem.__cause__

    def _take(self, instance: int, turns: dict[Any, AgentStep]) -> None:
        """Those who were there come first, so a newcomer can have the seat of one who has left."""
        slots, seats, method = self.slots, self._seats[instance], self._mask_methods[instance]
        asked = ask(method) if method and not all(turn.ending for turn in turns.values()) else {}
        if not isinstance(asked, Mapping):
            raise EnvError("action_masks() must return a dict, with a mask for each agent.")
        for agent, (observation, reward, ending, info) in turns.items():
            if agent in seats:
                self._reward[seats[agent]], self._infos[seats[agent]] = reward, info
                self._ages[seats[agent]] += 1
            else:
                seats[agent] = self._free_seat(instance)
                self._ages[seats[agent]] = 0
            trajectory = seats.pop(agent) if ending else seats[agent]
            self._status[trajectory] |= ending or READY
            if ending:
                slots.final_info[trajectory] = info_numbers(info)
            if observation is None:  # It left without a last one, so the one before must do.
                slots.keep_as_final(trajectory)
                continue
            if not ending:
                self._write[trajectory](observation)
            elif not self._write_final[trajectory](observation, ending & TERMINATED):
                continue
            if self._masks:
                mask = self._masks.find(observation, info, partial(asked.get, agent))
                target = slots.final if ending else slots.current
                self._masks.write(target, trajectory, mask, is_final=bool(ending))

    def _free_seat(self, instance: int) -> int:
        trajectories, taken = self.trajectories_of(instance), set(self._seats[instance].values())
        for trajectory in range(trajectories.start, trajectories.stop):
            if trajectory not in taken:
                return trajectory
        raise EnvError(
            f"it has more than {self.spec.agents} agents at once. List them all in "
            "possible_agents, or raise max_agents."
        )
