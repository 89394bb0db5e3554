"""What the rules are told of a run: plain numbers, so that a test can describe a machine."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from statistics import median
from time import perf_counter

from outpace.tools.profile.attribution import Account
from outpace.tools.profile.classify import PHASES
from outpace.tools.profile.roles import Cast, Role
from outpace.tools.profile.samples import Span, Track
from outpace.tools.profile.usage import Usage
from outpace_worker.profiler import counters
from outpace_worker.profiler.libraries import EVALUATING, LOGGING

ENV_PHASES = ("env", "reset", "render")
_WORK = tuple(phase for phase in PHASES if phase != "ipc")


@dataclass(frozen=True)
class Crew:
    """The workers that step envs."""

    count: float = 0  # At any one time.
    time: Account = field(default_factory=Account)  # Of them all.
    # Shares of the run in which the average one, and at least one, is inside an env.
    mean_busy: float = 0.0
    any_busy: float = 0.0
    any_stepping: float = 0.0  # Likewise, but for resets.
    wakes_for_each_step: bool = False

    @property
    def work(self) -> Account:
        return self.time.of(*_WORK)


@dataclass(frozen=True)
class Facts:
    steps: int
    time: Account  # The trainer's.
    usage: Usage
    libraries: frozenset[str] = frozenset()
    crew: Crew = field(default_factory=Crew)
    instances: int = 1  # Of the env, that one thread steps in turn.
    resets: int = 0
    step_median: float = 0.0
    step_bytes: float = 0.0
    copy_seconds: float = 0.0  # To copy that many bytes, on this machine.
    gradient_steps: int = 0
    only_at_the_end: frozenset[str] = frozenset()  # Of logging and evaluating.
    updates: int = 0  # Bursts of gradient steps, with no env step among them.

    @cached_property
    def seconds(self) -> float:
        return self.time.seconds

    @cached_property
    def training(self) -> Account:
        """The trainer's time, where its waits for workers are what those were doing meanwhile.

        Evaluation is left out: its cure is to do less of it.
        """
        waited, work = self.time.of("ipc").seconds, self.crew.work
        if not work.seconds:
            return self.time.of(is_evaluation=False)
        needed = min(waited, max(work.seconds / self.crew.count, work.cpu / self.usage.cores))
        unexplained = self.time.of("ipc").scaled(1 - needed / waited if waited else 0)
        merged = self.time.of(*_WORK) + unexplained + work.scaled(needed / work.seconds)
        return Account(merged).of(is_evaluation=False)

    @cached_property
    def envs(self) -> Account:
        """The time inside envs, wherever they are."""
        return (self.crew.time or self.time).of(*ENV_PHASES)

    @property
    def env_waits(self) -> bool:
        stepping = self.envs.of("env")
        return stepping.cpu < 0.5 * stepping.seconds

    def share(self, time: Account) -> float:
        return time.seconds / self.seconds

    def gain(self, saved: float) -> float:
        """Of saving so many of the trainer's seconds."""
        return self.seconds / max(self.seconds - saved, self.seconds / 1000)


def facts_of(cast: Cast, usage: Usage, libraries: frozenset[str]) -> Facts:
    workers = [role for role in cast.workers if not role.relays]
    # A trainer that waits for no worker is not explained by them.
    has_crew = workers and (cast.trainer.relays or cast.trainer.account.of("ipc"))
    steppers = [role.track for role in (workers if has_crew else [cast.trainer])]
    busiest = max(steppers, key=lambda track: track.steps)
    steps = [span.seconds for span in busiest.spans if span.section == counters.STEP]
    width = busiest.steps / busiest.calls if busiest.calls else 1
    step_bytes = busiest.numbers[counters.STEP_BYTES] / (width or 1)
    time = Account(entry for role in workers for entry in role.account.of(*PHASES))
    count = min(
        max(sum(r.account.seconds for r in workers) / (cast.end - cast.begin), 1), len(workers)
    )
    counts = [each for role in cast.everyone for each in role.track.gradients.values()]
    gradient_steps, updates = max(counts, default=(0, 0))  # An actor's and a critic's are one.
    has_median = steps and len(steps) > min(busiest.calls, 1000) / 2
    return Facts(
        steps=cast.steps,
        time=cast.trainer.account.of(*PHASES),
        usage=usage,
        libraries=libraries,
        crew=Crew(count, time, *_busy_shares(steppers, count, cast), cast.trainer.relays)
        if has_crew
        else Crew(),
        instances=max(1, round(width * _in_rotation(busiest))),
        resets=int(sum(track.numbers[counters.CALLS + counters.RESET] for track in steppers)),
        step_median=median(steps) / (width or 1) if has_median else 0.0,
        step_bytes=step_bytes,
        copy_seconds=_seconds_to_copy(int(step_bytes)),
        gradient_steps=gradient_steps,
        updates=updates,
        only_at_the_end=_only_at_the_end(cast.trainer),
    )


def _only_at_the_end(trainer: Role) -> frozenset[str]:
    first_seen: dict[str, int] = {}
    last_trained = 0
    for number, sights in sorted(trainer.track.bins.items()):
        for verdict in map(trainer.judge, sights.keys() & trainer.tally.keys()):
            chore = EVALUATING if verdict.is_evaluation else verdict.activity
            if chore in (EVALUATING, LOGGING):
                first_seen.setdefault(chore, number)
            elif verdict.phase in ("env", "inference", "learning", "ipc"):
                last_trained = number
    last_step = (trainer.track.time_of(counters.SINCE) or 0.0) / trainer.track.bin_seconds
    ends = {EVALUATING: last_trained, LOGGING: max(last_trained, int(last_step))}
    return frozenset(chore for chore, number in first_seen.items() if number >= ends[chore])


def _in_rotation(track: Track) -> float:
    """How many envs take turns in a list of the script's own."""
    turns = track.numbers[counters.TURNS]
    return track.numbers[counters.IN_ROTATION] / turns if turns > track.calls / 2 else 1.0


def _busy_shares(tracks: list[Track], count: float, cast: Cast) -> tuple[float, float, float]:
    """From the latest spans, for as far back as every worker still has them all."""
    full = [track.spans[0].start for track in tracks if len(track.spans) == track.spans.maxlen]
    since = max(full, default=cast.begin)
    spans = [
        s for track in tracks for s in track.spans if s.section and since <= s.start < cast.end
    ]
    seconds = max(cast.end - since, 1e-9)
    spans.sort(key=lambda span: span.start)
    stepping = [span for span in spans if span.section != counters.RESET]
    mean = sum(span.seconds for span in spans) / count
    return mean / seconds, min(_union(spans) / seconds, 1.0), min(_union(stepping) / seconds, 1.0)


def _union(spans: Iterable[Span]) -> float:
    covered = reached = 0.0
    for span in spans:
        covered += max(0.0, span.start + span.seconds - max(reached, span.start))
        reached = max(reached, span.start + span.seconds)
    return covered


def _seconds_to_copy(count: int) -> float:
    """Among several buffers, or every copy would find its place in the cache."""
    buffers = [bytearray(b"1") * min(max(count, 1), 1 << 25) for _ in range(4)]
    times = []
    for source, target in pairwise(buffers * 4):
        began = perf_counter()
        target[:] = source
        times.append(perf_counter() - began)
    return median(times) * count / len(buffers[0])
