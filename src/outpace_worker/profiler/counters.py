"""One thread's exact times and counts, kept in a memory-mapped file so that they survive a crash.

This code runs at every env step, so it favours speed over brevity.
"""

from __future__ import annotations

import contextlib
import mmap
from collections import deque
from time import perf_counter, thread_time
from typing import Any, Callable

# A thread is always in one section. A nested call is timed only if its section comes later in this
# list: a reset inside a step is timed as a reset, but a step inside a wrapper's step is ignored.
SCRIPT, STEP, RESET, RENDER = SECTIONS = range(4)

# The file is an array of doubles. These three fields have one value for each section. The script's
# values are incomplete: the reader takes its time to be whatever the other sections leave.
SECONDS, WAITED, CALLS = 0, 4, 8
SECTION = 12  # The current section.
SECTION_START = 13  # This and the next two fields are readings of perf_counter().
FIRST_STEP = 14
LAUNCH = 15
STEPS = 16
STEP_BYTES = 17  # The size of a step's result.
ENV_SWITCHES = 18  # Steps that went to another env instance than the step before.
ROTATION_SUM = 19  # The sum, over those steps, of the calls since that instance last stepped.
FIELDS = 20

_MIN_SPAN = 1e-3
# The CPU clock is slow to read, so calls that are faster than this are assumed not to wait.
_FAST_CALL = 3e-4
_CALLS_BEFORE_FIRST_REVIEW = 200
_MAX_ENVS = 4096


class ThreadCounters:
    def __init__(self, path: str, launch: float) -> None:
        self.restart(path, launch)

    def restart(self, path: str, launch: float) -> None:
        """Forget everything, as a forked child must. The file is created at the first step."""
        self._path, self._launch = path, launch
        self.values: Any = [0.0] * FIELDS
        self.section, self.section_start = SCRIPT, perf_counter()
        self.has_stepped = False
        self.spans: deque[tuple[int, float, float]] = deque(maxlen=10_000)
        self.step_stacks: set[Any] = set()  # Stacks that led to a step.
        # For each line that computes gradients: (stack, calls, updates, env steps at last call).
        self.gradients: dict[Any, tuple[Any, int, int, float]] = {}
        self.fast_class: type | None = None  # The env class that may use `time_fast_step`.
        self._reads_cpu = [False, True, True, True]  # For each section.
        self._cpu_start = 0.0  # Zero unless the current section reads the CPU clock.
        self._calls = 0
        self._last_env = 0
        self._last_call_of: dict[int, int] = {}

    def start_first_step(self, now: float) -> None:
        """Create the file. The time before `now` was start-up, and is dropped."""
        size, values = 8 * FIELDS, [0.0] * FIELDS
        with contextlib.suppress(OSError, ValueError), open(self._path, "w+b") as file:
            file.write(bytes(size))
            file.flush()
            values = memoryview(mmap.mmap(file.fileno(), size)).cast("d")  # type: ignore[assignment]
        values[SECTION_START], values[LAUNCH], values[FIRST_STEP] = now, self._launch, now
        self.values, self.section_start, self._cpu_start, self.has_stepped = values, now, 0.0, True
        self.spans.clear()

    def time_call(self, section: int, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call `method`, and charge its time to `section` and not to the section around it."""
        outer, now = self.section, perf_counter()
        if outer or now - self.section_start > _MIN_SPAN:
            self.end_section(outer, self.section_start, now)
        try:
            self._cpu_start = thread_time() if self._reads_cpu[section] else 0.0
            self.values[SECTION] = self.section = section
            self.values[SECTION_START] = self.section_start = now
            return method(*args, **kwargs)
        finally:
            self.end_section(section, self.section_start, perf_counter())
            self.values[SECTION] = self.section = outer
            if outer:
                self._cpu_start = thread_time() if self._reads_cpu[outer] else 0.0

    def time_fast_step(self, method: Callable[[Any, Any], Any], env: Any, action: Any) -> Any:
        """Do `time_call` and `count_steps` in one, for an env so fast that they would slow it."""
        values, start = self.values, perf_counter()
        if start - self.section_start > _MIN_SPAN:
            self.end_section(SCRIPT, self.section_start, start)
        try:
            values[SECTION] = self.section = STEP
            self.section_start = start
            result = method(env, action)
        finally:
            values[SECTION] = self.section = SCRIPT
            start, now = self.section_start, perf_counter()
            if now - start > _MIN_SPAN:
                self.end_section(STEP, start, now)
            else:
                values[STEP] += now - start
                values[SECTION_START] = self.section_start = now
        if id(env) != self._last_env:
            self._count_env_switch(id(env), self._calls + 1)
        values[STEPS] += 1.0
        values[CALLS + STEP] = self._calls = self._calls + 1
        return result

    def end_section(self, section: int, start: float, now: float) -> None:
        values, seconds = self.values, now - start
        values[section] += seconds
        values[SECTION_START] = self.section_start = now
        if seconds > _MIN_SPAN:
            self.spans.append((section, start - self._launch, seconds))
        if self._cpu_start:
            values[WAITED + section] += seconds - (thread_time() - self._cpu_start)
            self._cpu_start = 0.0

    def count_steps(self, env_id: int, steps: int) -> int:
        """Count one call that made `steps` env steps, and return the number of calls so far."""
        values = self.values
        values[STEPS] += steps
        values[CALLS + STEP] = self._calls = calls = self._calls + 1
        if env_id != self._last_env:
            self._count_env_switch(env_id, calls)
        if calls == _CALLS_BEFORE_FIRST_REVIEW:
            self.review_timing()
        return calls

    def allow_fast_path(self, env_class: type) -> None:
        """Use `time_fast_step` for this single-env class, if steps have been fast so far."""
        if not self._reads_cpu[STEP]:
            self.fast_class = env_class

    def review_timing(self) -> None:
        """Decide again which sections are slow enough to read the CPU clock."""
        for section in (STEP, RESET, RENDER):
            seconds, calls = self.values[SECONDS + section], self.values[CALLS + section]
            self._reads_cpu[section] = seconds >= _FAST_CALL * calls
        self.fast_class = None

    def _count_env_switch(self, env_id: int, calls: int) -> None:
        """Measure how many env instances the script steps in turn."""
        self._last_env, last_call_of = env_id, self._last_call_of
        rotation = calls - last_call_of.get(env_id, -_MAX_ENVS)
        if rotation <= len(last_call_of):
            self.values[ENV_SWITCHES] += 1
            self.values[ROTATION_SUM] += rotation
        elif len(last_call_of) >= _MAX_ENVS:
            last_call_of.clear()
        last_call_of[env_id] = calls
