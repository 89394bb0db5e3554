"""One thread's exact times and counts, kept in a mapped file so that no crash can lose them."""

from __future__ import annotations

import contextlib
import mmap
from collections import deque
from time import perf_counter, thread_time
from typing import Any, Callable

# Sections. One inside another is timed apart only if it comes later here: a reset within a step
# is a reset, but a step within a reset or within a wrapper's step is neither timed nor counted.
SCRIPT, STEP, RESET, RENDER = SECTIONS = range(4)

# The file is an array of doubles. Each of the first three fields has one for every section,
# though the script's is not kept up: its time is what the others leave.
SECONDS, WAITED, CALLS = 0, 4, 8
SECTION, SINCE, CLOCK_ZERO, FIRST_STEP, STEPS, STEP_BYTES, TURNS, IN_ROTATION = range(12, 20)
FIELDS = 20

_SHORTEST_SPAN = 1e-3
_QUICK = 3e-4  # Calls quicker than this are taken to compute, since the CPU clock is dear to read.
_MOST_ENVS, _FIRST_REVIEW = 4096, 200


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
        self._cpu_since = 0.0  # If this stay's CPU time is taken.
        self._calls = 0
        self._times_cpu = [False, True, True, True]
        self.quick_kind: type | None = None
        self._last_env = 0
        self._turns_at: dict[int, int] = {}

    def begin(self, now: float) -> None:
        """The first step starts now. All before it was start-up."""
        size, numbers = 8 * FIELDS, [0.0] * FIELDS
        with contextlib.suppress(OSError, ValueError), open(self._path, "w+b") as file:
            file.write(bytes(size))
            file.flush()
            numbers = memoryview(mmap.mmap(file.fileno(), size)).cast("d")  # type: ignore[assignment]
        numbers[SINCE], numbers[CLOCK_ZERO], numbers[FIRST_STEP] = now, self._clock_zero, now
        self.numbers, self.since, self._cpu_since, self.has_stepped = numbers, now, 0.0, True
        self.spans.clear()

    def time(self, section: int, method: Callable[..., Any], args: Any, keywords: Any) -> Any:
        """Make a call in a section. The time is taken from the section around it."""
        outer, now = self.section, perf_counter()
        if outer or now - self.since > _SHORTEST_SPAN:
            self.close(outer, self.since, now)
        try:
            self._cpu_since = thread_time() if self._times_cpu[section] else 0.0
            self.numbers[SECTION] = self.section = section
            self.numbers[SINCE] = self.since = now
            return method(*args, **keywords)
        finally:
            self.close(section, self.since, perf_counter())
            self.numbers[SECTION] = self.section = outer
            if outer:
                self._cpu_since = thread_time() if self._times_cpu[outer] else 0.0

    def time_quick_step(self, method: Callable[[Any, Any], Any], env: Any, action: Any) -> Any:
        """`time` and `count` in one, for an env so quick that their own cost would show."""
        numbers, began = self.numbers, perf_counter()
        if began - self.since > _SHORTEST_SPAN:
            self.close(SCRIPT, self.since, began)
        try:
            numbers[SECTION] = self.section = STEP
            self.since = began
            result = method(env, action)
        finally:
            numbers[SECTION] = self.section = SCRIPT
            began, now = self.since, perf_counter()
            if now - began > _SHORTEST_SPAN:
                self.close(STEP, began, now)
            else:
                numbers[STEP] += now - began
                numbers[SINCE] = self.since = now
        if id(env) != self._last_env:
            self._note_turn(id(env), self._calls + 1)
        numbers[STEPS] += 1.0
        numbers[CALLS + STEP] = self._calls = self._calls + 1
        return result

    def close(self, section: int, began: float, now: float) -> None:
        """End a stay in a section."""
        numbers, seconds = self.numbers, now - began
        numbers[section] += seconds
        numbers[SINCE] = self.since = now
        if seconds > _SHORTEST_SPAN:
            self.spans.append((section, began - self._clock_zero, seconds))
        if self._cpu_since:
            numbers[WAITED + section] += seconds - (thread_time() - self._cpu_since)
            self._cpu_since = 0.0

    def count(self, env: int, steps: int) -> int:
        """Return the number of calls so far. `env` is an id, which tells copies apart."""
        numbers = self.numbers
        numbers[STEPS] += steps
        numbers[CALLS + STEP] = self._calls = calls = self._calls + 1
        if env != self._last_env:
            self._note_turn(env, calls)
        if calls == _FIRST_REVIEW:
            self.review()
        return calls

    def hurry(self, kind: type) -> None:
        """This class's step is one decision, so it may be timed the quick way."""
        if not self._times_cpu[STEP]:
            self.quick_kind = kind

    def review(self) -> None:
        for section in (STEP, RESET, RENDER):
            seconds, calls = self.numbers[SECONDS + section], self.numbers[CALLS + section]
            self._times_cpu[section] = seconds >= _QUICK * calls
        self.quick_kind = None  # Until a step has been counted the usual way again.

    def _note_turn(self, env: int, calls: int) -> None:
        self._last_env, turns_at = env, self._turns_at
        rotation = calls - turns_at.get(env, -_MOST_ENVS)
        if rotation <= len(turns_at):
            self.numbers[TURNS] += 1
            self.numbers[IN_ROTATION] += rotation
        elif len(turns_at) >= _MOST_ENVS:
            turns_at.clear()
        turns_at[env] = calls
