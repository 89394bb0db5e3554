"""What a worker's fault means: when to try again, when to give up, and what to tell the user."""

from __future__ import annotations

import logging
import re
import signal
from collections import deque
from dataclasses import replace

from outpace_worker.errors import OWN_FILES, Fault, UsageError, printable

ALREADY_MADE = "An env that is already made cannot move to a worker. Give a function that makes it."

_FEW_STEPS = 10  # For each copy. A fault before so many counts as one that came at once.
_MOST_IN_A_ROW = 5
_MOST_KILLS_IN_A_ROW = 10  # A kill comes from outside, and says less about the env.
_FIRST_PAUSE = 0.25  # Time enough for a signal to the whole job to reach the trainer too.
_LONGEST_PAUSE = 4.0

log = logging.getLogger("outpace")


def pause_after(in_a_row: int) -> float:
    return float(min(_FIRST_PAUSE * 2 ** (in_a_row - 1), _LONGEST_PAUSE))


def in_a_row_after(in_a_row: int, steps: int, copies: int) -> int:
    """With one more fault, which came so many steps after the last."""
    return in_a_row + 1 if steps < _FEW_STEPS * copies else 1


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


def located(fault: Fault, copies: range) -> Fault:
    if len(copies) == 1:
        return replace(fault, copy=copies.start)
    if fault.copy is None:
        return replace(fault, when=f" (copies {copies.start} to {copies[-1]})")
    return fault


class Verdicts:
    def __init__(self, offset: int = 0) -> None:
        """`offset` is the run's number for the first of these copies."""
        self._offset = offset
        self.told: deque[str] = deque(maxlen=1000)  # For another thread to take.
        self._shown: set[int] = set()

    def judge(
        self,
        fault: Fault,
        copies: range,
        in_a_row: int,
        is_first_start: bool,
        holder: str = "its worker",
    ) -> None:
        """Raise if another try is of no use, and otherwise say why there will be one."""
        was_killed = fault.kind == Fault.DIED and "SIGKILL" in fault.problem
        if fault.copy is not None:
            fault = replace(fault, copy=fault.copy + self._offset)
        fault = located(fault, range(copies.start + self._offset, copies.stop + self._offset))
        if is_first_start and not was_killed:
            raise fault.error()
        if in_a_row >= (_MOST_KILLS_IN_A_ROW if was_killed else _MOST_IN_A_ROW):
            raise fault.error(f"It failed at once {in_a_row} times in a row, so it is given up.")
        self.tell(fault, f"Restarting {holder}.")

    def tell(self, fault: Fault, outcome: str) -> None:
        message = printable(str(fault.error(outcome)))
        self.told.append(message)
        # Without the numbers, which tell threads and steps apart but not causes.
        cause = hash(re.sub(r"0x\w+|(?<!line )\b\d+", "", fault.stack))
        if fault.stack and cause not in self._shown:
            self._shown.add(cause)
            message += "\n" + fault.stack.rstrip()
        log.warning("%s", message)


def _fate(status: int) -> str:
    """What an exit status says, to follow the words "its process"."""
    if status >= 0 and status != 128 + signal.SIGTERM:
        return f"exited with status {status}"
    number = -status if status < 0 else signal.SIGTERM
    name = next((s.name for s in signal.Signals if s == number), f"signal {number}")
    if name == "SIGKILL":
        return "was killed (SIGKILL), perhaps for lack of memory"
    return f"was ended by {name}" if name == "SIGTERM" else f"crashed ({name})"
