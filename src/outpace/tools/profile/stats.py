"""Reduce a run to the plain numbers that the rules read. A test can write them down directly."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from statistics import median
from time import perf_counter

from outpace.tools.profile.breakdown import PHASES, Breakdown
from outpace.tools.profile.roles import RunThreads, ThreadProfile
from outpace.tools.profile.samples import SectionSpan, ThreadRecord
from outpace.tools.profile.usage import MachineUsage
from outpace_worker.profiler import counters
from outpace_worker.profiler.libraries import EVALUATING, LOGGING

_WORK_PHASES = tuple(phase for phase in PHASES if phase != "ipc")
_MAX_SPEEDUP = 1000
_MAX_COPY_BYTES = 1 << 25


@dataclass(frozen=True)
class WorkerStats:
    """The workers that step envs."""

    count: float = 0  # How many run at one time.
    time: Breakdown = field(default_factory=Breakdown)  # Summed over all of them.
    mean_busy: float = 0.0  # The share of the run that the average worker spends in an env.
    any_busy: float = 0.0  # The share of the run in which at least one worker is in an env.
    any_stepping: float = 0.0  # The same, without resets.
    wake_for_each_step: bool = False

    @property
    def work(self) -> Breakdown:
        return self.time.of(*_WORK_PHASES)


@dataclass(frozen=True)
class RunStats:
    steps: int
    time: Breakdown  # The trainer's time.
    usage: MachineUsage
    libraries: frozenset[str] = frozenset()
    workers: WorkerStats = field(default_factory=WorkerStats)
    instances: int = 1  # How many env instances one thread steps in turn.
    resets: int = 0
    step_median: float = 0.0
    step_bytes: float = 0.0
    copy_seconds: float = 0.0  # The time to copy `step_bytes` on this machine.
    gradient_steps: int = 0
    updates: int = 0  # Runs of gradient steps with no env step between them.
    only_at_the_end: frozenset[str] = frozenset()  # It may hold LOGGING and EVALUATING.

    @cached_property
    def seconds(self) -> float:
        return self.time.seconds

    @cached_property
    def training(self) -> Breakdown:
        """The trainer's time, with its waits for workers replaced by what the workers were doing.

        Evaluation is left out, because it has a rule of its own.
        """
        waits, work = self.time.of("ipc"), self.workers.work
        if not work.seconds:
            return self.time.of(is_evaluation=False)
        needed = max(work.seconds / self.workers.count, work.cpu / self.usage.cores)
        needed = min(needed, waits.seconds)
        unexplained = waits.scaled(1 - needed / waits.seconds if waits.seconds else 0)
        merged = self.time.of(*_WORK_PHASES) + unexplained + work.scaled(needed / work.seconds)
        return Breakdown(merged).of(is_evaluation=False)

    @cached_property
    def envs(self) -> Breakdown:
        """The time inside envs, in the workers or else in the trainer."""
        return (self.workers.time or self.time).of("env", "reset", "render")

    @property
    def env_waits(self) -> bool:
        """For something other than a core, as when there are more workers than cores."""
        stepping = self.envs.of("env")
        return stepping.waited - self.usage.queued * self.seconds > 0.5 * stepping.seconds

    def share(self, time: Breakdown) -> float:
        return time.seconds / self.seconds

    def speedup(self, saved: float) -> float:
        """Return the speed-up from saving this many of the trainer's seconds."""
        return self.seconds / max(self.seconds - saved, self.seconds / _MAX_SPEEDUP)


