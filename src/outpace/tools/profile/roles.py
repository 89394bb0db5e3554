"""Tell the trainer from its workers, and count each step once."""

from __future__ import annotations

import math
from dataclasses import dataclass

from outpace.tools.profile.attribution import Account, account_of
from outpace.tools.profile.classify import PHASES, Judge, Setting
from outpace.tools.profile.frames import marks_of
from outpace.tools.profile.recording import Recording
from outpace.tools.profile.samples import Tally, Track
from outpace_worker.profiler import counters, libraries
from outpace_worker.profiler.sampler import FLUSH_SECONDS

_WAITS = {libraries.MESSAGING, libraries.WAITING}
_STANDING_BY = libraries.JOINING, libraries.SLEEPING
_MOSTLY, _IDLE, _RELAYING, _WORKING = 0.8, 0.25, 0.1, 0.05  # Shares of a thread's time.


@dataclass(eq=False)
class Role:
    track: Track
    judge: Judge
    relays: bool
    tally: Tally
    account: Account


@dataclass(frozen=True)
class Cast:
    trainer: Role  # The thread whose wall time is split.
    workers: list[Role]  # The others that step envs.
    counted: list[Role]  # Between them, these counted every step once.
    everyone: list[Role]
    begin: float
    end: float

    @property
    def steps(self) -> int:
        return sum(role.track.steps for role in self.counted)


def cast_of(recording: Recording) -> Cast:
    """With no env, the whole life of the command is the run."""
    tracks = sorted(recording.tracks, key=lambda track: (track.born, not track.is_main_thread))
    has_env = recording.begin < math.inf
    roles = [_role(track, tracks, recording, has_env) for track in tracks or [Track("0", 0)]]
    trainer = _trainer([role for role in roles if role.tally or role.track.calls] or roles)
    begin = recording.begin if has_env else trainer.track.born
    end = min(recording.end, trainer.track.ended or math.inf)
    if has_env:
        end = _before_closing(trainer, roles, end)
    trainer.account = account_of(trainer.track, trainer.tally, trainer.judge, end - begin, end)
    workers = [role for role in roles if role is not trainer and role.track.calls]
    relays = [role for role in (trainer, *workers) if role.relays]
    steppers = [role for role in workers if not role.relays]
    counted = max(relays, steppers, key=lambda group: sum(role.track.steps for role in group))
    return Cast(trainer, workers, counted + [trainer] * (not trainer.relays), roles, begin, end)


def _role(track: Track, tracks: list[Track], recording: Recording, has_env: bool) -> Role:
    imported, others = frozenset(recording.imported), [t for t in tracks if t is not track]
    tally = Tally(track.during if has_env else track.before)
    has_workers = any(other.calls for other in others)
    relays = has_workers and _only_relays(track, tracks, imported)
    has_a_learner = any(other.gradients for other in others if other.process == track.process)
    judge = Judge(track, list(tally), Setting(imported, has_workers, has_a_learner, relays))
    end = min(recording.end, track.ended or track.last_seen + FLUSH_SECONDS)
    # One that was killed has lost its last samples, but not its ledger.
    unsampled = min(track.time_of(counters.SINCE) or 0.0, end) - max(
        track.last_seen, recording.begin
    )
    seconds = tally.seconds + max(unsampled, 0.0)
    return Role(track, judge, relays, tally, account_of(track, tally, judge, seconds, end))


def _only_relays(track: Track, tracks: list[Track], imported: frozenset[str]) -> bool:
    """Whether its steps are made again by threads that came after it."""
    stepping = {s: times[0] for s, times in track.during.items() if s.section == counters.STEP}
    waiting = sum(
        seconds
        for sight, seconds in stepping.items()
        if any(mark.activity in _WAITS for mark in marks_of(sight.stack, imported))
    )
    could_wait = waiting > _RELAYING * sum(stepping.values()) or (track.callers and not stepping)
    later = [t for t in tracks if t.calls and t.born >= track.born and t is not track]
    # Its peers may also come later, but they are as wide as it is, and have a parent of their own.
    is_wider = any(other.steps * track.calls < 0.75 * track.steps * other.calls for other in later)
    is_worker = not track.is_main_thread or any(
        mark.activity == libraries.SERVING
        for stack in track.callers
        for mark in marks_of(stack, imported)
    )
    return bool(could_wait and later and (is_wider or not is_worker))


def _trainer(roles: list[Role]) -> Role:
    """The first thread, unless it only stands by while others work."""
    first, *others = roles
    others = [role for role in others if role.track.calls or role.judge.learns or _works(role)]
    if first.track.calls or first.judge.learns or not others:
        return first
    time = first.account.of(*PHASES)
    standing = sum(time.of(activity=each).seconds for each in _STANDING_BY)
    learners = [role for role in others if role.judge.learns]
    is_idle = time.cpu < _IDLE * time.seconds
    if standing < _MOSTLY * time.seconds and not (
        is_idle and any(role.track.process != first.track.process for role in learners)
    ):
        return first
    return max(learners, key=lambda role: role.track.calls > 0) if learners else _trainer(others)


def _works(role: Role) -> bool:
    time = role.account.of(*PHASES)
    return time.cpu > _WORKING * time.seconds or bool(time.of(activity=libraries.MESSAGING))


def _before_closing(trainer: Role, roles: list[Role], end: float) -> float:
    """When it began to shut down, after the last step. Its tally loses what came later."""
    steppers = [trainer] if trainer.track.calls else roles
    last_step = max(role.track.time_of(counters.SINCE) or 0.0 for role in steppers)
    tail = [sample for sample in trainer.track.recent if sample.end - sample.seconds >= last_step]
    for index, sample in enumerate(tail):
        doing = trainer.judge.activities(sample.sight)
        if libraries.LOGGING not in doing and {libraries.CLOSING, libraries.JOINING} & set(doing):
            if any(trainer.judge(later.sight).phase == "learning" for later in tail[index:]):
                continue
            for late in tail[index:]:
                trainer.tally.add(late.sight, -late.seconds, -late.cpu)
            return min(end, sample.end - sample.seconds)
    return end
