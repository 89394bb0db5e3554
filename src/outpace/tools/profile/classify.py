"""Say what a thread was doing at each look: its phase, and the line that answers for it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from outpace.tools.profile.frames import Mark, is_own, is_paced, marks_of
from outpace.tools.profile.samples import Sight, Track
from outpace.tools.profile.scopes import Scopes
from outpace_worker.profiler import counters
from outpace_worker.profiler import libraries as known
from outpace_worker.profiler.lines import is_standard
from outpace_worker.profiler.stacks import METER, Site, Stack

PHASES = ("env", "reset", "render", "inference", "learning", "ipc", "other")
STARTUP = "startup"  # It is in no share.
SECTION_PHASES = ("other", "env", "reset", "render")

_STEPPING = (*known.STEP_METHODS, *known.SEND_METHODS)
_WITH_LATE_SENSORS = {each.modules for each in known.LIBRARIES if each.has_late_sensors}


class Verdict(NamedTuple):
    phase: str
    activity: str = ""
    site: Site | None = None
    is_evaluation: bool = False
    under: str = ""  # The user's function that the loop called, if the site is deeper.


@dataclass(frozen=True)
class Setting:
    imported: frozenset[str]
    has_workers: bool
    has_a_learner: bool  # On another thread of its process.
    relays: bool  # Its env's step only passes the work on to workers.


class Judge:
    def __init__(self, track: Track, sights: list[Sight], setting: Setting) -> None:
        self._setting, self._callers = setting, track.callers
        self._marks = {sight: marks_of(sight.stack, setting.imported) for sight in sights}
        stepping = [_up_to_step(sight.stack) for sight in sights if sight.section == counters.STEP]
        # A trainer that steps no env itself goes round by its waits for those who do.
        waits = self._with(known.MESSAGING, unless=known.LEARNING)
        self._scopes = Scopes([*track.callers, *stepping] or map(_up_to_library, waits))
        gradients = [*track.gradients, *self._with(known.LEARNING)]
        forwards = self._with(known.NETWORK) + self._with(known.PREPARING)
        self._scopes.find_work(
            gradients, forwards, *map(self._with, (known.TENSORS, known.SYNCING))
        )
        self.learns = bool(gradients)
        self._verdicts: dict[Sight, Verdict] = {}

    def __call__(self, sight: Sight) -> Verdict:
        if sight not in self._verdicts:
            self._verdicts[sight] = self._judge(sight)
        return self._verdicts[sight]

    def activities(self, sight: Sight) -> list[str]:
        """The outermost first. A name or an import on the way to a step says nothing."""
        stack, scopes = sight.stack, self._scopes
        if sight not in self._marks:
            self._marks[sight] = marks_of(stack, self._setting.imported)

        def counts(mark: Mark) -> bool:
            if mark.activity == known.IMPORTING:
                return mark.depth >= scopes.depth_of(stack)
            if not mark.is_guess:
                return True
            # But to evaluate is to play: a policy's own `evaluate` is something else.
            is_in_loop = stack[mark.depth][1:3] in scopes.functions
            return is_in_loop == (mark.activity == known.EVALUATING)

        return [mark.activity for mark in self._marks[sight] if counts(mark)]

    def _judge(self, sight: Sight) -> Verdict:
        doing = self.activities(sight)
        if apart := _first(doing, known.IMPORTING, known.STARTING):
            return Verdict(STARTUP, apart)
        phase, activity = (self._in_env if sight.section else self._in_script)(sight, doing)
        site = self._site(sight, activity)
        called = sight.stack[self._scopes.depth_of(sight.stack) + 1 :][:1]
        under = [s[2] for s in called if is_own(*s[:2]) and site and s[2] != site[2] and s != METER]
        return Verdict(phase, activity, site, known.EVALUATING in doing, "".join(under))

    def _in_env(self, sight: Sight, doing: list[str]) -> tuple[str, str]:
        is_held = _first(doing, known.CAPPING, known.SLEEPING)
        if self._setting.relays and _first(doing, known.MESSAGING, known.WAITING):
            return "ipc", known.MESSAGING
        if sight.section == counters.RESET:
            return "reset", ""
        draws = _first(doing, known.RENDERING, known.CAPPING) and known.LOGGING not in doing
        if sight.section == counters.RENDER or draws:
            return "render", known.CAPPING if is_held else known.RENDERING
        if any(
            mark.activity == known.LEARNING and not mark.is_guess for mark in self._marks[sight]
        ):
            return "learning", ""
        if is_held and is_paced(sight.stack[-1]):
            return "env", known.CAPPING
        return "env", _first(doing, known.LOGGING, known.MESSAGING, known.WAITING, known.SLEEPING)

    def _in_script(self, sight: Sight, doing: list[str]) -> tuple[str, str]:
        stack, setting = sight.stack, self._setting
        has_tensors = bool(_first(doing, known.NETWORK, known.TENSORS))
        if known.STEPPING in doing or (stack[-1:] == (METER,) and stack[:-1] in self._callers):
            return "ipc" if setting.relays else "env", ""
        if known.LOGGING in doing:
            return "other", known.LOGGING
        if known.LEARNING in doing or self._scopes.is_update(stack, has_tensors):
            return "learning", ""
        if _first(doing, known.RENDERING, known.CAPPING):
            is_held = _first(doing, known.CAPPING, known.SLEEPING)
            return "render", known.CAPPING if is_held else known.RENDERING
        waiting = _first(doing, known.JOINING, known.WAITING)
        if waiting and setting.has_a_learner and not setting.has_workers:
            return "learning", known.WAITING
        if known.MESSAGING in doing:
            return "ipc", known.MESSAGING
        if known.PREPARING in doing:
            return "inference", known.PREPARING
        if has_tensors and self.learns and not self._scopes.functions:
            return "learning", ""
        if _first(doing, known.NETWORK, known.ACTING) or self._scopes.is_acting(stack, has_tensors):
            return "inference", ""
        is_early = self._scopes.comes_before_a_step(stack) or not self.learns
        if has_tensors and is_early and not self._is_in_a_trainers_helper(stack):
            return "inference", ""
        if (waiting and setting.has_workers) or self._is_idle_worker(sight):
            return "ipc", waiting
        if waiting == known.WAITING and setting.imported & _WITH_LATE_SENSORS:
            return "env", waiting
        return "other", _first(doing, known.SLEEPING) or waiting

    def _is_in_a_trainers_helper(self, stack: Stack) -> bool:
        """Such as a rollout buffer, which touches tensors and chooses nothing."""
        called = stack[self._scopes.depth_of(stack) + 1 :][:1]
        return any(
            not is_own(*site[:2])
            and not any(known.TENSORS in each.functions for each in known.covering(site[0]))
            for site in called
        )

    def _is_idle_worker(self, sight: Sight) -> bool:
        last = len(sight.stack) - 1
        return any(m.activity == known.SERVING and m.depth == last for m in self._marks[sight])

    def _site(self, sight: Sight, activity: str) -> Site | None:
        """The user's innermost line that is not on the way to a step, or else a library's."""
        stack, names = sight.stack, [site[2] for site in sight.stack]
        if not stack:
            return None
        if activity == known.RENDERING and "render" in names[1:]:  # Who asked for it.
            return stack[names.index("render", 1) - 1]
        if sight.section and not activity:
            inner = [s for s in stack if not is_standard(s[1]) and not s[0].startswith("numpy")]
            return (inner or stack)[-1]
        off_the_way = stack[min(self._scopes.depth_of(stack), len(stack) - 1) :]
        own = [site for site in off_the_way if is_own(*site[:2]) and site != METER]
        return own[-1] if own else stack[-1] if sight.section else off_the_way[0]

    def _with(self, activity: str, unless: str = "") -> list[Stack]:
        """The script's stacks in which the table, and no guess, found an activity."""
        found = {
            sight: {mark.activity for mark in marks if not mark.is_guess}
            for sight, marks in self._marks.items()
            if sight.section == counters.SCRIPT
        }
        barred = {unless, known.IMPORTING, known.STARTING, known.LOGGING}
        return [s.stack for s, doing in found.items() if activity in doing and not doing & barred]


def _first(doing: list[str], *wanted: str) -> str:
    return next((activity for activity in doing if activity in wanted), "")


def _up_to_step(stack: Stack) -> Stack:
    return stack[: next((i for i, site in enumerate(stack) if site[2] in _STEPPING), len(stack))]


def _up_to_library(stack: Stack) -> Stack:
    marks = marks_of(stack, frozenset())
    return stack[: next(mark.depth for mark in marks if mark.activity == known.MESSAGING)]
