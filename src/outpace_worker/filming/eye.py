"""Turn the steps of some streams into frames, on the thread that steps them."""

from __future__ import annotations

import time
from time import perf_counter
from typing import TYPE_CHECKING, Any, Callable, NamedTuple

import numpy as np

from ..conventions import info_numbers
from ..slots import ENDED, FRESH, READY, Observations
from .scenery import Scenery
from .spool import EVERYTHING, Frame
from .takes import FRAMES_IN_A_REEL, Take

if TYPE_CHECKING:
    from ..copies import Copies
    from ..vector import VectorCopies

_LARGEST_SIDE = 800  # Of a scene that is only to be looked at.


class Glimpse(NamedTuple):
    step: int
    scene: np.ndarray[Any, Any] | None
    seconds: float


class Eye:
    """Envs call `before` and `after` around a step, while they have an eye."""

    def __init__(
        self,
        envs: Copies | VectorCopies,
        scenery: Scenery,
        when_ready: Callable[[], None],
    ) -> None:
        """`when_ready` is called when frames should not wait to be written."""
        self.takes: tuple[Take, ...] = ()  # Another thread replaces it.
        self.keeps_generators = False
        self._envs, self._scenery, self._when_ready = envs, scenery, when_ready
        self._agents = envs.spec.agents
        self._last_looks: dict[int, Glimpse] = {}

    def before(self, ids: np.ndarray[Any, Any], rows: np.ndarray[Any, Any]) -> None:
        envs, acting = self._envs, ids.tolist()
        looks: dict[int, Glimpse] = {}
        for take in self.takes:
            if take.stream not in acting:
                continue
            began, step = perf_counter(), envs.age(take.stream)
            if envs.is_ahead(take.stream):  # The env has moved on, so it was looked at earlier.
                look = envs.glimpse_ahead(take.stream)
                if look is None or not take.wants(look.step):
                    continue
                began, step = began - look.seconds, look.step
            elif take.wants(step):
                look = self._shared_look(take, looks)
            else:
                continue
            observation = _copied(envs.slots.current, take.stream)
            action = rows[acting.index(take.stream)].tolist()
            take.pending = Frame(step, time.time(), observation, look.scene, action)
            take.cost = perf_counter() - began

    def after(self, reported: np.ndarray[Any, Any]) -> None:
        envs, is_ready = self._envs, False
        looks, self._last_looks = self._last_looks, {}
        for take in self.takes:
            frame, stream = take.pending, take.stream
            if frame is None or stream not in reported:
                continue
            began, status, take.pending = perf_counter(), int(envs.slots.status[stream]), None
            ending, is_lossless = status & ENDED, take.purpose == EVERYTHING
            if status & FRESH or (envs.spec.is_scene and not (ending or envs.age(stream))):
                continue  # That life was lost, and this report is of another.
            info = info_numbers(envs.info_of(stream)) if is_lossless else None
            if ending and is_lossless:
                info = info_numbers(envs.slots.final_info[stream])
            reward = float(envs.slots.reward[stream])
            frames = [frame._replace(reward=reward, ending=ending, info=info)]
            if ending:
                is_gone = envs.resets_unseen and status & READY
                scene = None if is_gone else self._shared_look(take, looks).scene
                final = _copied(envs.slots.final, stream)
                frames.append(Frame(frame.step + 1, time.time(), final, scene, ending=ending))
            take.cost += perf_counter() - began
            take.add(frames)
            is_ready |= is_lossless or take.is_over or len(take.frames) >= FRAMES_IN_A_REEL
        if is_ready:
            self._when_ready()

    def glimpse(self, stream: int) -> Glimpse | None:
        """Before a tick whose step is to be reported later."""
        step = self._envs.age(stream)
        wanting = [take for take in self.takes if take.stream == stream and take.wants(step)]
        return self._look(wanting[0]) if wanting else None

    def last_look(self, copy: int) -> None:
        """Between an ending and the reset."""
        for take in self.takes:
            if take.pending and take.stream // self._agents == copy:
                take.cost += self._shared_look(take, self._last_looks).seconds

    def _shared_look(self, take: Take, looks: dict[int, Glimpse]) -> Glimpse:
        """One picture serves all the takes and agents of a copy."""
        copy = take.stream // self._agents
        if copy not in looks:
            looks[copy] = self._look(take)
        return looks[copy]

    def _look(self, take: Take) -> Glimpse:
        began = perf_counter()
        scene = self._scenery.picture(take.stream // self._agents, self.keeps_generators)
        if scene is not None and take.purpose != EVERYTHING:
            stride = -(-max(scene.shape) // _LARGEST_SIDE)
            scene = np.ascontiguousarray(scene[::stride, ::stride])
        return Glimpse(self._envs.age(take.stream), scene, perf_counter() - began)


def _copied(observations: Observations, stream: int) -> list[np.ndarray[Any, Any]]:
    return [array[stream].copy() for array in observations.arrays]
