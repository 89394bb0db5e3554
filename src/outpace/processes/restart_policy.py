"""When to restart envs that have failed, and when to give up. Every plan uses this one policy."""

from __future__ import annotations

import math
from collections.abc import Callable
from time import monotonic

from outpace.processes.faults import came_from_outside
from outpace_worker.errors import Fault

# These steps are counted for each env instance.
_IMMEDIATE_STEPS = 10  # A fault within so many steps is an immediate one.
_STEPS_AFTER_EPISODE_END = 2  # A vector env resets in the step after an episode ends.
_LONG_STEPS, _LONG_SECONDS = 30_000, 600.0  # For an env whose episodes never end.

_MAX_FAULTS_IN_A_ROW = 5
_MAX_FAULTS_AFTER_WORKING = 12  # Chance alone may cut several episodes in a row short.
_KILLS_PER_FAULT = 2  # A kill comes from outside, so it says less about the env.
_FIRST_DELAY = 0.25  # Long enough for a signal to the whole job to reach the trainer too.
_MAX_DELAY = 4.0


def backoff(faults_in_a_row: int) -> float:
    return float(min(_FIRST_DELAY * 2 ** (faults_in_a_row - 1), _MAX_DELAY))


class RestartPolicy:
    """For env instances that are restarted together. `steps` counts from their last start."""

    def __init__(self, clock: Callable[[], float] = monotonic) -> None:
        self._clock = clock
        self._started_at = clock()
        self._first_episode_end = math.inf
        self._immediate_faults = 0
        self._first_episode_faults = 0
        self._has_ever_worked = False

    def note_episode_end(self, steps: int) -> None:
        self._first_episode_end = min(self._first_episode_end, steps)

    def has_worked(self, steps: int, instances: int) -> bool:
        """Whether the envs have got past the end of an episode, or run for long without one."""
        past_an_episode = self._first_episode_end + _STEPS_AFTER_EPISODE_END * instances
        has_enough_steps = steps >= min(past_an_episode, _LONG_STEPS * instances)
        return has_enough_steps or self._clock() - self._started_at > _LONG_SECONDS

    def add_fault(self, steps: int, instances: int) -> float:
        """Count a fault, and return the seconds to wait before the restart."""
        has_worked = self.has_worked(steps, instances)
        is_immediate = steps < _IMMEDIATE_STEPS * instances
        self._immediate_faults = self._immediate_faults + 1 if is_immediate else 1
        self._first_episode_faults = 0 if has_worked else self._first_episode_faults + 1
        self._has_ever_worked |= has_worked
        self._first_episode_end, self._started_at = math.inf, self._clock()
        return backoff(self._immediate_faults)

    def reason_to_give_up(self, fault: Fault) -> str:
        """Return an empty string if another restart may help."""
        factor = _KILLS_PER_FAULT if came_from_outside(fault) else 1
        if self._immediate_faults >= _MAX_FAULTS_IN_A_ROW * factor:
            return f"It failed at once {self._immediate_faults} times in a row, so the run stops."
        limit = _MAX_FAULTS_AFTER_WORKING if self._has_ever_worked else _MAX_FAULTS_IN_A_ROW
        if self._first_episode_faults >= limit * factor:
            return (
                f"It failed {self._first_episode_faults} times in a row without getting past the "
                "end of an episode, so the run stops."
            )
        return ""
