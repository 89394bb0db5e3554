"""A thread's time as a flat list. The ledger gives each section's total, and samples divide it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, TypeVar

from outpace.tools.profile.classify import PHASES, SECTION_PHASES, Judge, Verdict
from outpace.tools.profile.samples import Tally, Track
from outpace_worker.profiler import counters, libraries
from outpace_worker.profiler.networks import Forward
from outpace_worker.profiler.stacks import Site

Key = TypeVar("Key", bound=Hashable)

_ASLEEP = (libraries.SLEEPING, libraries.CAPPING, libraries.JOINING)


class Entry(NamedTuple):
    phase: str
    seconds: float
    cpu: float
    activity: str = ""
    site: Site | None = None
    is_evaluation: bool = False
    under: str = ""
    forward: Forward | None = None

    @property
    def function(self) -> tuple[Any, ...] | None:
        """A script's top level is taken line by line."""
        return self.site and self.site[: 4 if self.site[2] == "<module>" else 3]


class Account(list[Entry]):
    @property
    def seconds(self) -> float:
        return sum(entry.seconds for entry in self)

    @property
    def cpu(self) -> float:
        return sum(entry.cpu for entry in self)

    @property
    def place(self) -> str:
        """Where most of it went."""
        site = self.commonest(lambda entry: entry.site)
        under = self.of(site=site).commonest(lambda entry: entry.under)
        place = f"{site[1]}:{site[3]}" if site else "a line that was not seen"
        return f"{place}, under {under}" if under else place

    @property
    def forward(self) -> Forward | None:
        """The usual forward pass, but with the size of the largest network seen."""
        usual = self.commonest(lambda entry: entry.forward)
        passes = [entry.forward for entry in self if entry.forward]
        if usual is None:
            return None
        largest = max(each.parameters for each in passes)
        return usual._replace(parameters=largest, has_images=any(p.has_images for p in passes))

    def of(self, *phases: str, **equal: Any) -> Account:
        return Account(
            entry
            for entry in self
            if (not phases or entry.phase in phases)
            and all(getattr(entry, name) == value for name, value in equal.items())
        )

    def at(self, is_wanted: Callable[[Site], object]) -> Account:
        return Account(entry for entry in self if entry.site and is_wanted(entry.site))

    def scaled(self, factor: float) -> Account:
        return Account(e._replace(seconds=e.seconds * factor, cpu=e.cpu * factor) for e in self)

    def by(self, key: Callable[[Entry], Key | None]) -> list[tuple[Key, Account]]:
        """The largest group first."""
        groups: dict[Key, Account] = defaultdict(Account)
        for entry in self:
            if (name := key(entry)) is not None:
                groups[name].append(entry)
        return sorted(groups.items(), key=lambda group: -group[1].seconds)

    def commonest(self, key: Callable[[Entry], Key | None]) -> Key | None:
        return next((name for name, _ in self.by(key)), None)

    def shares(self) -> dict[str, float]:
        total = self.of(*PHASES).seconds
        if not total:
            return dict.fromkeys(PHASES, 0.0) | {"other": 1.0}
        return {phase: self.of(phase).seconds / total for phase in PHASES}


def account_of(track: Track, tally: Tally, judge: Judge, seconds: float, end: float) -> Account:
    """`seconds` is the thread's part of the run, which for it ended at `end`."""
    totals = [track.numbers[counters.SECONDS + section] for section in counters.SECTIONS]
    waited = [track.numbers[counters.WAITED + section] for section in counters.SECTIONS]
    sampled = {section: _sampled(tally, judge, section) for section in counters.SECTIONS}
    if (since := track.time_of(counters.SINCE)) is None:
        totals = [sampled[section].seconds for section in counters.SECTIONS]
        waited = [sampled[section].seconds - sampled[section].cpu for section in counters.SECTIONS]
    elif section := int(track.numbers[counters.SECTION]):  # It hung or crashed in there.
        unfinished = max(end - since, 0.0)
        totals[section] += unfinished
        waited[section] += unfinished * (1 - sampled[section].cpu / (sampled[section].seconds or 1))
    totals[counters.SCRIPT] = max(seconds - sum(totals[1:]), 0.0)
    cpu = [min(max(total - idle, 0.0), total) for total, idle in zip(totals, waited, strict=True)]
    busy = sum(entries.cpu for entries in sampled.values()) / (tally.seconds or 1)
    cpu[counters.SCRIPT] = min(max(busy * seconds - sum(cpu[1:]), 0.0), totals[counters.SCRIPT])
    return Account(
        entry
        for section in counters.SECTIONS
        for entry in _fitted(sampled[section], section, totals[section], cpu[section])
    )


def entry_of(verdict: Verdict, seconds: float, cpu: float, forward: Forward | None = None) -> Entry:
    return Entry(verdict.phase, seconds, cpu, *verdict[1:], forward)


def _sampled(tally: Tally, judge: Judge, section: int) -> Account:
    return Account(
        entry_of(judge(sight), *times, sight.forward)
        for sight, times in tally.items()
        if sight.section == section and times[0] > 1e-9
    )


def _fitted(entries: Account, section: int, seconds: float, cpu: float) -> Iterable[Entry]:
    if not seconds:
        return []
    if not entries:
        return [Entry(SECTION_PHASES[section], seconds, cpu)]
    entries = entries.scaled(seconds / entries.seconds)
    # A sample's CPU time is that since the one before, which blurs it. So the section's exact
    # waiting goes first to what is known to sleep, and only the rest by the samples' own.
    waited = seconds - cpu
    asleep = Account(entry for entry in entries if entry.activity in _ASLEEP)
    awake = Account(entry for entry in entries if entry.activity not in _ASLEEP)
    slept = min(waited / (asleep.seconds or 1), 1.0)
    factor = (waited - slept * asleep.seconds) / max(awake.seconds - awake.cpu, 1e-9)
    return [
        *(entry._replace(cpu=(1 - slept) * entry.seconds) for entry in asleep),
        *(e._replace(cpu=max(e.seconds - factor * (e.seconds - e.cpu), 0.0)) for e in awake),
    ]