def compute_stats(run: RunThreads, usage: MachineUsage, libraries: frozenset[str]) -> RunStats:
    workers = [thread for thread in run.workers if not thread.is_proxy]
    if not (run.trainer.is_proxy or run.trainer.time.of("ipc")):
        workers = []  # Workers that the trainer never waits for cannot explain its time.
    steppers = [thread.record for thread in workers or [run.trainer]]
    busiest = max(steppers, key=lambda record: record.steps)
    steps_per_call = busiest.steps / busiest.step_calls if busiest.steps else 1
    step_bytes = busiest.values[counters.STEP_BYTES] / steps_per_call
    # An actor and a critic compute gradients on separate lines. Count only the busiest line.
    counts = [each for thread in run.all for each in thread.record.gradients.values()]
    gradient_steps, updates = max(counts, default=(0, 0))
    return RunStats(
        steps=run.steps,
        time=run.trainer.time.of(*PHASES),
        usage=usage,
        libraries=libraries,
        workers=_worker_stats(workers, run) if workers else WorkerStats(),
        instances=max(1, round(steps_per_call * _envs_stepped_in_turn(busiest))),
        resets=int(sum(record.values[counters.CALLS + counters.RESET] for record in steppers)),
        step_median=_median_call_seconds(busiest) / steps_per_call,
        step_bytes=step_bytes,
        copy_seconds=_measure_copy(int(step_bytes)),
        gradient_steps=gradient_steps,
        updates=updates,
        only_at_the_end=_only_at_the_end(run.trainer),
    )


def _worker_stats(workers: list[ThreadProfile], run: RunThreads) -> WorkerStats:
    alive = sum(thread.time.seconds for thread in workers) / (run.end - run.start)
    count = min(max(alive, 1), len(workers))
    # Only recent spans are kept, so use the period for which every worker still has them all.
    kept = [thread.record.spans for thread in workers]
    since = max((each[0].start for each in kept if len(each) == each.maxlen), default=run.start)
    spans = [
        span
        for each in kept
        for span in each
        if span.section != counters.SCRIPT and since <= span.start < run.end
    ]
    seconds = max(run.end - since, 1e-9)
    steps = [span for span in spans if span.section != counters.RESET]
    return WorkerStats(
        count,
        time=Breakdown(entry for thread in workers for entry in thread.time.of(*PHASES)),
        mean_busy=sum(span.seconds for span in spans) / count / seconds,
        any_busy=min(_seconds_covered(spans) / seconds, 1.0),
        any_stepping=min(_seconds_covered(steps) / seconds, 1.0),
        wake_for_each_step=run.trainer.is_proxy,
    )


def _seconds_covered(spans: Iterable[SectionSpan]) -> float:
    covered = reached = 0.0
    for span in sorted(spans, key=lambda span: span.start):
        covered += max(0.0, span.end - max(reached, span.start))
        reached = max(reached, span.end)
    return covered


def _median_call_seconds(record: ThreadRecord) -> float:
    """Return 0 if most calls of `step` were too short to be kept as spans."""
    calls = [span.seconds for span in record.spans if span.section == counters.STEP]
    return median(calls) if len(calls) > min(record.step_calls, 1000) / 2 else 0.0


def _envs_stepped_in_turn(record: ThreadRecord) -> float:
    """Return the length of the script's own list of envs, if it steps such a list."""
    switches = record.values[counters.ENV_SWITCHES]
    is_a_list = switches > record.step_calls / 2
    return record.values[counters.ROTATION_SUM] / switches if is_a_list else 1.0


def _only_at_the_end(trainer: ThreadProfile) -> frozenset[str]:
    """Return which of logging and evaluation first happened when training was already over."""
    history = trainer.record.states_over_time
    first_bin: dict[str, int] = {}
    last_training_bin = 0
    for index, states in sorted(history.bins.items()):
        for entry in map(trainer.classifier.classify, states.keys() & trainer.samples.keys()):
            activity = EVALUATING if entry.is_evaluation else entry.activity
            if activity in (EVALUATING, LOGGING):
                first_bin.setdefault(activity, index)
            elif entry.phase in ("env", "inference", "learning", "ipc"):
                last_training_bin = index
    last_step_bin = int((trainer.record.last_env_call or 0.0) / history.width)
    ends = {EVALUATING: last_training_bin, LOGGING: max(last_training_bin, last_step_bin)}
    return frozenset(activity for activity, index in first_bin.items() if index >= ends[activity])


def _measure_copy(size: int) -> float:
    """Time a copy of `size` bytes. Several buffers take turns, so that few are in the cache."""
    buffers = [bytearray(b"1") * min(max(size, 1), _MAX_COPY_BYTES) for _ in range(4)]
    times = []
    for source, target in pairwise(buffers * 4):
        start = perf_counter()
        target[:] = source
        times.append(perf_counter() - start)
    return median(times) * size / len(buffers[0])
