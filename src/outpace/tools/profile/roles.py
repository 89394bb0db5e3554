"""Find the trainer and its workers among the recorded threads, and count each step once."""

from __future__ import annotations

import math
from dataclasses import dataclass

from outpace.tools.profile.activities import has_activity
from outpace.tools.profile.attribution import attribute_time
from outpace.tools.profile.breakdown import PHASES, Breakdown
from outpace.tools.profile.classify import Classifier, ThreadContext
from outpace.tools.profile.recording import Recording
from outpace.tools.profile.samples import StateTimes, ThreadRecord
from outpace_worker.profiler import counters
from outpace_worker.profiler import libraries as lib
from outpace_worker.profiler.sampler import FLUSH_SECONDS

# Shares of a thread's time.
_LAUNCHER_SLEEPS, _LAUNCHER_CPU, _PROXY_WAITS, _ACTIVE_CPU = 0.8, 0.25, 0.1, 0.05


@dataclass(eq=False)
class ThreadProfile:
    record: ThreadRecord
    classifier: Classifier
    is_proxy: bool  # Its env's step only forwards the work to workers.
    samples: StateTimes
    time: Breakdown


@dataclass(frozen=True)
class RunThreads:
    trainer: ThreadProfile  # The report splits this thread's wall time.
    workers: list[ThreadProfile]  # The other threads that step envs.
    step_counters: list[ThreadProfile]  # Together, these threads counted each step once.
    all: list[ThreadProfile]
    start: float
    end: float

    @property
    def steps(self) -> int:
        return sum(thread.record.steps for thread in self.step_counters)


def assign_roles(recording: Recording) -> RunThreads:
    """The run starts at the first step. If there was no step, it is the trainer's whole life."""
    records = sorted(recording.threads, key=lambda each: (each.started, not each.is_main_thread))
    threads = [_analyse(record, recording) for record in records or [ThreadRecord("0", 0)]]
    trainer = _find_trainer([t for t in threads if t.samples or t.record.step_calls] or threads)
    start, end = trainer.record.started, min(recording.end, trainer.record.ended or math.inf)
    if recording.has_env:
        start, end = recording.start, _drop_shutdown(trainer, threads, end)
    trainer.time = attribute_time(
        trainer.record, trainer.samples, trainer.classifier, end - start, end
    )
    workers = [thread for thread in threads if thread is not trainer and thread.record.step_calls]
    # Proxies and their workers count the same steps. Take whichever side has seen more.
    step_counters = max(
        [thread for thread in (trainer, *workers) if thread.is_proxy],
        [thread for thread in workers if not thread.is_proxy],
        key=lambda side: sum(thread.record.steps for thread in side),
    )
    if not trainer.is_proxy:
        step_counters.append(trainer)
    return RunThreads(trainer, workers, step_counters, threads, start, end)


def _analyse(record: ThreadRecord, recording: Recording) -> ThreadProfile:
    imported = frozenset(recording.imported)
    others = [other for other in recording.threads if other is not record]
    context = ThreadContext(
        imported,
        has_workers=any(other.step_calls for other in others),
        has_learner_thread=any(each.gradients for each in others if each.process == record.process),
        is_proxy=_is_proxy(record, others, imported),
    )
    samples = StateTimes(record.during if recording.has_env else record.before)
    classifier = Classifier(record, list(samples), context)
    end = min(recording.end, record.ended or record.last_sampled + FLUSH_SECONDS)
    # A killed process loses its last samples, but its counters show that it ran on.
    sampled_until = max(record.last_sampled, recording.start)
    unsampled = max(min(record.last_env_call or 0.0, end) - sampled_until, 0.0)
    time = attribute_time(record, samples, classifier, samples.seconds + unsampled, end)
    return ThreadProfile(record, classifier, context.is_proxy, samples, time)


def _is_proxy(record: ThreadRecord, others: list[ThreadRecord], imported: frozenset[str]) -> bool:
    """Return whether threads that started later do the real work of this thread's steps."""
    later = [other for other in others if other.step_calls and other.started >= record.started]
    if not later:
        return False
    stepping = waiting = 0.0
    for state, (seconds, _) in record.during.items():
        if state.section == counters.STEP:
            stepping += seconds
            if has_activity(state.stack, lib.MESSAGING, lib.WAITING, imported=imported):
                waiting += seconds
    may_wait = waiting > _PROXY_WAITS * stepping if stepping else bool(record.step_stacks)
    # A worker's siblings may start later too, but they make as many steps per call as it does.
    steps_more_per_call = any(
        other.steps * record.step_calls < 0.75 * record.steps * other.step_calls for other in later
    )
    is_worker = not record.is_main_thread or any(
        has_activity(stack, lib.SERVING, imported=imported) for stack in record.step_stacks
    )
    return may_wait and (steps_more_per_call or not is_worker)


def _find_trainer(threads: list[ThreadProfile]) -> ThreadProfile:
    """Return the first thread, unless it is a launcher that only waits for the others."""
    first, others = threads[0], list(filter(_is_active, threads[1:]))
    if first.record.step_calls or first.classifier.learns or not others:
        return first
    time = first.time.of(*PHASES)
    asleep = time.of(activity=lib.JOINING).seconds + time.of(activity=lib.SLEEPING).seconds
    learners = [thread for thread in others if thread.classifier.learns]
    learns_elsewhere = any(thread.record.process != first.record.process for thread in learners)
    is_launcher = asleep >= _LAUNCHER_SLEEPS * time.seconds or (
        learns_elsewhere and time.cpu < _LAUNCHER_CPU * time.seconds
    )
    if not is_launcher:
        return first
    if learners:
        return max(learners, key=lambda thread: thread.record.step_calls > 0)
    return _find_trainer(others)


def _is_active(thread: ThreadProfile) -> bool:
    time = thread.time.of(*PHASES)
    return bool(
        thread.record.step_calls
        or thread.classifier.learns
        or time.cpu > _ACTIVE_CPU * time.seconds
        or time.of(activity=lib.MESSAGING)
    )


def _drop_shutdown(trainer: ThreadProfile, threads: list[ThreadProfile], end: float) -> float:
    """Remove the trainer's samples from the start of its shutdown on, and return that time."""
    steppers = [trainer] if trainer.record.step_calls else threads
    last_step = max(thread.record.last_env_call or 0.0 for thread in steppers)
    tail = [sample for sample in trainer.record.recent if sample.start >= last_step]
    classifier = trainer.classifier
    for index, sample in enumerate(tail):
        doing = classifier.activities(sample.state.stack)
        if lib.LOGGING in doing or not {lib.CLOSING, lib.JOINING} & set(doing):
            continue
        if any(classifier.classify(later.state).phase == "learning" for later in tail[index:]):
            continue
        for later in tail[index:]:
            trainer.samples.add(later.state, -later.seconds, -later.cpu)
        return min(end, sample.start)
    return end
