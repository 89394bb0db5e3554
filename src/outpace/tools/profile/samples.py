"""What one thread of the script did, in memory that does not grow with time."""

from __future__ import annotations

import heapq
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import NamedTuple

from outpace_worker.profiler import counters
from outpace_worker.profiler.networks import Forward
from outpace_worker.profiler.stacks import Stack

MOST_POINTS = 512  # Of anything that is kept against time.
_MOST_SIGHTS, _MOST_CALLERS = 4000, 200
_RECENT_SAMPLES, _RECENT_SPANS, _LONGEST_STALLS = 6000, 4000, 200
_SHORTEST_STALL, _STALL_STEPS = 0.1, 5  # In seconds, and in usual times from one step to the next.
_FIRST_BIN = 0.02


class Sight(NamedTuple):
    """What a look at a thread found."""

    section: int
    stack: Stack
    forward: Forward | None = None


class Sample(NamedTuple):
    end: float
    seconds: float
    cpu: float
    sight: Sight


class Span(NamedTuple):
    """An unbroken stay in one section, timed exactly. Short ones are not kept."""

    section: int
    start: float
    seconds: float


class Tally(dict[Sight, tuple[float, float]]):
    """Seconds, and seconds of CPU."""

    def add(self, sight: Sight, seconds: float, cpu: float) -> None:
        before = self.get(sight, (0.0, 0.0))
        self[sight] = before[0] + seconds, before[1] + cpu

    @property
    def seconds(self) -> float:
        return sum(seconds for seconds, _ in self.values())


@dataclass(eq=False)
class Track:
    """All times are seconds since the command was launched."""

    process: str
    thread: int
    born: float = 0.0
    is_main_thread: bool = True
    ended: float | None = None  # If its process said goodbye.
    last_seen: float = 0.0
    numbers: list[float] = field(default_factory=lambda: [0.0] * counters.FIELDS)
    before: Tally = field(default_factory=Tally)  # Until any process made a step.
    during: Tally = field(default_factory=Tally)
    bin_seconds: float = _FIRST_BIN
    bins: dict[int, dict[Sight, float]] = field(default_factory=dict)
    progress: list[tuple[float, float]] = field(default_factory=list)  # A time, and its steps.
    recent: deque[Sample] = field(default_factory=lambda: deque(maxlen=_RECENT_SAMPLES))
    spans: deque[Span] = field(default_factory=lambda: deque(maxlen=_RECENT_SPANS))
    stall_count: int = 0
    stalled_seconds: float = 0.0
    longest_stalls: list[tuple[float, Span]] = field(default_factory=list)
    callers: set[Stack] = field(default_factory=set)  # Stacks that lead to an env's step.
    gradients: dict[Stack, tuple[int, int]] = field(default_factory=dict)  # Steps, and bursts.
    _sights: dict[Sight, Sight] = field(default_factory=dict)

    @property
    def pid(self) -> int:
        return int(self.process.split("-")[0])

    @property
    def steps(self) -> int:
        return int(self.numbers[counters.STEPS])

    @property
    def calls(self) -> int:
        return int(self.numbers[counters.CALLS + counters.STEP])

    def time_of(self, name: int) -> float | None:
        """One of the ledger's readings of the clock. There are none until the first step."""
        has_stepped = self.numbers[counters.FIRST_STEP]
        return self.numbers[name] - self.numbers[counters.CLOCK_ZERO] if has_stepped else None

    def note_numbers(self, numbers: list[float], now: float) -> None:
        self.numbers, progress = numbers, self.progress
        if len(progress) > 1 and progress[-1][0] - progress[-2][0] < now / MOST_POINTS:
            progress.pop()
        progress.append((now, numbers[counters.STEPS]))
        if len(progress) > 2 * MOST_POINTS:
            self.progress = progress[-1::-2][::-1]

    def note_sample(self, sample: Sample, begin: float) -> None:
        end, seconds, cpu, sight = sample._replace(sight=self._known(sample.sight))
        self.last_seen = end
        share = min(max((end - begin) / seconds, 0.0), 1.0) if seconds > 0 else 0.0
        if share < 1:
            self.before.add(sight, (1 - share) * seconds, (1 - share) * cpu)
        if share:
            self.during.add(sight, share * seconds, share * cpu)
        self.recent.append(Sample(end, seconds, cpu, sight))
        while end > MOST_POINTS * self.bin_seconds:
            self._widen_bins()
        for number in range(
            int((end - seconds) / self.bin_seconds), int(end / self.bin_seconds) + 1
        ):
            low, high = number * self.bin_seconds, (number + 1) * self.bin_seconds
            overlap = min(end, high) - max(end - seconds, low)
            self.bins.setdefault(number, defaultdict(float))[sight] += overlap

    def note_span(self, span: Span) -> None:
        began = self.time_of(counters.FIRST_STEP)
        if began is None or span.start < began - 1e-6:
            return
        self.spans.append(span)
        usual = ((self.time_of(counters.SINCE) or began) - began - span.seconds) / max(
            self.calls, 1
        )
        if self.calls > 1 and span.seconds > max(_SHORTEST_STALL, _STALL_STEPS * usual):
            self.stall_count += 1
            self.stalled_seconds += span.seconds
            heapq.heappush(self.longest_stalls, (span.seconds, span))
            if len(self.longest_stalls) > _LONGEST_STALLS:
                heapq.heappop(self.longest_stalls)

    def note_caller(self, stack: Stack) -> None:
        if len(self.callers) < _MOST_CALLERS:
            self.callers.add(stack)

    def absorb(self, other: Track) -> None:
        """Take over the totals of a thread that has ended."""
        began = [
            t for t in (self.time_of(counters.FIRST_STEP), other.time_of(counters.FIRST_STEP)) if t
        ]
        if began:
            self.numbers[counters.FIRST_STEP], self.numbers[counters.CLOCK_ZERO] = min(began), 0.0
        for name in (*range(counters.SECTION), counters.STEPS):
            self.numbers[name] += other.numbers[name]
        for sight, (seconds, cpu) in other.during.items():
            self.during.add(self._known(sight), seconds, cpu)
        for stack in other.callers:
            self.note_caller(stack)

    def _known(self, sight: Sight) -> Sight:
        """One object for equal sights. When there are too many, new ones lose their detail."""
        if sight not in self._sights and len(self._sights) >= _MOST_SIGHTS:
            is_full = len(self._sights) >= 2 * _MOST_SIGHTS
            stack = sight.stack
            coarse = (*stack[:4], *((*site[:3], 0) for site in stack[4:12]))
            sight = Sight(sight.section, () if is_full else coarse)
        return self._sights.setdefault(sight, sight)

    def _widen_bins(self) -> None:
        wider: dict[int, dict[Sight, float]] = {}
        for number, sights in self.bins.items():
            merged = wider.setdefault(number // 2, defaultdict(float))
            for sight, seconds in sights.items():
                merged[sight] += seconds
        self.bins, self.bin_seconds = wider, 2 * self.bin_seconds
