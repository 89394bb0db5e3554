"""The record of what one thread of the script did, in memory that does not grow with time."""

from __future__ import annotations

import heapq
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from outpace.tools.profile.stacks import Stack
from outpace.tools.profile.time_bins import TimeBins
from outpace_worker.profiler import counters
from outpace_worker.profiler.networks import ForwardPass

_MAX_STATES, _MAX_STEP_STACKS = 4000, 200
_RECENT_SAMPLES, _RECENT_SPANS, _LONGEST_STALLS = 6000, 4000, 200
# A stall lasts at least this long, and at least this many average steps.
_STALL_SECONDS, _STALL_STEPS = 0.1, 5


class ThreadState(NamedTuple):
    """What a thread was doing when it was sampled."""

    section: int
    stack: Stack
    forward: ForwardPass | None = None


class StackSample(NamedTuple):
    """A state, with the wall time and CPU time since the previous sample."""

    end: float
    seconds: float
    cpu: float
    state: ThreadState

    @property
    def start(self) -> float:
        return self.end - self.seconds


class SectionSpan(NamedTuple):
    """An exactly timed, unbroken period in one section. The probe drops those under 1 ms."""

    section: int
    start: float
    seconds: float

    @property
    def end(self) -> float:
        return self.start + self.seconds


class StateTimes(dict[ThreadState, tuple[float, float]]):
    """The seconds and the CPU seconds that were sampled in each state."""

    def add(self, state: ThreadState, seconds: float, cpu: float) -> None:
        old_seconds, old_cpu = self.get(state, (0.0, 0.0))
        self[state] = old_seconds + seconds, old_cpu + cpu

    @property
    def seconds(self) -> float:
        return sum(seconds for seconds, _ in self.values())


@dataclass(eq=False)
class ThreadRecord:
    """All times are seconds since the command was launched."""

    process: str
    thread: int
    started: float = 0.0
    ended: float | None = None  # None if its process is still running, or was killed.
    last_sampled: float = 0.0
    is_main_thread: bool = True
    values: list[float] = field(default_factory=lambda: [0.0] * counters.FIELDS)  # The counters.
    before: StateTimes = field(default_factory=StateTimes)  # Until any process's first step.
    during: StateTimes = field(default_factory=StateTimes)
    states_over_time: TimeBins[ThreadState] = field(default_factory=TimeBins)
    steps_over_time: TimeBins[str] = field(default_factory=TimeBins)
    recent: deque[StackSample] = field(default_factory=lambda: deque(maxlen=_RECENT_SAMPLES))
    spans: deque[SectionSpan] = field(default_factory=lambda: deque(maxlen=_RECENT_SPANS))
    stall_count: int = 0
    stalled_seconds: float = 0.0
    longest_stalls: list[tuple[float, SectionSpan]] = field(default_factory=list)  # A heap.
    step_stacks: set[Stack] = field(default_factory=set)  # Stacks that led to an env's step.
    gradients: dict[Stack, tuple[int, int]] = field(default_factory=dict)  # Calls and updates.
    _states: dict[ThreadState, ThreadState] = field(default_factory=dict)
    _counters_read_at: float = 0.0

    @property
    def pid(self) -> int:
        return int(self.process.split("-")[0])

    @property
    def steps(self) -> int:
        return int(self.values[counters.STEPS])

    @property
    def step_calls(self) -> int:
        """Calls of `step`. One call of a vector env makes several steps."""
        return int(self.values[counters.CALLS + counters.STEP])

    @property
    def first_step(self) -> float | None:
        return self._time_of(counters.FIRST_STEP)

    @property
    def last_env_call(self) -> float | None:
        """When the thread last entered or left an env."""
        return self._time_of(counters.SECTION_START)

    def update_counters(self, values: list[float], now: float) -> None:
        steps_before, self.values = self.steps, values
        start = max(self._counters_read_at, self.first_step or 0.0)
        if new_steps := self.steps - steps_before:
            self.steps_over_time.add(start, self.last_env_call or now, {"steps": new_steps})
        self._counters_read_at = now

    def add_sample(self, sample: StackSample, run_start: float) -> None:
        end, seconds, cpu, state = sample = sample._replace(state=self._intern(sample.state))
        self.last_sampled = end
        share = min(max((end - run_start) / seconds, 0.0), 1.0)
        if share < 1:
            self.before.add(state, (1 - share) * seconds, (1 - share) * cpu)
        if share > 0:
            self.during.add(state, share * seconds, share * cpu)
        self.recent.append(sample)
        self.states_over_time.add(sample.start, end, {state: seconds})

    def add_span(self, span: SectionSpan) -> None:
        first, last = self.first_step, self.last_env_call
        if first is None or last is None or span.start < first - 1e-6:
            return
        self.spans.append(span)
        average_step = (last - first - span.seconds) / max(self.step_calls, 1)
        if self.step_calls > 1 and span.seconds > max(_STALL_SECONDS, _STALL_STEPS * average_step):
            self.stall_count += 1
            self.stalled_seconds += span.seconds
            heapq.heappush(self.longest_stalls, (span.seconds, span))
            if len(self.longest_stalls) > _LONGEST_STALLS:
                heapq.heappop(self.longest_stalls)

    def add_step_stack(self, stack: Stack) -> None:
        if len(self.step_stacks) < _MAX_STEP_STACKS:
            self.step_stacks.add(stack)

    def merge(self, other: ThreadRecord) -> None:
        """Add the totals of a thread that has ended."""
        if first_steps := [time for time in (self.first_step, other.first_step) if time]:
            self.values[counters.FIRST_STEP] = min(first_steps)
            self.values[counters.LAUNCH] = 0.0
        for index in (*range(counters.SECTION), counters.STEPS):
            self.values[index] += other.values[index]
        for state, (seconds, cpu) in other.during.items():
            self.during.add(self._intern(state), seconds, cpu)
        for stack in other.step_stacks:
            self.add_step_stack(stack)

    def _time_of(self, index: int) -> float | None:
        """The counters hold no times until the thread's first step."""
        has_stepped = self.values[counters.FIRST_STEP]
        return self.values[index] - self.values[counters.LAUNCH] if has_stepped else None

    def _intern(self, state: ThreadState) -> ThreadState:
        """Share one object among equal states. Past a limit, new states lose their detail."""
        if state not in self._states and len(self._states) >= _MAX_STATES:
            is_full = len(self._states) >= 2 * _MAX_STATES
            coarse = (*state.stack[:4], *(frame._replace(line=0) for frame in state.stack[4:12]))
            state = ThreadState(state.section, () if is_full else coarse)
        return self._states.setdefault(state, state)
