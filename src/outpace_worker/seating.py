"""Step scenes, and give each agent a seat, a stream, while it lives."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from .conventions import info_numbers
from .copies import Copies
from .errors import EnvError, blame, unreadable
from .masks import ask
from .scenes import Turn
from .slots import ENDED, NOT_LAST, READY, TERMINATED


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
            except Exception as error:
                blamed = blame(error, "step()", copy)
                raise blamed from blamed.__cause__
            status[streams] = 0
            self._read(copy, turns, "step()")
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
            turns = self._resets[copy](seed)
        except Exception as error:
            blamed = blame(error, "reset()", copy)
            raise blamed from blamed.__cause__
        self._read(copy, turns, "reset()")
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

    def _read(self, copy: int, turns: dict[Any, Turn], doing: str) -> None:
        try:
            self._take(copy, turns)
        except Exception as error:
            problem = unreadable(error, doing, copy)
            raise problem from problem.__cause__

    def _take(self, copy: int, turns: dict[Any, Turn]) -> None:
        """Those who were there come first, so a newcomer can have the seat of one who has left."""
        slots, seats, method = self.slots, self._seats[copy], self._mask_methods[copy]
        asked = ask(method) if method and not all(turn.ending for turn in turns.values()) else {}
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
            if not ending:
                self._write[stream](observation)
            elif not self._write_final[stream](observation, ending & TERMINATED):
                continue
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
