"""What a worker's fault means: when to try again, when to give up, and what to tell the user."""

from __future__ import annotations

import logging
import math
import re
import signal
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from time import monotonic

from outpace_worker.errors import OWN_FILES, Fault, UsageError, printable

STEP_TIMEOUT = 60.0

# Steps are for each copy.
_FEW_STEPS = 10  # A fault before so many counts as one that came at once.
_STEPS_PAST_AN_ENDING = 2  # A vector env resets in the step after the ending.
_LONG_STEPS, _LONG_SECONDS = 30_000, 600.0  # For an env whose episodes never end.
_MOST_IN_A_ROW = 5
_MOST_AFTER_WORKING = 12  # Then chance alone may cut several episodes in a row short.
_KILLS_A_FAULT = 2  # A kill comes from outside, and says less about the env.
_FIRST_PAUSE = 0.25  # Time enough for a signal to the whole job to reach the trainer too.
_LONGEST_PAUSE = 4.0

log = logging.getLogger("outpace")


def pause_after(in_a_row: int) -> float:
    return float(min(_FIRST_PAUSE * 2 ** (in_a_row - 1), _LONGEST_PAUSE))


@dataclass
class Streak:
    """The faults in a row of copies that are restarted together. Steps count from their start."""

    at_once: int = 0
    _in_the_first_episode: int = 0
    _has_ever_worked: bool = False
    _first_ending: float = math.inf
    _started_at: float = field(default_factory=monotonic)

    def note_ending(self, steps: int) -> None:
        self._first_ending = min(self._first_ending, steps)

    def has_worked(self, steps: int, instances: int) -> bool:
        """Whether they have got past the end of an episode, or run for long without one."""
        enough = min(
            self._first_ending + _STEPS_PAST_AN_ENDING * instances, _LONG_STEPS * instances
        )
        return steps >= enough or monotonic() - self._started_at > _LONG_SECONDS

    def add_fault(self, steps: int, instances: int) -> float:
        """Returns the seconds to wait before the restart."""
        has_worked = self.has_worked(steps, instances)
        self.at_once = self.at_once + 1 if steps < _FEW_STEPS * instances else 1
        self._in_the_first_episode = 0 if has_worked else self._in_the_first_episode + 1
        self._has_ever_worked |= has_worked
        self._first_ending, self._started_at = math.inf, monotonic()
        return pause_after(self.at_once)

    def why_give_up(self, fault: Fault) -> str:
        """Nothing, if another try may be of use."""
        allowance = _KILLS_A_FAULT if _was_killed(fault) else 1
        if self.at_once >= _MOST_IN_A_ROW * allowance:
            return f"It failed at once {self.at_once} times in a row, so it is given up."
        most = _MOST_AFTER_WORKING if self._has_ever_worked else _MOST_IN_A_ROW
        if self._in_the_first_episode >= most * allowance:
            return (
                f"It failed {self._in_the_first_episode} times in a row without getting past the "
                "end of an episode, so it is given up."
            )
        return ""


def completed(fault: Fault | None, status: int, stack: str) -> Fault:
    """With what could only be known after the worker's end. None is a death with no last word."""
    lines = stack.splitlines()
    own = [line for line in lines if any(f'File "{files}' in line for files in OWN_FILES)]
    stack = "\n".join(line for line in lines if line not in own and "Extension modules" not in line)
    stack = stack.strip() if re.search(r'File "', stack) else ""
    if fault is None:
        return Fault(Fault.DIED, f"its process {_fate(status)}", None, stack)
    return replace(fault, stack=fault.stack or stack)


def unfit(python: str) -> UsageError:
    return UsageError(
        f"{python} cannot run an env: that takes Python 3.7 or newer, with NumPy. "
        f"If it is new enough, run: {python} -m pip install numpy"
    )


def located(fault: Fault, instances: range) -> Fault:
    if len(instances) == 1:
        return replace(fault, instance=instances.start)
    if fault.instance is None:
        return replace(fault, when=f" (copies {instances.start} to {instances[-1]})")
    return fault


class FaultLog:
    def __init__(self, offset: int = 0) -> None:
        """`offset` is the run's number for the first of these copies."""
        self._offset = offset
        self.told: deque[str] = deque(maxlen=1000)  # For another thread to take.
        self._shown: set[int] = set()
        self._listener: Callable[[str], None] = self.told.append

    def listen(self, listener: Callable[[str], None]) -> None:
        self._listener = listener
        while self.told:
            listener(self.told.popleft())

    def judge(
        self,
        fault: Fault,
        instances: range,
        streak: Streak,
        is_first_start: bool,
        holder: str = "its worker",
    ) -> None:
        """Raise if another try is of no use, and otherwise say why there will be one."""
        if fault.instance is not None:
            fault = replace(fault, instance=fault.instance + self._offset)
        fault = located(fault, range(instances.start + self._offset, instances.stop + self._offset))
        if is_first_start and not _was_killed(fault):
            raise fault.error()
        if reason := streak.why_give_up(fault):
            raise fault.error(reason)
        self.tell(fault, f"Restarting {holder}.")

    def tell(self, fault: Fault, outcome: str) -> None:
        message = printable(str(fault.error(outcome)))
        self._listener(message)
        self.warn(message, fault.stack)

    def warn(self, message: str, stack: str) -> None:
        """With the stack, the first time that it is seen."""
        # Without the numbers, which tell threads and steps apart but not causes.
        cause = hash(re.sub(r"0x\w+|(?<!line )\b\d+", "", stack))
        if stack and cause not in self._shown:
            self._shown.add(cause)
            message += "\n" + stack.rstrip()
        log.warning("%s", message)


def _was_killed(fault: Fault) -> bool:
    return fault.kind == Fault.DIED and "SIGKILL" in fault.problem


def _fate(status: int) -> str:
    """What an exit status says, to follow the words "its process"."""
    if status >= 0 and status != 128 + signal.SIGTERM:
        return f"exited with status {status}"
    number = -status if status < 0 else signal.SIGTERM
    name = next((s.name for s in signal.Signals if s == number), f"signal {number}")
    if name == "SIGKILL":
        return "was killed (SIGKILL), perhaps for lack of memory"
    return f"was ended by {name}" if name == "SIGTERM" else f"crashed ({name})"
