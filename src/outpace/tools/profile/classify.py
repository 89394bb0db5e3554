"""Give each sampled state of a thread a phase, an activity, and a line to show to the user."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from itertools import takewhile

from outpace.tools.profile.activities import Activity, activities_in
from outpace.tools.profile.breakdown import STARTUP, Breakdown, TimeEntry
from outpace.tools.profile.samples import StateTimes, ThreadRecord, ThreadState
from outpace.tools.profile.stacks import WRAPPER, Location, Stack
from outpace.tools.profile.training_loop import LoopStructure
from outpace_worker.profiler import counters
from outpace_worker.profiler import libraries as lib
from outpace_worker.profiler.lines import line_to_change, mentions_frame_rate

_STEP_FUNCTIONS = (*lib.STEP_METHODS, *lib.SEND_METHODS)
_HAVE_SENSOR_QUEUES = {each.modules for each in lib.LIBRARIES if each.has_sensor_queues}


@dataclass(frozen=True)
class ThreadContext:
    """What the rest of the run shows about a thread."""

    imported: frozenset[str] = frozenset()
    has_workers: bool = False  # Other threads or processes step envs.
    has_learner_thread: bool = False  # Another thread of its process computes gradients.
    is_proxy: bool = False  # Its env's step only forwards the work to workers.


class Classifier:
    def __init__(
        self, record: ThreadRecord, states: list[ThreadState], context: ThreadContext
    ) -> None:
        self._context, self._step_stacks, self._states = context, record.step_stacks, states
        self._found_in = cache(lambda stack: activities_in(stack, context.imported))
        self.classify = cache(self._classify)
        steps = [_up_to_step(state.stack) for state in states if state.section == counters.STEP]
        # If a trainer steps no env itself, its waits for its workers show where its loop is.
        waits = self._stacks_with(lib.MESSAGING, unless=lib.LEARNING)
        gradients = [*record.gradients, *self._stacks_with(lib.LEARNING)]
        self._loop = LoopStructure(
            steps=[*record.step_stacks, *steps] or map(_up_to_messaging, waits),
            gradients=gradients,
            forwards=self._stacks_with(lib.NETWORK) + self._stacks_with(lib.PREPARING),
            tensor_ops=self._stacks_with(lib.TENSORS),
            weight_copies=self._stacks_with(lib.SYNCING),
        )
        self.learns = bool(gradients)

    def breakdown(self, times: StateTimes, section: int | None = None) -> Breakdown:
        """Return the sampled times, of all sections or of one."""
        return Breakdown(
            self.classify(state)._replace(seconds=seconds, cpu=cpu)
            for state, (seconds, cpu) in times.items()
            if section in (None, state.section) and seconds > 1e-9
        )

    def activities(self, stack: Stack) -> list[str]:
        """Return the names of the activities that apply, outermost first."""
        return [each.name for each in self._found_in(stack) if self._applies(each, stack)]

    def _applies(self, activity: Activity, stack: Stack) -> bool:
        if activity.name == lib.IMPORTING:  # A whole training run may happen inside an import.
            return activity.depth >= self._loop.depth_of(stack)
        if not activity.is_guess:
            return True
        # A `learn` that steps an env is the whole loop, and not the update. An `evaluate` that
        # steps none is a method of the policy, and not an evaluation.
        frame = stack[activity.depth]
        steps_an_env = (frame.file, frame.function) in self._loop.functions
        return steps_an_env == (activity.name == lib.EVALUATING)

    def _classify(self, state: ThreadState) -> TimeEntry:
        doing = self.activities(state.stack)
        if starting := _first(doing, lib.IMPORTING, lib.STARTING):
            return TimeEntry(STARTUP, activity=starting, forward=state.forward)
        if state.section == counters.SCRIPT:
            phase, activity = self._phase_in_script(state.stack, doing)
        else:
            phase, activity = self._phase_in_env(state, doing)
        location = self._location(state, activity)
        callee, under = self._callee_of_loop(state.stack), ""
        if callee and location and callee.is_user_code and callee != WRAPPER:
            under = callee.function if callee.function != location.function else ""
        return TimeEntry(
            phase,
            activity=activity,
            location=location,
            is_evaluation=lib.EVALUATING in doing,
            under=under,
            forward=state.forward,
        )

    def _phase_in_env(self, state: ThreadState, doing: list[str]) -> tuple[str, str]:
        sleeps = _first(doing, lib.CAPPING, lib.SLEEPING)
        if self._context.is_proxy and _first(doing, lib.MESSAGING, lib.WAITING):
            return "ipc", lib.MESSAGING
        if state.section == counters.RESET:
            return "reset", ""
        draws = _first(doing, lib.RENDERING, lib.CAPPING) and lib.LOGGING not in doing
        if state.section == counters.RENDER or draws:
            return "render", lib.CAPPING if sleeps else lib.RENDERING
        if lib.LEARNING in self._certain_activities(state.stack):
            return "learning", ""
        innermost = state.stack[-1] if sleeps else None
        if innermost and mentions_frame_rate(innermost.file, innermost.line, innermost.function):
            return "env", lib.CAPPING
        return "env", _first(doing, lib.LOGGING, lib.MESSAGING, lib.WAITING, lib.SLEEPING)

    def _phase_in_script(self, stack: Stack, doing: list[str]) -> tuple[str, str]:
        """The first rule that matches wins."""
        context, loop = self._context, self._loop
        has_tensors = bool(_first(doing, lib.NETWORK, lib.TENSORS))
        waiting = _first(doing, lib.JOINING, lib.WAITING)
        if lib.STEPPING in doing or (stack[-1:] == (WRAPPER,) and stack[:-1] in self._step_stacks):
            return "ipc" if context.is_proxy else "env", ""
        if lib.LOGGING in doing:
            return "other", lib.LOGGING
        if lib.LEARNING in doing or loop.is_update(stack, has_tensors):
            return "learning", ""
        if _first(doing, lib.RENDERING, lib.CAPPING):
            sleeps = _first(doing, lib.CAPPING, lib.SLEEPING)
            return "render", lib.CAPPING if sleeps else lib.RENDERING
        if waiting and context.has_learner_thread and not context.has_workers:
            return "learning", lib.WAITING
        if lib.MESSAGING in doing:
            return "ipc", lib.MESSAGING
        if lib.PREPARING in doing:
            return "inference", lib.PREPARING
        if has_tensors and self.learns and not loop.functions:  # This thread only learns.
            return "learning", ""
        if _first(doing, lib.NETWORK, lib.ACTING) or loop.is_acting(stack, has_tensors):
            return "inference", ""
        may_be_acting = loop.comes_before_a_step(stack) or not self.learns
        if has_tensors and may_be_acting and not self._is_in_library_helper(stack):
            return "inference", ""
        if (waiting and context.has_workers) or self._is_idle_worker(stack):
            return "ipc", waiting
        if waiting == lib.WAITING and context.imported & _HAVE_SENSOR_QUEUES:
            return "env", waiting
        return "other", _first(doing, lib.SLEEPING) or waiting

    def _callee_of_loop(self, stack: Stack) -> Location | None:
        """Return the frame that the loop called where the stack leaves the path to a step."""
        depth = self._loop.depth_of(stack) + 1
        return stack[depth] if depth < len(stack) else None

    def _is_in_library_helper(self, stack: Stack) -> bool:
        """An example is SB3's rollout buffer, which uses tensors but chooses no action."""
        callee = self._callee_of_loop(stack)
        if callee is None or callee.is_user_code:
            return False
        return not any(lib.TENSORS in each.functions for each in lib.libraries_of(callee.module))

    def _is_idle_worker(self, stack: Stack) -> bool:
        found, innermost = self._found_in(stack), len(stack) - 1
        return any(each.name == lib.SERVING and each.depth == innermost for each in found)

    def _location(self, state: ThreadState, activity: str) -> Location | None:
        """Prefer the user's innermost line that is off the path to a step."""
        stack, functions = state.stack, [frame.function for frame in state.stack]
        is_in_env = state.section != counters.SCRIPT
        if not stack:
            return None
        if activity == lib.RENDERING and "render" in functions[1:]:  # Show who called render().
            return stack[functions.index("render", 1) - 1]
        if is_in_env and not activity:
            in_env = [each for each in stack[len(_up_to_step(stack)) :] or stack if each != WRAPPER]
            if in_env:
                return in_env[line_to_change([each[:3] for each in in_env])]
        off_path = stack[min(self._loop.depth_of(stack), len(stack) - 1) :]
        if user_code := [frame for frame in off_path if frame.is_user_code and frame != WRAPPER]:
            return user_code[-1]
        return stack[-1] if is_in_env else off_path[0]

    def _certain_activities(self, stack: Stack) -> set[str]:
        return {each.name for each in self._found_in(stack) if not each.is_guess}

    def _stacks_with(self, activity: str, unless: str = "") -> list[Stack]:
        """Return the stacks outside envs in which the table of libraries finds an activity."""
        excluded = {unless, lib.IMPORTING, lib.STARTING, lib.LOGGING}
        return [
            state.stack
            for state in self._states
            if state.section == counters.SCRIPT
            and activity in (found := self._certain_activities(state.stack))
            and not found & excluded
        ]


def _first(doing: list[str], *wanted: str) -> str:
    return next((activity for activity in doing if activity in wanted), "")


def _up_to_step(stack: Stack) -> Stack:
    return tuple(takewhile(lambda frame: frame.function not in _STEP_FUNCTIONS, stack))


def _up_to_messaging(stack: Stack) -> Stack:
    return stack[: next(each.depth for each in activities_in(stack) if each.name == lib.MESSAGING)]
