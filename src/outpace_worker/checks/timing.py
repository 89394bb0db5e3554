"""Time an env's steps and resets, with random actions."""

from __future__ import annotations

import math
import sys
from time import perf_counter, process_time
from typing import Any, Callable

import numpy as np

from outpace_worker.envs.actions import random_rows
from outpace_worker.envs.masks import replace_invalid_actions
from outpace_worker.envs.runner import Runner
from outpace_worker.envs.slots import READY
from outpace_worker.errors import EnvError
from outpace_worker.ipc import protocol

_ACTION_ROWS = 64
_FAST_STEP = 100e-6
_FAST_GROUP = 8  # Fast steps are taken in groups, as in training, to share the cost of a call.
_WAITING_SHARE = 0.25
CPU_TICK = 1 / 64 if sys.platform == "win32" else 0.0  # The CPU clock moves only this often.
_MIN_TICKS = 10


def times_blocked() -> int | None:
    """Return this thread's voluntary context switches, or None if they are not counted."""
    try:
        import resource
    except ImportError:
        return None
    who = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)
    return resource.getrusage(who).ru_nvcsw or None


def _no_time() -> float:
    """In place of a CPU clock that is too coarse for one step."""
    return 0.0


class StepTimer:
    """Keeps the time of every step but the first, which may compile or load something."""

    def __init__(
        self, envs: Runner, episode_limit: float | None, heartbeat: Callable[[bytes], None]
    ) -> None:
        self._envs, self._limit, self._heartbeat = envs, episode_limit, heartbeat
        self._trajectories = len(envs.slots.status)
        self._usual_trajectories = self._trajectories - envs.spec.spare_slots
        self._rows = random_rows(
            envs.spec.actions, _ACTION_ROWS * max(self._trajectories, _FAST_GROUP), 0
        )
        self._ids = np.arange(self._trajectories, dtype=np.int64)
        self._steps = self._calls = self._blocked = 0
        self._step_times: list[float] = []  # The seconds per step of each call.
        self._reset_times: list[float] = []
        self._seconds = self._cpu_seconds = self._reset_waiting = self._last_heartbeat = 0.0
        self._timed_steps = 0
        self._whole_seconds = self._whole_cpu_seconds = 0.0  # With the time between steps.

    def run(self, seconds: float, min_steps: int, max_steps: float = math.inf) -> float:
        """Step for this long, and return the mean seconds of these steps."""
        try:
            if not self._reset_times:
                self._start()
            before, steps = (self._seconds, self._timed_steps), 0
            cpu_start, start = process_time(), perf_counter()
            least = _MIN_TICKS * CPU_TICK - self._whole_seconds
            while steps < min_steps or (
                perf_counter() - start < max(least, seconds if steps < max_steps else 0.0)
            ):
                steps += max(1, self._timed_step() // self._trajectories)
            self._whole_seconds += perf_counter() - start
            self._whole_cpu_seconds += process_time() - cpu_start
        except EnvError as error:
            group = len(self._ids) // self._trajectories
            error.when = error.when or (
                f", within its first {self._steps + group} steps"
                if group > 1
                else f", at its step {self._steps + 1}"
            )
            raise
        return (self._seconds - before[0]) / (self._timed_steps - before[1])

    def timings(self) -> dict[str, Any]:
        step, cpu = self._seconds / self._timed_steps, self._cpu_seconds / self._timed_steps
        if CPU_TICK:  # Which steps a tick falls into is chance, so only the whole time is known.
            cpu = min(step, (self._whole_cpu_seconds + CPU_TICK) / self._timed_steps)
        has_blocked = self._blocked >= _WAITING_SHARE * len(self._step_times)
        if times_blocked() is None:  # Other programs delay only a few of the steps.
            slow_step = float(np.quantile(self._step_times, 1 - _WAITING_SHARE))
            has_blocked = slow_step - cpu > _WAITING_SHARE * slow_step
        waits = has_blocked and step - cpu > _WAITING_SHARE * step
        later_resets = self._reset_times[1:] or self._reset_times
        agent_steps = self._steps * self._usual_trajectories
        return {
            # Unless the env itself waits, leave out the time lost to other processes.
            "step": step if waits else min(step, cpu or step),
            "step_cpu": cpu,
            "step_median": float(np.median(self._step_times)),
            "step_tail": float(np.quantile(self._step_times, 0.99)),
            "step_samples": self._step_times[:: 1 + len(self._step_times) // 500],
            "waits": waits,
            "has_masks": self._envs.has_masks,
            "reset": float(np.mean(later_resets)) / self._usual_trajectories,
            "reset_tail": max(self._reset_times),
            "reset_waiting": self._reset_waiting,
            "resets_seen": len(self._reset_times),
            "steps_seen": agent_steps,
            "episode_steps": self._episode_steps(agent_steps),
            "episode_limit": self._limit,
        }

    def _episode_steps(self, agent_steps: int) -> float | None:
        """Of the episodes that have ended."""
        if not self._endings:
            return None
        ready = np.flatnonzero(self._envs.slots.status & READY).tolist()
        return max(1.0, (agent_steps - sum(map(self._envs.age, ready))) / self._endings)

    @property
    def _endings(self) -> int:
        """The number of agent episodes that have ended."""
        return self._envs.episodes_ended * self._envs.spec.usual_agents

    def _start(self) -> None:
        self._heartbeat(protocol.FIRST_RESET)
        start, cpu_start = perf_counter(), process_time()
        try:
            self._envs.reset(0)
        except EnvError as error:
            error.when = ", at its first reset"
            raise
        self._reset_times.append(perf_counter() - start)
        self._reset_waiting = self._reset_times[0] - (process_time() - cpu_start)
        self._heartbeat(protocol.RUNNING)
        self._step()

    def _timed_step(self) -> int:
        envs, endings = self._envs, self._endings
        blocked, reset_seconds = times_blocked(), envs.reset_seconds
        cpu_clock = _no_time if CPU_TICK else process_time
        cpu_start, start = cpu_clock(), perf_counter()
        count = self._step()
        now = perf_counter()
        cpu, reset_seconds = cpu_clock() - cpu_start, envs.reset_seconds - reset_seconds
        seconds = now - start - reset_seconds
        if reset_seconds:  # The reset's CPU time is not measured separately, so estimate it.
            per_agent = reset_seconds / max(1, self._endings - endings)
            self._reset_times.append(per_agent * self._usual_trajectories)
            cpu *= seconds / (now - start)
        if blocked is not None:
            self._blocked += (times_blocked() or 0) > blocked
        self._step_times.append(seconds / count)
        self._seconds += seconds
        self._cpu_seconds += cpu
        self._timed_steps += count
        can_group = envs.accepts_repeated_ids and self._trajectories == 1 and not envs.has_masks
        if can_group and len(self._step_times) >= _FAST_GROUP:
            is_fast = self._seconds < _FAST_STEP * self._timed_steps
            self._ids = np.zeros(_FAST_GROUP if is_fast else 1, np.int64)
        if now - self._last_heartbeat > protocol.HEARTBEAT_SECONDS:
            self._last_heartbeat = now
            self._heartbeat(protocol.RUNNING)
        return count

    def _step(self) -> int:
        """Take a step, or a group of steps, and return the number of decisions."""
        envs, count = self._envs, len(self._ids)
        first, all_act = self._calls % _ACTION_ROWS * count, not envs.spec.spare_slots
        decisions = count if all_act else int(np.count_nonzero(envs.slots.status & READY))
        envs.step(
            self._ids, replace_invalid_actions(envs, self._ids, self._rows[first : first + count])
        )
        self._calls += 1
        self._steps += count // self._trajectories
        return decisions
