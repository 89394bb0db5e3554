"""Turn the steps of some trajectories into frames, on the thread that steps them."""

from __future__ import annotations

import math
import time
from time import perf_counter
from typing import TYPE_CHECKING, Any, Callable, NamedTuple

import numpy as np

from outpace_worker.capture.clips import FRAMES_PER_BATCH, Clip
from outpace_worker.capture.queue import EVERY_STEP, Frame
from outpace_worker.capture.render import Renderer
from outpace_worker.envs.compat import info_numbers
from outpace_worker.envs.info_means import SUFFIX
from outpace_worker.envs.slots import ENDED, READY, STEP_DROPPED, Observations

if TYPE_CHECKING:
    from outpace_worker.envs.serial import SerialRunner
    from outpace_worker.envs.vector import VectorRunner

_CATCH_UP_SECONDS = 0.1  # Steps in real time that are later than this stay late.
_MAX_SIDE = 800  # Pixels. Larger rendered frames are shrunk, except in an evaluation.


class PendingFrame(NamedTuple):
    """The result of one `render()` call, before it becomes part of a frame."""

    step: int
    rendered: np.ndarray[Any, Any] | None
    seconds: float


class CaptureHook:
    """While an env runner has this hook, it calls `before` and `after` around each step."""

    def __init__(
        self,
        envs: SerialRunner | VectorRunner,
        renderer: Renderer,
        flush: Callable[[], None],
    ) -> None:
        """`flush` is called when the clips hold frames that should be written now."""
        self.clips: tuple[Clip, ...] = ()  # The capture thread replaces the whole tuple.
        self.preserve_rng = False
        self.step_seconds = 0.0  # The least time from one step to the next.
        self._step_due = 0.0
        self._envs, self._renderer, self._flush = envs, renderer, flush
        self._agents = envs.spec.agents
        self._final_renders: dict[int, PendingFrame] = {}  # By env instance.

    def before(self, ids: np.ndarray[Any, Any], actions: np.ndarray[Any, Any]) -> None:
        """Start a frame for each clip whose trajectory is about to step."""
        envs, acting = self._envs, ids.tolist()
        if self.step_seconds:
            now = perf_counter()
            self._step_due = max(self._step_due + self.step_seconds, now - _CATCH_UP_SECONDS)
            time.sleep(max(0.0, self._step_due - now))
        renders: dict[int, PendingFrame] = {}
        for clip in self.clips:
            trajectory = clip.trajectory
            if trajectory not in acting:
                continue
            start, step = perf_counter(), envs.age(trajectory)
            if envs.is_ahead(trajectory):  # The env has moved on, so it was rendered earlier.
                render = envs.capture_ahead(trajectory)
                if render is None or not clip.wants(render.step):
                    continue
                start, step = start - render.seconds, render.step
            elif clip.wants(step):
                render = self._render_once(clip, renders)
            else:
                continue
            obs = _copy_obs(envs.slots.current, trajectory)
            action = actions[acting.index(trajectory)].tolist()
            clip.pending = Frame(step, 0.0, obs, render.rendered, action)
            clip.pending_seconds = perf_counter() - start

    def after(self, reported: np.ndarray[Any, Any]) -> None:
        """Complete the pending frame of each trajectory whose step has a result."""
        should_flush = False
        renders, self._final_renders = self._final_renders, {}
        for clip in self.clips:
            frame = clip.pending
            if frame is None or clip.trajectory not in reported:
                continue
            start, clip.pending = perf_counter(), None
            if self._has_lost_episode(clip.trajectory):
                continue
            frames = self._complete(clip, frame, renders)
            clip.pending_seconds += perf_counter() - start
            clip.add_step(frames)
            if clip.purpose == EVERY_STEP or clip.is_over or len(clip.frames) >= FRAMES_PER_BATCH:
                should_flush = True
        if should_flush:
            self._flush()

    def render_ahead(self, trajectory: int) -> PendingFrame | None:
        """Render before a step that the runner takes early, and will report later."""
        step = self._envs.age(trajectory)
        clips = [clip for clip in self.clips if clip.trajectory == trajectory and clip.wants(step)]
        return self._render(clips[0]) if clips else None

    def render_final_state(self, instance: int) -> None:
        """Render an episode's final state, before the env instance is reset."""
        for clip in self.clips:
            if clip.pending and clip.trajectory // self._agents == instance:
                clip.pending_seconds += self._render_once(clip, self._final_renders).seconds

    def _has_lost_episode(self, trajectory: int) -> bool:
        """Return whether the step's result belongs to a newer episode than its action did."""
        envs = self._envs
        status = int(envs.slots.status[trajectory])
        is_new_agent = envs.spec.is_multi_agent and not (status & ENDED or envs.age(trajectory))
        return bool(status & STEP_DROPPED) or is_new_agent

    def _complete(self, clip: Clip, frame: Frame, renders: dict[int, PendingFrame]) -> list[Frame]:
        """Return `frame` with its result, and then the final frame if the episode has ended."""
        envs, trajectory = self._envs, clip.trajectory
        status = int(envs.slots.status[trajectory])
        end_flags, reward, info = status & ENDED, float(envs.slots.reward[trajectory]), None
        if clip.purpose == EVERY_STEP:
            info = info_numbers(
                envs.slots.final_info[trajectory] if end_flags else envs.info_of(trajectory)
            )
            info = {key: value for key, value in info.items() if not key.endswith(SUFFIX)}
        frame = frame._replace(time=time.time(), reward=reward, end_flags=end_flags, info=info)
        if not end_flags:
            return [frame]
        has_reset_itself = envs.resets_before_render and status & READY
        rendered = None if has_reset_itself else self._render_once(clip, renders).rendered
        final_obs = _copy_obs(envs.slots.final, trajectory)
        return [frame, Frame(frame.step + 1, frame.time, final_obs, rendered, end_flags=end_flags)]

    def _render_once(self, clip: Clip, renders: dict[int, PendingFrame]) -> PendingFrame:
        """Share one `render()` call among all the clips and agents of an env instance."""
        instance = clip.trajectory // self._agents
        if instance not in renders:
            renders[instance] = self._render(clip)
        return renders[instance]

    def _render(self, clip: Clip) -> PendingFrame:
        start = perf_counter()
        rendered = self._renderer.render(clip.trajectory // self._agents, self.preserve_rng)
        if rendered is not None and clip.purpose != EVERY_STEP:
            stride = math.ceil(max(rendered.shape) / _MAX_SIDE)
            rendered = np.ascontiguousarray(rendered[::stride, ::stride])
        return PendingFrame(self._envs.age(clip.trajectory), rendered, perf_counter() - start)


def _copy_obs(observations: Observations, trajectory: int) -> list[np.ndarray[Any, Any]]:
    return [array[trajectory].copy() for array in observations.arrays]
