"""Combine a thread's counters and samples. The counters give totals, and samples divide them."""

from __future__ import annotations

from outpace.tools.profile.breakdown import SECTION_PHASES, STARTUP, Breakdown, TimeEntry
from outpace.tools.profile.classify import Classifier
from outpace.tools.profile.samples import StateTimes, ThreadRecord
from outpace_worker.profiler import libraries
from outpace_worker.profiler.counters import SCRIPT, SECONDS, SECTION, SECTIONS, WAITED

_ASLEEP = (libraries.SLEEPING, libraries.CAPPING, libraries.JOINING)


def attribute_time(
    record: ThreadRecord, samples: StateTimes, classifier: Classifier, seconds: float, end: float
) -> Breakdown:
    """Break down the `seconds` that a thread spent in the run, which it left at `end`."""
    sampled = [classifier.breakdown(samples, section) for section in SECTIONS]
    totals, waited = _section_totals(record, sampled, end)
    cpu = [min(max(total - idle, 0.0), total) for total, idle in zip(totals, waited, strict=True)]
    # The script's own section gets whatever the env's sections leave.
    total_cpu = seconds * sum(each.cpu for each in sampled) / (samples.seconds or 1)
    totals[SCRIPT] = max(seconds - sum(totals[1:]), 0.0)
    cpu[SCRIPT] = min(max(total_cpu - sum(cpu[1:]), 0.0), totals[SCRIPT])
    return Breakdown(
        entry
        for section in SECTIONS
        for entry in _fit(sampled[section], section, totals[section], cpu[section])
    )


def _section_totals(
    record: ThreadRecord, sampled: list[Breakdown], end: float
) -> tuple[list[float], list[float]]:
    """Return the seconds in each section, and how many of them used no CPU."""
    if record.last_env_call is None:  # The thread has no counters.
        return [each.seconds for each in sampled], [each.waited for each in sampled]
    totals = [record.values[SECONDS + section] for section in SECTIONS]
    waited = [record.values[WAITED + section] for section in SECTIONS]
    if (section := int(record.values[SECTION])) != SCRIPT:  # The run ended inside an env call.
        unfinished = max(end - record.last_env_call, 0.0)
        totals[section] += unfinished
        waited[section] += unfinished * (1 - sampled[section].cpu / (sampled[section].seconds or 1))
    return totals, waited


def _fit(entries: Breakdown, section: int, seconds: float, cpu: float) -> list[TimeEntry]:
    """Scale a section's sampled entries to its exact wall time and CPU time."""
    if not seconds:
        return []
    if not entries:
        return [TimeEntry(SECTION_PHASES[section], seconds, cpu)]
    starting = Breakdown(entry for entry in entries if entry.phase == STARTUP)
    if section != SCRIPT and starting and entries.seconds < seconds:
        # Samples can miss a fast step. The time that they missed is the env's, and not start-up.
        rest = Breakdown(entry for entry in entries if entry.phase != STARTUP)
        left = seconds - starting.seconds
        return [*starting, *_fit(rest, section, left, min(max(cpu - starting.cpu, 0.0), left))]
    entries = entries.scaled(seconds / entries.seconds)
    # A sample's CPU time covers everything since the previous sample, so it is blurred. The exact
    # waiting time goes first to entries that are known to sleep, and the rest to the others.
    waited = seconds - cpu
    asleep = Breakdown(entry for entry in entries if entry.activity in _ASLEEP)
    awake = Breakdown(entry for entry in entries if entry.activity not in _ASLEEP)
    slept = min(waited / (asleep.seconds or 1), 1.0)
    factor = (waited - slept * asleep.seconds) / max(awake.waited, 1e-9)
    return [
        *(entry._replace(cpu=(1 - slept) * entry.seconds) for entry in asleep),
        *(e._replace(cpu=max(e.seconds - factor * (e.seconds - e.cpu), 0.0)) for e in awake),
    ]
