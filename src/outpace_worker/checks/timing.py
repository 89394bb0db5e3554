"""Play an env at random, against the clock."""

from __future__ import annotations

import math
from time import perf_counter, process_time
from typing import Any, Callable

import numpy as np

from outpace_worker.envs.actions import random_rows
from outpace_worker.envs.masks import permitted
from outpace_worker.envs.serial import SerialRunner
from outpace_worker.envs.slots import ENDED, READY
from outpace_worker.envs.vector import VectorRunner
from outpace_worker.errors import EnvError
from outpace_worker.ipc import protocol

_ACTIONS = 64
_QUICK_STEP = 100e-6
_QUICK_GROUP = 8  # Quick steps are taken in groups, as training would, to share a call's cost.
_WAITING_SHARE = 0.25


def times_blocked() -> int | None:
    """How often this thread has given up its core. To be pushed off one does not count."""
    try:
        import resource
    except ImportError:
        return None
    who = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)
    return resource.getrusage(who).ru_nvcsw or None  # Some sandboxes never count.


class Player:
    """It keeps every timing but the first step's, which may compile or load something."""

    def __init__(
        self,
        envs: SerialRunner | VectorRunner,
        episode_limit: float | None,
        show_life: Callable[[bytes], None],
    ) -> None:
        self._envs, self._limit, self._show_life = envs, episode_limit, show_life
        self._trajectories = len(envs.slots.status)
        self._usual_trajectories = self._trajectories - envs.spec.spare_seats
        self._rows = random_rows(
            envs.spec.actions, _ACTIONS * max(self._trajectories, _QUICK_GROUP), 0
        )
        self._ids = np.arange(self._trajectories, dtype=np.int64)
        self._steps = self._calls = self._blocked = 0
        self._each: list[float] = []  # A step's seconds, for each call.
        self._resets: list[float] = []
        self._seconds = self._cpu_seconds = self._reset_waiting = self._shown_at = 0.0
        self._timed_steps = self._endings = 0

    def play(self, seconds: float, least_steps: int, most_steps: float = math.inf) -> float:
        """Go on for so long, and return the mean seconds of these steps."""
        try:
            if not self._resets:
                self._start()
            before, deadline = (self._seconds, self._timed_steps), perf_counter() + seconds
            steps = 0
            while steps < least_steps or (steps < most_steps and perf_counter() < deadline):
                steps += max(1, self._timed_step() // self._trajectories)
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
        has_blocked = self._blocked >= _WAITING_SHARE * len(self._each) or times_blocked() is None
        waits = has_blocked and step - cpu > _WAITING_SHARE * step
        later_resets = self._resets[1:] or self._resets
        seen = self._steps * self._usual_trajectories
        return {
            # Time lost to other processes is no property of the env.
            "step": step if waits else min(step, cpu or step),
            "step_cpu": cpu,
            "step_median": float(np.median(self._each)),
            "step_tail": float(np.quantile(self._each, 0.99)),
            "step_samples": self._each[:: 1 + len(self._each) // 500],
            "waits": waits,
            "has_masks": self._envs.has_masks,
            "reset": float(np.mean(later_resets)) / self._usual_trajectories,
            "reset_tail": max(self._resets),
            "reset_waiting": self._reset_waiting,
            "resets_seen": len(self._resets),
            "steps_seen": seen,
            "episode_steps": seen / self._endings if self._endings else None,
            "episode_limit": self._limit,
        }

    def _start(self) -> None:
        self._show_life(protocol.FIRST_RESET)
        began, cpu_began = perf_counter(), process_time()
        try:
            self._envs.reset(0)
        except EnvError as error:
            error.when = ", at its first reset"
            raise
        self._resets.append(perf_counter() - began)
        self._reset_waiting = self._resets[0] - (process_time() - cpu_began)
        self._show_life(protocol.RUNNING)
        self._step()

    def _timed_step(self) -> int:
        envs, endings = self._envs, self._endings
        blocked, resetting = times_blocked(), envs.reset_seconds
        cpu_began, began = process_time(), perf_counter()
        count = self._step()
        now = perf_counter()
        cpu, resetting = process_time() - cpu_began, envs.reset_seconds - resetting
        seconds = now - began - resetting
        if resetting:  # Its share of the CPU's time is not known apart.
            self._resets += [resetting / max(1, self._endings - endings) * self._usual_trajectories]
            cpu *= seconds / (now - began)
        if blocked is not None:
            self._blocked += (times_blocked() or 0) > blocked
        self._each.append(seconds / count)
        self._seconds += seconds
        self._cpu_seconds += cpu
        self._timed_steps += count
        if (
            type(envs) is SerialRunner
            and self._trajectories == 1
            and not envs.has_masks
            and len(self._each) >= _QUICK_GROUP
        ):
            is_quick = self._seconds < _QUICK_STEP * self._timed_steps
            self._ids = np.zeros(_QUICK_GROUP if is_quick else 1, np.int64)
        if now - self._shown_at > protocol.SILENT_SECONDS:
            self._shown_at = now
            self._show_life(protocol.RUNNING)
        return count

    def _step(self) -> int:
        """Returns the number of decisions that it took."""
        envs, count = self._envs, len(self._ids)
        first, is_endless = self._calls % _ACTIONS * count, envs.spec.is_endless
        decisions = int(np.count_nonzero(envs.slots.status & READY)) if is_endless else count
        envs.step(self._ids, permitted(envs, self._ids, self._rows[first : first + count]))
        self._calls += 1
        self._steps += count // self._trajectories
        if isinstance(envs, SerialRunner):
            self._endings = envs.endings * envs.spec.usual_agents
        else:
            self._endings += int(np.count_nonzero(envs.slots.status & ENDED))
        return decisions
