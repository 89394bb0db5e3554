"""Turn the steps of some streams into frames, on the thread that steps them."""

from __future__ import annotations

import time
from time import perf_counter
from typing import TYPE_CHECKING, Any, Callable, NamedTuple

import numpy as np

from outpace_worker.capture.clips import FRAMES_PER_BATCH, Take
from outpace_worker.capture.queue import EVERYTHING, Frame
from outpace_worker.capture.render import Renderer
from outpace_worker.envs.compat import info_numbers
from outpace_worker.envs.slots import ENDED, FRESH, READY, Observations

if TYPE_CHECKING:
    from outpace_worker.envs.serial import SerialRunner
    from outpace_worker.envs.vector import VectorRunner

_LARGEST_SIDE = 800  # Of a scene that is only to be looked at.


class PendingFrame(NamedTuple):
    step: int
    scene: np.ndarray[Any, Any] | None
    seconds: float


class CaptureHook:
    """Envs call `before` and `after` around a step, while they have an eye."""

    def __init__(
        self,
        envs: SerialRunner | VectorRunner,
        renderer: Renderer,
        when_ready: Callable[[], None],
    ) -> None:
        """`when_ready` is called when frames should not wait to be written."""
        self.takes: tuple[Take, ...] = ()  # Another thread replaces it.
        self.keeps_generators = False
        self._envs, self._renderer, self._when_ready = envs, renderer, when_ready
        self._agents = envs.spec.agents
        self._last_looks: dict[int, PendingFrame] = {}

    def before(self, ids: np.ndarray[Any, Any], rows: np.ndarray[Any, Any]) -> None:
        envs, acting = self._envs, ids.tolist()
        looks: dict[int, PendingFrame] = {}
        for take in self.takes:
            if take.trajectory not in acting:
                continue
            began, step = perf_counter(), envs.age(take.trajectory)
            if envs.is_ahead(take.trajectory):  # The env has moved on, so it was looked at earlier.
                look = envs.capture_ahead(take.trajectory)
                if look is None or not take.wants(look.step):
                    continue
                began, step = began - look.seconds, look.step
            elif take.wants(step):
                look = self._shared_look(take, looks)
            else:
                continue
            observation = _copied(envs.slots.current, take.trajectory)
            action = rows[acting.index(take.trajectory)].tolist()
            take.pending = Frame(step, time.time(), observation, look.scene, action)
            take.cost = perf_counter() - began

    def after(self, reported: np.ndarray[Any, Any]) -> None:
        envs, is_ready = self._envs, False
        looks, self._last_looks = self._last_looks, {}
        for take in self.takes:
            frame, trajectory = take.pending, take.trajectory
            if frame is None or trajectory not in reported:
                continue
            began, status, take.pending = perf_counter(), int(envs.slots.status[trajectory]), None
            ending, is_lossless = status & ENDED, take.purpose == EVERYTHING
            if status & FRESH or (
                envs.spec.is_multi_agent and not (ending or envs.age(trajectory))
            ):
                continue  # That life was lost, and this report is of another.
            info = info_numbers(envs.info_of(trajectory)) if is_lossless else None
            if ending and is_lossless:
                info = info_numbers(envs.slots.final_info[trajectory])
            reward = float(envs.slots.reward[trajectory])
            frames = [frame._replace(reward=reward, ending=ending, info=info)]
            if ending:
                is_gone = envs.resets_unseen and status & READY
                scene = None if is_gone else self._shared_look(take, looks).scene
                final = _copied(envs.slots.final, trajectory)
                frames.append(Frame(frame.step + 1, time.time(), final, scene, ending=ending))
            take.cost += perf_counter() - began
            take.add(frames)
            is_ready |= is_lossless or take.is_over or len(take.frames) >= FRAMES_PER_BATCH
        if is_ready:
            self._when_ready()

    def capture(self, trajectory: int) -> PendingFrame | None:
        """Before a tick whose step is to be reported later."""
        step = self._envs.age(trajectory)
        wanting = [
            take for take in self.takes if take.trajectory == trajectory and take.wants(step)
        ]
        return self._look(wanting[0]) if wanting else None

    def last_look(self, instance: int) -> None:
        """Between an ending and the reset."""
        for take in self.takes:
            if take.pending and take.trajectory // self._agents == instance:
                take.cost += self._shared_look(take, self._last_looks).seconds

    def _shared_look(self, take: Take, looks: dict[int, PendingFrame]) -> PendingFrame:
        """One picture serves all the takes and agents of a copy."""
        instance = take.trajectory // self._agents
        if instance not in looks:
            looks[instance] = self._look(take)
        return looks[instance]

    def _look(self, take: Take) -> PendingFrame:
        began = perf_counter()
        scene = self._renderer.picture(take.trajectory // self._agents, self.keeps_generators)
        if scene is not None and take.purpose != EVERYTHING:
            stride = -(-max(scene.shape) // _LARGEST_SIDE)
            scene = np.ascontiguousarray(scene[::stride, ::stride])
        return PendingFrame(self._envs.age(take.trajectory), scene, perf_counter() - began)


def _copied(observations: Observations, trajectory: int) -> list[np.ndarray[Any, Any]]:
    return [array[trajectory].copy() for array in observations.arrays]
