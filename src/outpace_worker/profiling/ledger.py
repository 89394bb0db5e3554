"""One thread's exact times and counts, kept in a mapped file so that no crash can lose them."""

from __future__ import annotations

import contextlib
import mmap
from collections import deque
from time import perf_counter, thread_time
from typing import Any

# Sections. One inside another is timed apart only if it comes later here: a reset within a step
# is a reset, but a step within a reset or within a wrapper's step is neither timed nor counted.
SCRIPT, STEP, RESET, RENDER = SECTIONS = range(4)

# The file is an array of doubles. Each of the first three fields has one for every section.
SECONDS, WAITED, CALLS = 0, 4, 8
SECTION, SINCE, CLOCK_ZERO, FIRST_STEP, STEPS, STEP_BYTES, TURNS, IN_ROTATION = range(12, 20)
FIELDS = 20

_SHORTEST_SPAN = 1e-3
_QUICK = 1e-4  # Calls quicker than this are taken to compute, since the CPU clock is dear to read.
_MOST_ENVS = 4096


class Ledger:
    def __init__(self, path: str, clock_zero: float) -> None:
        self.open(path, clock_zero)

    def open(self, path: str, clock_zero: float) -> None:
        """Start afresh, as after a fork. There is no file until there is a step."""
        self._path, self._clock_zero = path, clock_zero
        self.numbers: Any = [0.0] * FIELDS
        self.section, self.has_stepped = SCRIPT, False
        self.spans: deque[tuple[int, float, float]] = deque(maxlen=10_000)
        self.callers: set[Any] = set()  # Stacks that lead to a step.
        # For each place: a stack, its gradient steps, their bursts, and env steps at the last.
        self.gradients: dict[Any, tuple[Any, int, int, float]] = {}
        self.since = perf_counter()
        self._cpu_since: float | None = None
        self._times_cpu = [False, True, True, True]
        self._last_env = 0
        self._turns_at: dict[int, float] = {}

    def begin(self, now: float) -> None:
        """The first step starts now. All before it was start-up."""
        size, numbers = 8 * FIELDS, [0.0] * FIELDS
        with contextlib.suppress(OSError, ValueError), open(self._path, "w+b") as file:
            file.write(bytes(size))
            file.flush()
            numbers = memoryview(mmap.mmap(file.fileno(), size)).cast("d")  # type: ignore[assignment]
        numbers[SINCE], numbers[CLOCK_ZERO], numbers[FIRST_STEP] = now, self._clock_zero, now
        self.numbers, self.since, self._cpu_since, self.has_stepped = numbers, now, None, True
        self.spans.clear()

    def turn(self, section: int, now: float) -> None:
        """Leave the present section for another."""
        numbers, left, seconds = self.numbers, self.section, now - self.since
        numbers[left] += seconds
        if seconds > _SHORTEST_SPAN:
            self.spans.append((left, self.since - self._clock_zero, seconds))
        if self._cpu_since is not None:
            numbers[WAITED + left] += seconds - (thread_time() - self._cpu_since)
        self._cpu_since = thread_time() if self._times_cpu[section] else None
        numbers[SECTION] = self.section = section
        numbers[SINCE] = self.since = now

    def count(self, env: int, steps: int) -> float:
        """Return the number of calls so far. `env` is an id, which tells copies apart."""
        numbers = self.numbers
        numbers[STEPS] += steps
        calls: float = numbers[CALLS + STEP] + 1
        numbers[CALLS + STEP] = calls
        if env != self._last_env:
            self._last_env, turns_at = env, self._turns_at
            rotation = calls - turns_at.get(env, -_MOST_ENVS)
            if rotation <= len(turns_at):
                numbers[TURNS] += 1
                numbers[IN_ROTATION] += rotation
            elif len(turns_at) >= _MOST_ENVS:
                turns_at.clear()
            turns_at[env] = calls
        return calls

    def review(self) -> None:
        for section in (STEP, RESET, RENDER):
            seconds, calls = self.numbers[SECONDS + section], self.numbers[CALLS + section]
            self._times_cpu[section] = seconds >= _QUICK * calls
