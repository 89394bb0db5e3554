"""Envs with many agents, such as PettingZoo's. Each has a seat, a stream, while it lives."""

from __future__ import annotations

import math
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any, Callable, NamedTuple

import numpy as np

from .conventions import as_reward, info_numbers, takes_a_seed
from .copies import Copies
from .errors import EnvError, UsageError, blame
from .seeds import seed_globals
from .slots import ENDED, NOT_LAST, READY, TERMINATED, TRUNCATED
from .spaces import read_spec
from .spec import Spec


def is_scene(env: Any) -> bool:
    """Its spaces are methods, which take an agent."""
    return all(callable(getattr(env, f"{side}_space", None)) for side in ("observation", "action"))


def scene_spec(env: Any, image_size: tuple[int, int] | None, most: int | None) -> Spec:
    """The one that all its agents share."""
    if hasattr(env, "agent_iter"):
        has_a_form = getattr(env, "metadata", {}).get("is_parallelizable")
        raise UsageError(
            "The env is a PettingZoo AEC env, whose agents take turns. "
            + (
                "Give its parallel_env, or wrap it in pettingzoo.utils.aec_to_parallel."
                if has_a_form
                else "Outpace trains only agents that act together. For a game of turns, write a "
                "single env whose step also plays the opponent."
            )
        )
    agents = list(getattr(env, "possible_agents", ()))
    if not (agents or most):
        raise UsageError(
            "The env has no possible_agents, so it is not known how many agents it may hold at "
            "once. Say so with --set max_agents=N."
        )
    if not agents:
        env.reset()
        agents = list(env.agents)
    specs = [read_spec(env.observation_space(a), env.action_space(a), image_size) for a in agents]
    for agent, spec in zip(agents, specs):
        if specs[0].mismatch(spec) or specs[0].actions != spec.actions:
            raise UsageError(
                f"The agents {agents[0]!r} and {agent!r} have different spaces, so they cannot "
                "share a policy. Make them alike, as SuperSuit's pad_observations_v0 and "
                "pad_action_space_v0 do."
            )
    return replace(specs[0], is_scene=True, agents=most or len(agents))


class Turn(NamedTuple):
    """What one agent got from a step."""

    observation: Any
    reward: float
    ending: int
    info: Any


class Scene:
    """One env. Its `step` and `reset` give a turn for each agent that lives, or has just left."""

    def __init__(self, env: Any, repeat: int, tick_limit: int | None) -> None:
        self.env = env
        self.seeds_all = True
        self._repeat, self._tick_limit = repeat, tick_limit or math.inf
        self._ticks = 0

    def reset(self, seed: int | None = None) -> dict[Any, Turn]:
        self._ticks = 0
        if seed is not None and self.seeds_all:
            seed_globals(seed)
        is_seeded = seed is not None and takes_a_seed(self.env)
        result = self.env.reset(seed=seed) if is_seeded else self.env.reset()
        observations, infos = (result, {}) if isinstance(result, Mapping) else result
        if not self.env.agents:
            raise EnvError("it has no agents after a reset. Begin with at least one.")
        return {a: Turn(_of(a, observations), 0.0, 0, infos.get(a)) for a in self.env.agents}

    def step(self, actions: dict[Any, Any]) -> dict[Any, Turn]:
        """Actions are repeated only while the same agents are there to take them."""
        turns = self._tick(actions, {})
        for _ in range(self._repeat - 1):
            if turns.keys() != actions.keys() or any(turn.ending for turn in turns.values()):
                break
            turns = self._tick(actions, turns)
        return turns

    def _tick(self, actions: dict[Any, Any], earlier: dict[Any, Turn]) -> dict[Any, Turn]:
        result = self.env.step(deepcopy(actions) if self._repeat > 1 else dict(actions))
        if not (isinstance(result, tuple) and [isinstance(x, Mapping) for x in result] == [1] * 5):
            raise EnvError(
                "step() must return five dicts by agent: observations, rewards, terminations, "
                "truncations and infos."
            )
        observations, rewards, terminations, truncations, infos = result
        self._ticks += 1
        is_over, living, turns = self._ticks >= self._tick_limit, set(self.env.agents), {}
        for agent in dict.fromkeys([*actions, *self.env.agents]):
            ending = TERMINATED if terminations.get(agent) else 0
            if truncations.get(agent) or is_over or not (ending or agent in living):
                ending |= TRUNCATED
            if agent in actions:
                reward = as_reward(rewards.get(agent, 0.0))
                reward += earlier[agent].reward if earlier else 0.0
                seen = observations.get(agent) if ending else _of(agent, observations)
                turns[agent] = Turn(seen, reward, ending, infos.get(agent))
            elif not ending:
                turns[agent] = Turn(_of(agent, observations), 0.0, 0, infos.get(agent))
        return turns


class Scenes(Copies):
    """`begin` numbers copies. `step` takes streams, and needs all of a copy's that are READY."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._seats: list[dict[Any, int]] = [{} for _ in self.copies]  # Each agent's stream.
        self._lives_ended = [0] * len(self.copies)  # In an endless scene's round.
        self._ages = [0] * len(self.slots.status)

    def age(self, stream: int) -> int:
        return self._ages[stream]

    def streams_of(self, copy: int) -> slice:
        return slice(copy * self.spec.agents, (copy + 1) * self.spec.agents)

    def reset(self, seed: int) -> np.ndarray[Any, Any]:
        super().reset(seed)
        return np.flatnonzero(self.slots.status)

    def step(self, ids: np.ndarray[Any, Any], rows: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
        actions = dict(zip(ids.tolist(), self._decode(rows)))
        status, reported, eye = self.slots.status, [], self.eye
        if eye:
            eye.before(ids, rows)
        for copy in dict.fromkeys(stream // self.spec.agents for stream in actions):
            streams, seats = self.streams_of(copy), self._seats[copy]
            asked = {agent: actions[at] for agent, at in seats.items() if self._status[at] & READY}
            try:
                turns = self._steps[copy](asked)
                status[streams] = 0
                self._take(copy, turns)
            except Exception as error:
                blamed = blame(error, "step()", copy)
                raise blamed from blamed.__cause__
            ended = streams.start + np.flatnonzero(status[streams] & ENDED)
            if not self.spec.is_endless:
                status[ended if seats else ended[:-1]] |= NOT_LAST
            elif seats:
                self._count_lives(copy, len(ended))
            if not seats:
                endings = status[streams].copy()
                self._after_ending(copy)
                status[streams] |= endings
            reported += (streams.start + np.flatnonzero(status[streams])).tolist()
        if eye:
            eye.after(np.array(reported, np.int64))
        return np.array(reported, np.int64)

    def is_parked(self, copy: int) -> bool:
        return not self._seats[copy]

    def begin(self, stream: int, seed: int | None) -> None:
        copy, began = stream, perf_counter()
        self._seats[copy].clear()
        self.slots.status[self.streams_of(copy)] = 0
        try:
            self._take(copy, self._resets[copy](seed))
        except Exception as error:
            blamed = blame(error, "reset()", copy)
            raise blamed from blamed.__cause__
        self.reset_seconds += perf_counter() - began

    def _count_lives(self, copy: int, ended: int) -> None:
        """For recycling, an endless scene has played an episode when each agent has."""
        self._lives_ended[copy] += ended
        if self._lives_ended[copy] >= self.spec.usual_agents:
            self._lives_ended[copy] = 0
            if self._episodes_left[copy] <= 1:
                self.copies[copy].is_closing = True
            else:
                self._episodes_left[copy] -= 1
                self.endings += 1

    def _take(self, copy: int, turns: dict[Any, Turn]) -> None:
        """Those who were there come first, so a newcomer can have the seat of one who has left."""
        slots, seats, method = self.slots, self._seats[copy], self._mask_methods[copy]
        asked = method() if method and not all(turn.ending for turn in turns.values()) else {}
        if not isinstance(asked, Mapping):
            raise EnvError("action_masks() must return a dict, with a mask for each agent.")
        for agent, (observation, reward, ending, info) in turns.items():
            if agent in seats:
                self._reward[seats[agent]], self._infos[seats[agent]] = reward, info
                self._ages[seats[agent]] += 1
            else:
                seats[agent] = self._free_seat(copy)
                self._ages[seats[agent]] = 0
            stream = seats.pop(agent) if ending else seats[agent]
            self._status[stream] |= ending or READY
            if ending:
                slots.final_info[stream] = info_numbers(info)
            if observation is None:  # It left without a last one, so the one before must do.
                slots.keep_as_final(stream)
                continue
            writers: list[Callable[[Any], None]] = self._write_final if ending else self._write
            writers[stream](observation)
            if self._masks:
                mask = self._masks.find(observation, info, partial(asked.get, agent))
                target = slots.final if ending else slots.current
                self._masks.write(target, stream, mask, is_final=bool(ending))

    def _free_seat(self, copy: int) -> int:
        streams, taken = self.streams_of(copy), set(self._seats[copy].values())
        for stream in range(streams.start, streams.stop):
            if stream not in taken:
                return stream
        raise EnvError(
            f"it has more than {self.spec.agents} agents at once. List them all in "
            "possible_agents, or raise max_agents."
        )


def _of(agent: Any, observations: Mapping[Any, Any]) -> Any:
    if observations.get(agent) is None:
        raise EnvError(f"the agent {agent!r} has no observation. Return one for each of `agents`.")
    return observations[agent]
